"""A sampled column of text, and the guess that is made about a column."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.features import cells
from ctrdist.suggest.sample import Sample
from ctrdist.suggest.schemas import MISSING_MARK


@dataclass(frozen=True)
class Guess:
    settings: dict[str, object] = field(default_factory=dict)
    """The keys of the column's feature. A column that is left out has none."""
    why: str = ""
    doubt: str = ""


class TextColumn:
    def __init__(self, name: str, sample: Sample) -> None:
        self.name = name
        self.sample = sample
        trimmed = pc.utf8_trim_whitespace(sample.columns[name])
        is_absent = pc.is_in(pc.utf8_lower(trimmed), pa.array([*cells.NO_NUMBER, MISSING_MARK]))
        is_present = pc.and_not(trimmed.is_valid(), is_absent)
        self.values = trimmed.filter(is_present)
        """Those that aren't missing."""
        self.rows = np.flatnonzero(is_present)
        """The sampled row of each value."""
        self.has_missing_mark = bool(pc.any(pc.equal(trimmed, MISSING_MARK)).as_py())
        coded = self.values.dictionary_encode()
        self._distinct = coded.dictionary
        self._codes = coded.indices.to_numpy()
        self.counts = np.bincount(self._codes)
        """How often each distinct value comes up."""

    @property
    def is_constant(self) -> bool:
        return not len(self.values) or self.counts[0] == self.sample.size

    @property
    def is_unique(self) -> bool:
        return self.sample.size >= 20 and len(self.counts) == self.sample.size

    @property
    def is_mostly_distinct(self) -> bool:
        """Then its values would be of no use as categories."""
        return len(self.counts) >= max(20, len(self.values) / 2)

    def matches(self, pattern: str) -> np.ndarray:
        return pc.match_substring_regex(self._distinct, pattern).to_numpy(False)[self._codes]

    def share(self, pattern: str) -> float:
        return float(self.matches(pattern).mean())

    def example(self, pattern: str) -> str:
        """The first value that matches, for a message."""
        return repr(self.values[int(self.matches(pattern).argmax())].as_py()[:40])

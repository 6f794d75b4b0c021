"""Notices when the rows to score don't look like the rows that a model was validated on."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ctrdist.config.features import Field
from ctrdist.features.cells import Keys
from ctrdist.features.encoder import Encoder, Values
from ctrdist.features.shares import Shares, marks
from ctrdist.formats.parse import Raw

TOLERANCE = 0.1
"""How far a share may be from the validation split's, beyond what chance explains."""
_lock = threading.Lock()


@dataclass
class _StackedCounts:
    """Small requests add to an array, which is far faster than adding to a dict by field."""

    fields: Sequence[Field]
    counts: np.ndarray
    """[2, fields]: the missing and the unseen values."""
    rows: int = 0


class Drift:
    """Counts missing and out-of-vocabulary values. Threads may share one."""

    def __init__(self, expected: Mapping[str, Shares]) -> None:
        self.expected = dict(expected)
        """Each field's shares in the validation split. Empty if the bundle doesn't have them."""
        self._counts = Counter[tuple[str, str]]()
        self._examples: dict[tuple[str, str], str] = {}
        self._stacked: _StackedCounts | None = None

    def count(
        self, encoder: Encoder, raw: Raw, values: Values, ids: Mapping[str, np.ndarray]
    ) -> None:
        counts, rows = Counter[tuple[str, str]](), int(np.count_nonzero(raw.good))
        for field in encoder.fields:
            if (held := values.get(field.name)) is None or field.feature.train_only:
                continue
            counts[field.name, "rows"] = rows
            for what, mask in marks(field, held, ids.get(field.name), raw.good).items():
                key = field.name, what
                counts[key] = int(np.count_nonzero(mask))
                if counts[key] and what in ("missing", "unseen") and key not in self._examples:
                    row = int(mask.argmax())
                    if what == "unseen" and isinstance(held, Keys) and held.rows is not None:
                        row = held.rows[row]
                    shown = raw.shown(field.column, row)[:60]
                    self._examples[key] = f"{shown!r} in {raw.place(row)}"
        with _lock:
            self._counts.update(counts)

    def count_stacked(
        self,
        fields: Sequence[Field],
        missing: np.ndarray,
        unseen: np.ndarray,
        example: Callable[[str, int], str],
    ) -> None:
        """The masks are [fields, rows]. `example` describes the cell of a column and a row."""
        masks = np.array([missing, unseen])
        counts = masks.sum(2)
        with _lock:
            if self._stacked is None or self._stacked.fields is not fields:
                self._unstack()
                self._stacked = _StackedCounts(fields, np.zeros_like(counts))
            firsts = np.nonzero(np.logical_and(counts, self._stacked.counts == 0))
            self._stacked.counts += counts
            self._stacked.rows += missing.shape[1]
            for kind, i in zip(*firsts, strict=True):
                shown = example(fields[i].column, int(masks[kind, i].argmax()))
                self._examples.setdefault((fields[i].name, ("missing", "unseen")[kind]), shown)

    def _unstack(self) -> None:
        """Call this with the lock held, before reading `_counts`."""
        own, self._stacked = self._stacked, None
        if own is None:
            return
        for field, missing, unseen in zip(own.fields, *own.counts.tolist(), strict=True):
            counts = {"rows": own.rows, "missing": missing}
            counts |= {"ids": own.rows, "unseen": unseen} if field.counted else {}
            self._counts.update({(field.name, what): count for what, count in counts.items()})

    def add(self, other: "Drift", times: int = 1) -> None:
        with _lock:
            other._unstack()
            self._counts.update({key: count * times for key, count in other._counts.items()})
            self._examples = other._examples | self._examples

    def shares(self) -> dict[str, Shares]:
        """Each field's shares over all rows that have been counted."""
        with _lock:
            self._unstack()
            counts = self._counts.copy()
        found = {}
        for (field, what), rows in counts.items():
            if what == "rows" and rows:
                unseen = counts[field, "unseen"] / max(counts[field, "ids"], 1)
                has_vocabulary = (field, "unseen") in counts
                missing = counts[field, "missing"] / rows
                found[field] = Shares(rows, missing, unseen if has_vocabulary else None)
        return found

    def warnings(self) -> list[str]:
        """A sentence for each share that is far from the validation split's."""
        found = []
        for field, now in self.shares().items():
            if not (then := self.expected.get(field)):
                continue
            # A share of n rows has a standard deviation of at most 0.5 / √n. This allows three.
            margin = TOLERANCE + 1.5 * (1 / now.rows + 1 / then.rows) ** 0.5
            if abs(now.missing - then.missing) > margin:
                text = f"{field!r} is missing in {now.missing:.0%} of these rows"
                found.append(self._sentence(text, then.missing, (field, "missing")))
            if now.unseen and now.unseen - (then.unseen or 0) > margin:
                text = f"{now.unseen:.0%} of the values of {field!r} are unseen (out of vocabulary)"
                found.append(self._sentence(text, then.unseen or 0, (field, "unseen")))
        return found

    def _sentence(self, text: str, expected: float, key: tuple[str, str]) -> str:
        example = f"; for example {self._examples[key]}" if key in self._examples else ""
        return f"{text}, against {expected:.0%} in validation{example}"

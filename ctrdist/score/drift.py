"""Notices when the rows to score don't look like the rows that a model was validated on."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrdist.config.features import Field
from ctrdist.features.encoder import Encoder, Values
from ctrdist.features.shares import Shares
from ctrdist.formats.parse import Raw

TOLERANCE = 0.1
"""How far a share may be from the validation split's, beyond what chance explains."""
_lock = threading.Lock()


class _Measure(NamedTuple):
    field: str
    statistic: str
    """`rows`, or the name of one of the `Marks`."""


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
        self._counts = Counter[_Measure]()
        self._examples: dict[_Measure, str] = {}
        self._stacked: _StackedCounts | None = None

    def count(
        self, encoder: Encoder, raw: Raw, values: Values, ids: Mapping[str, np.ndarray]
    ) -> None:
        counts = Counter[_Measure]()
        rows = int(np.count_nonzero(raw.good))
        for field in encoder.served_fields:
            if field.crosses:
                continue
            parsed = values[field.name]
            marks = encoder.by_field[field.name].marks(parsed, ids.get(field.name), raw.good)
            field_counts = marks.counts() | {"rows": rows}
            for statistic, count in field_counts.items():
                counts[_Measure(field.name, statistic)] = count
            if field_counts["missing"]:
                self._note_example(field, "missing", raw, int(marks.missing.argmax()))
            if marks.unseen is not None and field_counts["unseen"]:
                place = int(marks.unseen.argmax())
                row = place if parsed.rows is None else parsed.rows[place]
                self._note_example(field, "unseen", raw, row)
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
            for mask, i in zip(*firsts, strict=True):
                measure = _Measure(fields[i].name, "unseen" if mask else "missing")
                shown = example(fields[i].column, int(masks[mask, i].argmax()))
                self._examples.setdefault(measure, shown)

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
        shares = {}
        for (field, statistic), rows in counts.items():
            if statistic != "rows" or not rows:
                continue
            unseen = None
            if _Measure(field, "unseen") in counts:  # the field has a vocabulary
                unseen = counts[_Measure(field, "unseen")] / max(counts[_Measure(field, "ids")], 1)
            shares[field] = Shares(rows, counts[_Measure(field, "missing")] / rows, unseen)
        return shares

    def warnings(self) -> list[str]:
        """A sentence for each share that is far from the validation split's."""
        sentences = []
        for field, now in self.shares().items():
            then = self.expected.get(field)
            if not then:
                continue
            # A share of n rows has a standard deviation of at most 0.5 / √n. This allows three.
            margin = TOLERANCE + 1.5 * (1 / now.rows + 1 / then.rows) ** 0.5
            if abs(now.missing - then.missing) > margin:
                text = f"{field!r} is missing in {now.missing:.0%} of these rows"
                sentences.append(self._sentence(text, then.missing, _Measure(field, "missing")))
            if now.unseen and now.unseen - (then.unseen or 0) > margin:
                text = f"{now.unseen:.0%} of the values of {field!r} are unseen (out of vocabulary)"
                sentences.append(self._sentence(text, then.unseen or 0, _Measure(field, "unseen")))
        return sentences

    def _note_example(self, field: Field, statistic: str, raw: Raw, row: int) -> None:
        measure = _Measure(field.name, statistic)
        if measure not in self._examples:
            self._examples[measure] = f"{raw.shown(field.column, row)[:60]!r} in {raw.place(row)}"

    def _unstack(self) -> None:
        """Call this with the lock held, before reading `_counts`."""
        stacked = self._stacked
        if stacked is None:
            return
        self._stacked = None
        for field, missing, unseen in zip(stacked.fields, *stacked.counts.tolist(), strict=True):
            counts = {"rows": stacked.rows, "missing": missing}
            if field.counted:
                counts |= {"ids": stacked.rows, "unseen": unseen}
            self._counts.update({_Measure(field.name, name): n for name, n in counts.items()})

    def _sentence(self, text: str, expected: float, measure: _Measure) -> str:
        example = f"; for example {self._examples[measure]}" if measure in self._examples else ""
        return f"{text}, against {expected:.0%} in validation{example}"

"""What a set of raw rows looks like, in sums that add up over pieces of any number.

An update's checks hold these against those of the days before.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ctrdist.base.compiled import compiled
from ctrdist.features.encoder import Encoder
from ctrdist.features.parsed import BINS, spaced
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.row_sample import SAMPLE_SIZE, RowSample, row_hashes


@dataclass
class Profile:
    rows: int = 0
    checksum: int = 0
    """The sum of the rows' hashes, which is the same in any order."""
    labels: np.ndarray = field(default_factory=lambda: np.zeros((1, 5)))
    """[tasks, 5]: over the rows with a label y and a weight w, the sums of 1, w, w², wy and wy²."""
    histograms: dict[str, np.ndarray] = field(default_factory=dict)
    """For each field, [BINS]: a sample of its ids by their keys, or of its numbers by size."""
    slices: dict[str, np.ndarray] = field(default_factory=dict)
    """For each field of single values, [2, BINS]: the sampled rows that have the first task's
    label, and the sum of those labels."""
    sample: RowSample = field(default_factory=RowSample)
    held_out: RowSample = field(default_factory=RowSample)
    """Those rows of the sample that `data.split` keeps from training."""

    def add_rows(
        self, encoder: Encoder, examples: Examples, held_out: np.ndarray, size: int = SAMPLE_SIZE
    ) -> None:
        """`held_out` is a mask. The samples keep `size` hashes."""
        good = examples.raw.good
        hashes = row_hashes(encoder, examples)
        self.rows += int(good.sum())
        self.checksum = (self.checksum + int(hashes[good].sum())) % 2**64
        self.sample = self.sample.with_rows(hashes[good], size)
        self.held_out = self.held_out.with_rows(hashes[held_out], size)
        known = good & ~np.isnan(examples.labels)
        weights = np.where(known, 1.0 if examples.weights is None else examples.weights, 0.0)
        labels = np.where(known, examples.labels, 0).astype(float)
        moments = known, weights, weights * weights, weights * labels, weights * labels * labels
        self.labels = self.labels + np.stack([moment.sum(1, dtype=float) for moment in moments], 1)
        sampled_labels = np.where(spaced(known[0]), spaced(labels[0]), np.nan)
        for name, parsed in examples.values.items():
            binned = parsed.binned()
            if binned is None:
                continue
            _add(self.histograms, name, _histogram(binned.bins, binned.present))
            if binned.one_per_row:
                _add(self.slices, name, _slice_sums(binned.bins, binned.present, sampled_labels))

    def add(self, other: "Profile") -> None:
        self.rows += other.rows
        self.checksum = (self.checksum + other.checksum) % 2**64
        self.labels = self.labels + other.labels
        self.sample = self.sample.merged(other.sample)
        self.held_out = self.held_out.merged(other.held_out)
        for name, counts in other.histograms.items():
            _add(self.histograms, name, counts)
        for name, sums in other.slices.items():
            _add(self.slices, name, sums)

    def stored(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "checksum": self.checksum,
            "labels": self.labels.tolist(),
            "histograms": {name: counts.tolist() for name, counts in self.histograms.items()},
            "slices": {name: sums.tolist() for name, sums in self.slices.items()},
            "sample": self.sample.stored(),
            "held_out": self.held_out.stored(),
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(
            stored["rows"],
            stored["checksum"],
            np.array(stored["labels"]),
            {name: np.array(counts) for name, counts in stored["histograms"].items()},
            {name: np.array(sums) for name, sums in stored["slices"].items()},
            RowSample.from_stored(stored["sample"]),
            RowSample.from_stored(stored["held_out"]),
        )


@compiled(nogil=True)
def _histogram(bins: np.ndarray, present: np.ndarray) -> np.ndarray:
    counts = np.zeros(BINS, np.int64)
    for i in range(len(bins)):
        counts[bins[i]] += present[i]
    return counts


@compiled(nogil=True)
def _slice_sums(bins: np.ndarray, present: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[2, BINS]: the rows with a label that is not NaN, and the sum of their labels."""
    sums = np.zeros((2, BINS))
    for row in range(len(bins)):
        if present[row] and not np.isnan(labels[row]):
            sums[0, bins[row]] += 1
            sums[1, bins[row]] += labels[row]
    return sums


def _add(totals: dict[str, np.ndarray], name: str, counts: np.ndarray) -> None:
    totals[name] = totals.get(name, 0) + counts

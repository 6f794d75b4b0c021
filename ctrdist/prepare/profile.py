"""What a set of raw rows looks like, in sums that add up over pieces of any number.

An update's checks hold these against those of the days before.
"""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ctrdist.features.cells import Keys
from ctrdist.features.encoder import Encoder
from ctrdist.features.vectors import Vectors
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.row_sample import SAMPLE_SIZE, RowSample, row_hashes

BINS = 256
_BINNED_VALUES = 4096
"""A histogram takes about this many evenly spaced values of each chunk."""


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
        good, hashes = examples.raw.good, row_hashes(encoder, examples)
        self.rows += int(good.sum())
        self.checksum = (self.checksum + int(hashes[good].sum())) % 2**64
        self.sample = self.sample.with_rows(hashes[good], size)
        self.held_out = self.held_out.with_rows(hashes[held_out], size)
        known = good & ~np.isnan(examples.labels)
        weights = np.where(known, 1.0 if examples.weights is None else examples.weights, 0.0)
        labels = np.where(known, examples.labels, 0).astype(float)
        terms = known, weights, weights * weights, weights * labels, weights * labels * labels
        self.labels = self.labels + np.stack([term.sum(1, dtype=float) for term in terms], 1)
        for name, held in examples.values.items():
            bins, present = _bins(held)
            _add(self.histograms, name, np.bincount(bins[present], minlength=BINS))
            if isinstance(held, np.ndarray) or (isinstance(held, Keys) and held.rows is None):
                sums = (_spaced(column) * present for column in (known[0], labels[0]))
                _add(self.slices, name, np.stack([np.bincount(bins, x, BINS) for x in sums]))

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


def _add(totals: dict[str, np.ndarray], name: str, counts: np.ndarray) -> None:
    totals[name] = totals.get(name, 0) + counts


def _bins(held: Keys | Vectors | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bin of each sampled value, and a mask of those that are not missing."""
    if isinstance(held, Keys):
        keys = _spaced(held.keys)
        return keys & (BINS - 1), keys != 0
    numbers = _spaced(held.floats if isinstance(held, Vectors) else held).astype(np.float32)
    # A bin for each sign and power of two, from 2⁻⁶³ to 2⁶³. Zero has the first.
    powers = np.where(numbers == 0, 0, (np.frexp(numbers)[1] + 64).clip(1, 127))
    return powers + 128 * (numbers < 0), ~np.isnan(numbers)


def _spaced(values: np.ndarray) -> np.ndarray:
    """The stride is a prime, so that rows which take turns, as slots on a page do, are all met."""
    wanted = len(values) / _BINNED_VALUES
    return values[:: max(stride for stride in (1, 7, 13, 31, 127) if stride <= max(wanted, 1))]

"""A field's parsed column, and what the statistics of `prepare` and `score` ask of it."""

import abc
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrdist.base.compiled import compiled

BINS = 256
_BINNED_VALUES = 4096
"""A histogram takes about this many evenly spaced values of each chunk."""


class Marks(NamedTuple):
    """Masks of what is counted in a field. Those that don't apply to it are None."""

    missing: np.ndarray
    """By row."""
    ids: np.ndarray | None = None
    """By id: all those of the chosen rows."""
    unseen: np.ndarray | None = None
    """By id: those that are out of vocabulary."""
    cut: np.ndarray | None = None
    """By row: those that lost ids to `max_length`."""

    def counts(self) -> dict[str, int]:
        masks = self._asdict().items()
        return {name: int(np.count_nonzero(mask)) for name, mask in masks if mask is not None}


class Binned(NamedTuple):
    """The `spaced` values of a column, for a histogram of `BINS` bins."""

    bins: np.ndarray
    present: np.ndarray
    """A mask of those that are not missing."""
    one_per_row: bool


class Parsed(abc.ABC):
    rows: np.ndarray | None = None
    """For lists of ids, the row of each id."""

    @abc.abstractmethod
    def marks(self, chosen: np.ndarray) -> Marks:
        """Within the `chosen` rows."""

    @abc.abstractmethod
    def row_sums(self, count: int) -> np.ndarray:
        """[count], int64: a sum of each row's values, which no file format changes."""

    @abc.abstractmethod
    def binned(self) -> Binned | None:
        """None if its histogram is expected to change from day to day."""

    def by_id(self, by_row: np.ndarray) -> np.ndarray:
        """Repeats each row's entry for each of the row's ids."""
        return by_row if self.rows is None else by_row[self.rows]


@dataclass(frozen=True)
class Keys(Parsed):
    """The 64-bit hashes of ids. 0 is a missing id."""

    keys: np.ndarray
    rows: np.ndarray | None = None
    values: np.ndarray | None = None
    """The factor on each id's embedding."""
    cut: np.ndarray | None = None
    """The rows that lost keys to `max_length`."""
    as_given: np.ndarray | None = None
    """If `keys` are those of the ids' usual spelling: the keys of the ids as they came."""

    def marks(self, chosen: np.ndarray) -> Marks:
        if self.rows is None:
            empty = self.keys == 0
        else:
            empty = np.bincount(self.rows, minlength=len(chosen)) == 0
        cut = None if self.cut is None else self.cut & chosen
        return Marks(empty & chosen, ids=self.by_id(chosen), cut=cut)

    def row_sums(self, count: int) -> np.ndarray:
        return self.keys if self.rows is None else _sums(self.keys, self.rows, count)

    def binned(self) -> Binned:
        keys = spaced(self.keys)
        return Binned(keys & (BINS - 1), keys != 0, one_per_row=self.rows is None)


@dataclass(frozen=True)
class Numbers(Parsed):
    numbers: np.ndarray
    """[rows], float64. A missing number is NaN."""

    def marks(self, chosen: np.ndarray) -> Marks:
        return Marks(np.isnan(self.numbers) & chosen)

    def row_sums(self, count: int) -> np.ndarray:
        return float_bits(self.numbers)

    def binned(self) -> Binned | None:
        return _by_size(self.numbers, one_per_row=True)


@dataclass(frozen=True)
class Vectors(Parsed):
    lengths: np.ndarray
    """The number of floats in each row: 0 if its vector is missing."""
    floats: np.ndarray

    def marks(self, chosen: np.ndarray) -> Marks:
        return Marks((self.lengths == 0) & chosen)

    def row_sums(self, count: int) -> np.ndarray:
        return _sums(float_bits(self.floats), np.repeat(np.arange(count), self.lengths), count)

    def binned(self) -> Binned:
        return _by_size(self.floats, one_per_row=False)


@compiled(nogil=True)
def float_bits(numbers: np.ndarray) -> np.ndarray:
    """As float32, which text and typed files agree on. Adding 0 turns −0 into 0."""
    bits = np.empty(len(numbers), np.int64)
    for i in range(len(numbers)):
        single = np.float32(np.float32(numbers[i]) + np.float32(0))
        bits[i] = -1 if np.isnan(single) else single.view(np.int32)
    return bits


def spaced(values: np.ndarray) -> np.ndarray:
    """The stride is a prime, so that rows which take turns, as slots on a page do, are all met."""
    widest = max(len(values) / _BINNED_VALUES, 1)
    return values[:: max(stride for stride in (1, 7, 13, 31, 127) if stride <= widest)]


def _sums(values: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    sums = np.zeros(count, np.int64)
    np.add.at(sums, rows, values)
    return sums


def _by_size(numbers: np.ndarray, one_per_row: bool) -> Binned:
    """A bin for each sign and power of two, from 2⁻⁶³ to 2⁶³. Zero has the first."""
    sample = spaced(numbers).astype(np.float32)
    powers = np.where(sample == 0, 0, (np.frexp(sample)[1] + 64).clip(1, 127))
    return Binned(np.where(sample < 0, powers + 128, powers), ~np.isnan(sample), one_per_row)

"""Finds repeated rows among any number of them, from a sample of fixed size.

Each row gets a hash of its values. A sample keeps the smallest hashes, so a row is in every sample
of rows that hold it, or in none (a bottom-k sketch; Beyer et al., 2007).
"""

import base64
import dataclasses
import functools
import math
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ctrdist.base.compiled import compiled
from ctrdist.features.encoder import Encoder
from ctrdist.features.hashing import crossed_keys
from ctrdist.features.parsed import float_bits
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.row_notes import notes_of

SAMPLE_SIZE = 2**14
_LARGEST = 2**63 - 1


class Estimate(NamedTuple):
    value: float
    error: float
    """Its standard error."""


def row_hashes(encoder: Encoder, examples: Examples) -> np.ndarray:
    """[rows], from the labels and the fields. It depends on no vocabulary and no file format.

    Fields that an update added are left out, so that earlier rows can still be recognised.
    """
    notes = notes_of(examples.raw)
    if notes:
        return notes.hashes
    count = len(examples.raw.lines)
    total = np.zeros(count, np.int64)
    for number, labels in enumerate(examples.labels):
        _add_salted(total, float_bits(labels), _salt(f"label {number}"))
    for field in encoder.served_fields:
        if not (field.crosses or field.feature.added):
            _add_salted(total, examples.values[field.name].row_sums(count), _salt(field.name))
    return crossed_keys(total, np.zeros(count, np.int32))


@compiled(nogil=True)
def _add_salted(total: np.ndarray, values: np.ndarray, salt: np.int64) -> None:
    for row in range(len(total)):
        total[row] += values[row] * salt


@dataclass(frozen=True)
class RowSample:
    """Every hash up to `limit`, sorted, and how many rows had each."""

    hashes: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    counts: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    limit: int = _LARGEST

    def with_rows(self, hashes: np.ndarray, size: int = SAMPLE_SIZE) -> "RowSample":
        distinct, counts = np.unique(hashes[hashes <= self.limit], return_counts=True)
        return self.merged(RowSample(distinct, counts), size)

    def merged(self, other: "RowSample", size: int = SAMPLE_SIZE) -> "RowSample":
        limit = min(self.limit, other.limit)
        one, two = self._up_to(limit), other._up_to(limit)
        hashes, places = np.unique(np.append(one.hashes, two.hashes), return_inverse=True)
        counts = np.bincount(places, np.append(one.counts, two.counts)).astype(np.int64)
        limit = int(hashes[size - 1]) if len(hashes) > size else limit
        return RowSample(hashes[:size], counts[:size], limit)

    def without(self, other: "RowSample") -> "RowSample":
        """Takes out the rows of `other`, which must be among these."""
        comparable = self._up_to(other.limit)
        counts = comparable.counts - other._counts_of(comparable.hashes)
        return RowSample(comparable.hashes[counts > 0], counts[counts > 0], comparable.limit)

    def repeated(self) -> Estimate:
        """The share of the distinct rows that come more than once."""
        return self._share(self.counts > 1, np.ones(len(self.counts)))

    def overlap(self, earlier: "RowSample") -> Estimate:
        """The share of these rows that `earlier` has too, less what chance explains.

        A new row matches by chance as often as one of `earlier`'s matches another (Good, 1953).
        """
        comparable = self._up_to(earlier.limit)
        matches = self._share(earlier._counts_of(comparable.hashes) > 0, comparable.counts)
        by_chance = self._share(earlier.counts > 1, earlier.counts)
        return Estimate(matches.value - by_chance.value, math.hypot(matches.error, by_chance.error))

    def is_among(self, earlier: "RowSample") -> bool:
        """Whether a clear part of these rows is in `earlier`."""
        share, error = self.overlap(earlier)
        return share > max(0.1, 4 * error)

    def stored(self) -> dict[str, Any]:
        pairs = np.stack([self.hashes, self.counts]).astype("<i8")
        return {"limit": self.limit, "pairs": base64.b64encode(zlib.compress(pairs.data)).decode()}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        pairs = np.frombuffer(zlib.decompress(base64.b64decode(stored["pairs"])), "<i8")
        hashes, counts = pairs.reshape(2, -1)
        return cls(hashes, counts, stored["limit"])

    def _up_to(self, limit: int) -> "RowSample":
        end = np.searchsorted(self.hashes, limit, "right")
        return RowSample(self.hashes[:end], self.counts[:end], min(limit, self.limit))

    def _counts_of(self, hashes: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.hashes, hashes)
        return np.where(np.isin(hashes, self.hashes), np.append(self.counts, 0)[places], 0)

    @staticmethod
    def _share(chosen: np.ndarray, weights: np.ndarray) -> Estimate:
        total = float(weights.sum())
        if not total:
            return Estimate(0, 1)
        error = 0.5 * math.sqrt(np.square(weights, dtype=float).sum()) / total
        return Estimate(float(weights[chosen].sum()) / total, error)


@functools.cache
def _salt(name: str) -> np.int64:
    """An odd factor for each field, so that the same values in other columns make another row."""
    seed = np.array([zlib.crc32(name.encode())], np.int64)
    return np.int64(crossed_keys(seed, np.zeros(1, np.int32))[0] | 1)

"""Lookups and row-wise Adagrad on CPU, for one id per lookup, on FBGEMM's own tables.

FBGEMM's backward pass sorts a batch's ids to find the repeated ones. With one id per row, a small
hash table finds them in a fraction of the time. Each table's gradients are added up by one thread,
in the batch's order, so the result does not depend on the number of threads.
"""

import math

import numba
import numpy as np
import torch
from torch import Tensor

from ctrdist.base.compiled import compiled
from ctrdist.tables.torchrec_internals import Kernel

_U = np.uint64
# Vectorized sums need "reassoc". The other fast-math flags would assume finite numbers.
_parallel = compiled(nogil=True, parallel=True, fastmath={"reassoc", "contract"})


class CpuKernel:
    """A `SingleIds`, for a fused kernel of fp32 tables with row-wise Adagrad."""

    def __init__(self, kernel: Kernel) -> None:
        self.lookups, self._kernel = kernel.lookups, kernel
        weights, sums, self._lookups = kernel.flat_state()
        self._weights, self._sums = weights.numpy(), sums.numpy()
        self._floats = int(self._lookups["width"].sum())
        self._ids = np.zeros((0, 0), np.int32)
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # Numba's start sets the OpenMP thread count that they share

    def look_up(self, ids: Tensor) -> Tensor:
        self._ids, vectors = ids.numpy(), torch.empty(ids.shape[1], self._floats)
        _look_up(self._weights, self._lookups, self._ids, vectors.numpy())
        return vectors

    def update(self, gradients: Tensor) -> None:
        state = self._weights, self._sums, self._lookups
        _update(*state, self._ids, gradients.numpy(), *map(np.float32, self._kernel.lr_and_eps()))


@numba.njit(inline="always")
def _row(lookup: np.void, id: int) -> np.uint64:
    """As in FBGEMM, an id past the table's end counts as 0."""
    return _U(id if 0 <= id < lookup["rows"] else 0)


@_parallel
def _look_up(weights: np.ndarray, lookups: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    for b in numba.prange(ids.shape[1]):
        for f in range(len(lookups)):
            width, column = _U(lookups[f]["width"]), _U(lookups[f]["column"])
            start = _U(lookups[f]["weights"]) + _row(lookups[f], ids[f, b]) * width
            for j in range(width):
                out[b, column + j] = weights[start + j]


@_parallel
def _update(
    weights: np.ndarray,
    sums: np.ndarray,
    lookups: np.ndarray,
    ids: np.ndarray,
    gradients: np.ndarray,
    lr: np.float32,
    eps: np.float32,
) -> None:
    tables = np.unique(lookups["sums"])
    for t in numba.prange(len(tables)):
        own = np.flatnonzero(lookups["sums"] == tables[t])
        rows, totals = _by_row(lookups, own, ids, gradients)
        first, width = _U(lookups[own[0]]["weights"]), _U(totals.shape[1])
        for i, row in enumerate(rows):
            square = np.float32(0)
            for j in range(width):
                square += totals[i, j] * totals[i, j]
            sums[_U(tables[t]) + row] += square / np.float32(width)
            rate = lr / (np.sqrt(sums[_U(tables[t]) + row]) + eps)
            for j in range(width):
                weights[first + row * width + j] -= rate * totals[i, j]


@compiled(nogil=True)
def _by_row(
    lookups: np.ndarray, own: np.ndarray, ids: np.ndarray, gradients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that one table's `own` lookups used, and each row's total gradient."""
    table = lookups[own[0]]
    most, width, count = min(len(own) * ids.shape[1], table["rows"]), _U(table["width"]), 0
    bits = 2 + math.ceil(math.log2(most + 1))
    slots = np.full(1 << bits, -1, np.int32)
    rows, totals = np.empty(most, np.uint64), np.zeros((most, table["width"]), np.float32)
    places = np.empty(ids.shape[1], np.uint32)
    for f in own:
        for b, id in enumerate(ids[f]):
            row = _row(table, id)
            slot = row * _U(0x9E3779B97F4A7C15) >> _U(64 - bits)
            while slots[slot] >= 0 and rows[slots[slot]] != row:
                slot = slot + _U(1) & _U(len(slots) - 1)
            if slots[slot] < 0:
                slots[slot], rows[count], count = count, row, count + 1
            places[b] = slots[slot]
        column = _U(lookups[f]["column"])
        for b, place in enumerate(places):
            for j in range(width):
                totals[place, j] += gradients[b, column + j]
    return rows[:count], totals

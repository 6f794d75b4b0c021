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
"""For indices. Numba checks a signed one for being negative, which slows the inner loops."""
_FIBONACCI_HASH = 0x9E3779B97F4A7C15
# Vectorized sums need "reassoc". The other fast-math flags would assume finite numbers.
_parallel = compiled(nogil=True, parallel=True, fastmath={"reassoc", "contract"})


class CpuKernel:
    """A `SingleIdKernel`, for a fused kernel of fp32 tables with row-wise Adagrad."""

    def __init__(self, kernel: Kernel) -> None:
        self.lookups = kernel.lookups
        self._kernel = kernel
        state = kernel.flat_state()
        self._weights = state.weights.numpy()
        self._sums = state.sums.numpy()
        self._records = state.lookups
        self._row_floats = int(state.lookups["width"].sum())
        self._ids = np.zeros((0, 0), np.int32)
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # Numba's start sets the OpenMP thread count that they share

    def look_up(self, ids: Tensor) -> Tensor:
        self._ids = ids.numpy()
        vectors = torch.empty(ids.shape[1], self._row_floats)
        _look_up(self._weights, self._records, self._ids, vectors.numpy())
        return vectors

    def update(self, gradients: Tensor) -> None:
        lr = np.float32(self._kernel.lr)
        eps = np.float32(self._kernel.eps)
        _update(self._weights, self._sums, self._records, self._ids, gradients.numpy(), lr, eps)


@numba.njit(inline="always")
def _row(lookup: np.void, id: int) -> np.uint64:
    """As in FBGEMM, an id past the table's end counts as 0."""
    return _U(id if 0 <= id < lookup["rows"] else 0)


@_parallel
def _look_up(weights: np.ndarray, lookups: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    for sample in numba.prange(ids.shape[1]):
        for i in range(len(lookups)):
            width = _U(lookups[i]["width"])
            column = _U(lookups[i]["column"])
            start = _U(lookups[i]["weights_start"]) + _row(lookups[i], ids[i, sample]) * width
            for j in range(width):
                out[sample, column + j] = weights[start + j]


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
    sums_starts = np.unique(lookups["sums_start"])  # one for each table
    for table in numba.prange(len(sums_starts)):
        table_lookups = np.flatnonzero(lookups["sums_start"] == sums_starts[table])
        rows, totals = _gradients_by_row(lookups, table_lookups, ids, gradients)
        weights_start = _U(lookups[table_lookups[0]]["weights_start"])
        sums_start = _U(sums_starts[table])
        width = _U(totals.shape[1])
        for i, row in enumerate(rows):
            square = np.float32(0)
            for j in range(width):
                square += totals[i, j] * totals[i, j]
            sums[sums_start + row] += square / np.float32(width)
            rate = lr / (np.sqrt(sums[sums_start + row]) + eps)
            for j in range(width):
                weights[weights_start + row * width + j] -= rate * totals[i, j]


@compiled(nogil=True)
def _gradients_by_row(
    lookups: np.ndarray, table_lookups: np.ndarray, ids: np.ndarray, gradients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The rows that one table's lookups used, and each row's total gradient."""
    table = lookups[table_lookups[0]]
    width = _U(table["width"])
    max_rows = min(len(table_lookups) * ids.shape[1], table["rows"])
    rows = np.empty(max_rows, np.uint64)
    totals = np.zeros((max_rows, table["width"]), np.float32)
    row_count = 0
    # A hash table with linear probing, at most a quarter full, from a row to its place in `rows`.
    bits = 2 + math.ceil(math.log2(max_rows + 1))
    slots = np.full(1 << bits, -1, np.int32)
    places = np.empty(ids.shape[1], np.uint32)
    for lookup in table_lookups:
        for sample, id in enumerate(ids[lookup]):
            row = _row(table, id)
            slot = (row * _U(_FIBONACCI_HASH)) >> _U(64 - bits)
            while slots[slot] >= 0 and rows[slots[slot]] != row:
                slot = (slot + _U(1)) & _U(len(slots) - 1)
            if slots[slot] < 0:
                slots[slot] = row_count
                rows[row_count] = row
                row_count += 1
            places[sample] = slots[slot]
        column = _U(lookups[lookup]["column"])
        for sample, place in enumerate(places):
            for j in range(width):
                totals[place, j] += gradients[sample, column + j]
    return rows[:row_count], totals

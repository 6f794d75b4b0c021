"""The tables' initial state. Weights depend only on the seed, the table's name and the row."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ctrdist.config.job import Job
from ctrdist.tables.slices import TensorSlice

BLOCK_ROWS = 2**14
"""Each block of this many rows has a random stream of its own."""


def fill(
    job: Job,
    slices: Sequence[TensorSlice],
    widths: Mapping[str, int],
    threads: int,
    on_progress: Callable[[], None],
    only: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Draws normal values for each table's `widths` columns, and zeroes the others.

    `only` has the sorted rows to fill in each table. By default all are filled.
    """

    def fill_block(tensor_slice: TensorSlice, block_start: int) -> None:
        table = tensor_slice.name.path
        rows, columns = tensor_slice.tensor.shape
        start = max(block_start, tensor_slice.row)
        stop = min(block_start + BLOCK_ROWS, tensor_slice.row + rows)
        chosen = None if only is None else rows_between(only[table], start, stop)
        if chosen is not None and not len(chosen):
            return
        # The block is drawn from its first row and at its full width, however the table is cut.
        random = np.random.default_rng([job.train.seed, zlib.crc32(table.encode()), block_start])
        block = np.zeros((stop - block_start, tensor_slice.shape[1]), np.float32)
        block[:, : widths[table]] = random.standard_normal((len(block), widths[table]), np.float32)
        block *= np.float32(job.model.init_std)
        drawn = torch.from_numpy(
            block[start - block_start :, tensor_slice.column : tensor_slice.column + columns]
        )
        if tensor_slice.tensor.is_cuda:
            torch.cuda.set_device(tensor_slice.tensor.device)  # a new thread starts on GPU 0
        target = tensor_slice.tensor[start - tensor_slice.row : stop - tensor_slice.row]
        if chosen is None:
            target.copy_(drawn)
        else:
            target[chosen] = drawn[chosen].to(target)
        on_progress()

    blocks = [
        (tensor_slice, start) for tensor_slice in slices for start in _block_starts(tensor_slice)
    ]
    with ThreadPoolExecutor(threads, "first-values") as pool:  # NumPy draws without the GIL
        list(pool.map(lambda block: fill_block(*block), blocks))


def rows_between(rows: np.ndarray, start: int, stop: int) -> torch.Tensor:
    """The sorted `rows` that are from `start` up to `stop`, counted from `start`."""
    first, last = np.searchsorted(rows, [start, stop])
    return torch.from_numpy(rows[first:last] - start).long()


def _block_starts(tensor_slice: TensorSlice) -> range:
    """The first row of each of the table's blocks that the slice overlaps."""
    return range(
        tensor_slice.row - tensor_slice.row % BLOCK_ROWS,
        tensor_slice.row + len(tensor_slice.tensor),
        BLOCK_ROWS,
    )

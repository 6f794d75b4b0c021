"""The tables' initial state. Weights depend only on the seed, the table's name and the row."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from ctrdist.config.job import Job
from ctrdist.tables.shard import Shard

BLOCK_ROWS = 2**14
"""Each block of this many rows has a random stream of its own."""


def fill(
    job: Job,
    shards: Sequence[Shard],
    widths: Mapping[str, int],
    threads: int,
    on_progress: Callable[[], None],
    only: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Draws normal values for each table's `widths` columns, and zeroes the others.

    `only` has the sorted rows to fill in each table. By default all are filled.
    """

    def fill_block(shard: Shard, start: int) -> None:
        table, (rows, columns) = shard.name.path, shard.tensor.shape
        first, stop = max(start, shard.row), min(start + BLOCK_ROWS, shard.row + rows)
        chosen = None if only is None else rows_between(only[table], first, stop)
        if chosen is not None and not len(chosen):
            return
        random = np.random.default_rng([job.train.seed, zlib.crc32(table.encode()), start])
        block = np.zeros((stop - start, shard.shape[1]), np.float32)
        block[:, : widths[table]] = random.standard_normal((len(block), widths[table]), np.float32)
        block *= np.float32(job.model.init_std)
        own = torch.from_numpy(block[first - start :, shard.column : shard.column + columns])
        if shard.tensor.is_cuda:
            torch.cuda.set_device(shard.tensor.device)  # a new thread starts on GPU 0
        target = shard.tensor[first - shard.row : stop - shard.row]
        if chosen is None:
            target.copy_(own)
        else:
            target[chosen] = own[chosen].to(target)
        on_progress()

    blocks = [
        (shard, start)
        for shard in shards
        for start in range(
            shard.row - shard.row % BLOCK_ROWS, shard.row + len(shard.tensor), BLOCK_ROWS
        )
    ]
    with ThreadPoolExecutor(threads, "first-values") as pool:  # NumPy draws without the GIL
        list(pool.map(lambda block: fill_block(*block), blocks))


def rows_between(rows: np.ndarray, start: int, stop: int) -> torch.Tensor:
    """Those of the sorted `rows` from `start` up to `stop`, counted from `start`."""
    return torch.from_numpy(rows[slice(*np.searchsorted(rows, [start, stop]))] - start).long()

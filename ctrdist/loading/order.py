"""The reading order: which rows make each step's batch, whatever the number of workers.

A *unit* is one row group of a shard. An epoch puts the units in a seeded order, which gives one
stream of rows. A *round* is a run of consecutive steps whose rows are read and shuffled together.

A *lane* is `LANE` consecutive positions of the global batch. In a round, each lane takes its rows
from its own window of the stream, shuffled. A worker fills the same positions of every batch, so it
reads only the windows of its lanes.

Nothing depends on what was read before, so the step number is enough to resume.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrdist.prepare.shards import unit_size

LANE = 1024


@dataclass(frozen=True)
class Order:
    shard_rows: tuple[int, ...]
    batch_size: int
    seed: int = 0
    shuffle: bool = True
    shuffle_rows: int = 2**18

    @functools.cached_property
    def rows(self) -> int:
        return sum(self.shard_rows)

    @property
    def steps(self) -> int:
        """The number of steps in an epoch. The last batch may be short."""
        return -(-self.rows // self.batch_size)

    @property
    def round_steps(self) -> int:
        return max(8, self.shuffle_rows // self.batch_size)

    @property
    def rounds(self) -> int:
        return -(-self.steps // self.round_steps)

    def round_of(self, step: int) -> int:
        """The round that holds `step`. Both count from 0, across all epochs."""
        epoch, step = divmod(step, self.steps)
        return epoch * self.rounds + step // self.round_steps

    def first_step(self, round: int) -> int:
        epoch, round = divmod(round, self.rounds)
        return epoch * self.steps + round * self.round_steps

    def share(self, world: int) -> int:
        """The most rows of a batch that one worker gets."""
        return -(-self.batch_size // world)

    def read(
        self, round: int, rank: int, world: int
    ) -> tuple[list[tuple[int, int]], np.ndarray, list[int]]:
        """What one worker reads in a round.

        Returns the (shard, row group) pairs to read, the indices of the worker's rows in their
        concatenation, and the number of those rows in each step.
        """
        epoch, round = divmod(round, self.rounds)
        grid = self._stream_indices(epoch, round, rank, world)
        positions, counts = grid[grid >= 0], (grid >= 0).sum(1).tolist()
        if not len(positions):
            return [], positions, counts
        shards, groups, starts = _units(
            self.shard_rows, (self.seed, epoch) if self.shuffle else None
        )
        first, last = np.searchsorted(starts, [positions.min(), positions.max()], "right") - 1
        wanted = np.arange(first, last + 1)
        if self.shuffle:
            positions -= starts[first]
        else:  # skip the units that hold only other workers' rows
            wanted, unit = np.unique(
                np.searchsorted(starts, positions, "right") - 1, return_inverse=True
            )
            lengths = starts[wanted + 1] - starts[wanted]
            positions += (lengths.cumsum() - lengths - starts[wanted])[unit]
        units = zip(shards[wanted].tolist(), groups[wanted].tolist(), strict=True)
        return list(units), positions, counts

    def _stream_indices(self, epoch: int, round: int, rank: int, world: int) -> np.ndarray:
        """[steps, the worker's batch positions]: row indices in the epoch's stream, or −1.

        −1 marks the positions that the epoch's short last batch leaves empty.
        """
        size, start = self.batch_size, round * self.round_steps * self.batch_size
        rows = min(self.rows - start, self.round_steps * size)
        low, high = (min(size, r * self.share(world)) for r in (rank, rank + 1))
        grid = np.full((-(-rows // size), high - low), -1)
        if not self.shuffle:
            places = np.arange(len(grid))[:, None] * size + np.arange(low, high)
            return np.where(places < rows, start + places, -1)
        full, rest = divmod(rows, size)
        for left in range(low - low % LANE, high, LANE):
            right = min(left + LANE, size)
            begin, end = (full * edge + min(rest, edge) for edge in (left, right))
            window = np.full(len(grid) * (right - left), -1)
            random = np.random.default_rng([self.seed, epoch, round, left])
            window[: end - begin] = start + begin + random.permutation(end - begin)
            a, b = max(left, low), min(right, high)
            grid[:, a - low : b - low] = window.reshape(len(grid), -1)[:, a - left : b - left]
        return grid


class Turn(NamedTuple):
    """One worker's part of a *turn*: the evaluation steps in which each worker scores one unit."""

    unit: tuple[int, int] | None
    """(shard, row group), or None if no unit is left for this worker."""
    rows: int
    """How many of the unit's rows to score: all, unless `max_rows` cuts it short."""
    longest: int
    """The most rows that any worker has in this turn, which sets the number of steps."""
    first: int = 0
    """The number of rows in all the units that were dealt before this one."""


def dealt(shard_rows: tuple[int, ...], max_rows: int | None, rank: int, world: int) -> list[Turn]:
    """This rank's turns. Held-out units go to the ranks round-robin, so each is decoded once.

    `max_rows` takes a random sample of the units, which is the same in every run.
    """
    capped = max_rows is not None and max_rows < sum(shard_rows)
    shards, groups, starts = _units(shard_rows, (0, 0) if capped else None)
    lengths = np.trim_zeros(np.diff(starts.clip(max=max_rows or starts[-1]))).tolist()
    turns = []
    for first in range(0, len(lengths), world):
        own, longest = first + rank, max(lengths[first : first + world])
        if own < len(lengths):
            unit = int(shards[own]), int(groups[own])
            turns.append(Turn(unit, lengths[own], longest, int(starts[own])))
        else:
            turns.append(Turn(None, 0, longest))
    return turns


@functools.lru_cache(maxsize=2)
def _units(shard_rows: Sequence[int], seed: tuple[int, int] | None) -> tuple[np.ndarray, ...]:
    """In an epoch's order: each unit's shard, its row group, and where it starts in the stream.

    The starts have one extra entry at the end: the length of the stream.
    """
    rows = np.array(shard_rows, np.int32)
    sizes = unit_size(rows)
    counts = -(-rows // sizes)
    units = np.arange(counts.sum(), dtype=np.int32)
    if seed:
        np.random.default_rng(seed).shuffle(units)
    shards = np.repeat(np.arange(len(rows), dtype=np.int32), counts)[units]
    groups = units - (counts.cumsum(dtype=np.int32) - counts)[shards]
    lengths = np.minimum(sizes[shards], rows[shards] - groups * sizes[shards])
    return shards, groups, np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)

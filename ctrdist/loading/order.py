"""The reading order: which rows make each step's batch, whatever the number of workers.

An epoch puts the row groups of all shards in a seeded order, which gives one stream of rows. A
*round* is a run of consecutive steps whose rows are read and shuffled together.

A *lane* is `LANE` consecutive positions of the global batch. In a round, each lane takes its rows
from its own window of the stream, shuffled. A worker fills the same positions of every batch, so it
reads only the windows of its lanes.

Nothing depends on what was read before, so the step number is enough to resume.

With `data.group`, a shard's row is a whole group, and so is each row here.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrdist.prepare.shards import row_group_size

LANE = 1024
_MIN_ROUND_STEPS = 8
_NO_ROW = -1
"""At the positions that an epoch's short last batch leaves empty."""
_SAMPLE_SEED = (0, 0)


class RowGroup(NamedTuple):
    shard: int
    number: int
    """Its place among the row groups of that shard."""


class RoundRows(NamedTuple):
    """What one worker reads in a round."""

    row_groups: list[RowGroup]
    indices: np.ndarray
    """The worker's rows, step after step, as indices into the concatenated `row_groups`."""
    step_rows: list[int]
    """How many of the `indices` belong to each step."""


class _Stream(NamedTuple):
    """All row groups, in the order of one epoch."""

    shards: np.ndarray
    numbers: np.ndarray
    starts: np.ndarray
    """Where each row group starts in the stream, and then the stream's length."""

    def places_of(self, rows: np.ndarray) -> np.ndarray:
        """The place in the stream of the row group that holds each row."""
        return np.searchsorted(self.starts, rows, "right") - 1

    def row_groups(self, places: np.ndarray) -> list[RowGroup]:
        return list(map(RowGroup, self.shards[places].tolist(), self.numbers[places].tolist()))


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
        return math.ceil(self.rows / self.batch_size)

    @property
    def round_steps(self) -> int:
        return max(_MIN_ROUND_STEPS, self.shuffle_rows // self.batch_size)

    @property
    def rounds(self) -> int:
        return math.ceil(self.steps / self.round_steps)

    def round_of(self, step: int) -> int:
        """The round that holds `step`. Both count from 0, across all epochs."""
        epoch, step_in_epoch = divmod(step, self.steps)
        return epoch * self.rounds + step_in_epoch // self.round_steps

    def first_step(self, round: int) -> int:
        epoch, round_in_epoch = divmod(round, self.rounds)
        return epoch * self.steps + round_in_epoch * self.round_steps

    def share(self, world: int) -> int:
        """The most rows of a batch that one worker gets."""
        return math.ceil(self.batch_size / world)

    def read(self, round: int, rank: int, world: int) -> RoundRows:
        return self.read_between(round, rank * self.share(world), (rank + 1) * self.share(world))

    def read_between(self, round: int, start: int, stop: int) -> RoundRows:
        """The rows at these positions of each batch."""
        epoch, round_in_epoch = divmod(round, self.rounds)
        batch = self.batch_size
        grid = self._stream_indices(epoch, round_in_epoch, min(start, batch), min(stop, batch))
        has_row = grid != _NO_ROW
        indices = grid[has_row]
        step_rows = has_row.sum(1).tolist()
        if not len(indices):
            return RoundRows([], indices, step_rows)
        stream = _stream(self.shard_rows, (self.seed, epoch) if self.shuffle else None)
        if self.shuffle:  # the windows of a worker's lanes are one stretch of the stream
            first, last = stream.places_of(np.array([indices.min(), indices.max()]))
            places = np.arange(first, last + 1)
            indices -= stream.starts[first]
        else:  # skip the row groups that hold only other workers' rows
            places, group_of_row = np.unique(stream.places_of(indices), return_inverse=True)
            lengths = stream.starts[places + 1] - stream.starts[places]
            starts_once_read = lengths.cumsum() - lengths
            indices += (starts_once_read - stream.starts[places])[group_of_row]
        return RoundRows(stream.row_groups(places), indices, step_rows)

    def _stream_indices(
        self, epoch: int, round_in_epoch: int, worker_start: int, worker_stop: int
    ) -> np.ndarray:
        """[steps, the worker's batch positions]: indices in the epoch's stream, or `_NO_ROW`."""
        batch = self.batch_size
        first_row = round_in_epoch * self.round_steps * batch
        rows = min(self.rows - first_row, self.round_steps * batch)
        steps = math.ceil(rows / batch)
        if not self.shuffle:
            in_round = np.arange(steps)[:, None] * batch + np.arange(worker_start, worker_stop)
            return np.where(in_round < rows, first_row + in_round, _NO_ROW)

        full_steps, last_step_rows = divmod(rows, batch)

        def rows_before(position: int) -> int:
            """How many of the round's rows go to the batch positions before this one."""
            return full_steps * position + min(last_step_rows, position)

        grid = np.full((steps, worker_stop - worker_start), _NO_ROW)
        for lane_start in range(worker_start - worker_start % LANE, worker_stop, LANE):
            lane_stop = min(lane_start + LANE, batch)
            window_start = first_row + rows_before(lane_start)
            window_rows = rows_before(lane_stop) - rows_before(lane_start)
            random = np.random.default_rng([self.seed, epoch, round_in_epoch, lane_start])
            lane = np.full((steps, lane_stop - lane_start), _NO_ROW)
            lane.ravel()[:window_rows] = window_start + random.permutation(window_rows)
            # A lane at either end of the worker's positions is shared with the next worker.
            start = max(lane_start, worker_start)
            stop = min(lane_stop, worker_stop)
            workers_part = lane[:, start - lane_start : stop - lane_start]
            grid[:, start - worker_start : stop - worker_start] = workers_part
        return grid


class Turn(NamedTuple):
    """One worker's part of a *turn*: the evaluation steps in which each scores one row group."""

    row_group: RowGroup | None
    """None if no row group is left for this worker."""
    rows: int
    """How many of the row group's rows to score: all, unless `max_rows` cuts it short."""
    longest: int
    """The most rows that any worker has in this turn, which sets the number of steps."""
    first: int = 0
    """The number of rows in all the row groups that were dealt before this one."""


def turns_of(
    shard_rows: tuple[int, ...], max_rows: int | None, rank: int, world: int
) -> list[Turn]:
    """This rank's turns. Held-out row groups go to the ranks round-robin, so each is decoded once.

    `max_rows` takes a random sample of the row groups, which is the same in every run.
    """
    is_sample = max_rows is not None and max_rows < sum(shard_rows)
    stream = _stream(shard_rows, _SAMPLE_SEED if is_sample else None)
    starts = stream.starts.clip(max=max_rows or stream.starts[-1])
    lengths = np.trim_zeros(np.diff(starts)).tolist()
    turns = []
    for first_place in range(0, len(lengths), world):
        longest = max(lengths[first_place : first_place + world])
        place = first_place + rank
        if place < len(lengths):
            row_group = RowGroup(int(stream.shards[place]), int(stream.numbers[place]))
            turns.append(Turn(row_group, lengths[place], longest, int(starts[place])))
        else:
            turns.append(Turn(None, 0, longest))
    return turns


@functools.lru_cache(maxsize=2)
def _stream(shard_rows: tuple[int, ...], seed: tuple[int, int] | None) -> _Stream:
    """Without a seed, the row groups stay in the order of the files."""
    rows = np.array(shard_rows, np.int32)
    group_rows = row_group_size(rows)
    group_counts = (rows + group_rows - 1) // group_rows
    order = np.arange(group_counts.sum(), dtype=np.int32)
    if seed is not None:
        np.random.default_rng(seed).shuffle(order)
    shards = np.repeat(np.arange(len(rows), dtype=np.int32), group_counts)[order]
    groups_before_shard = group_counts.cumsum(dtype=np.int32) - group_counts
    numbers = order - groups_before_shard[shards]
    lengths = np.minimum(group_rows[shards], rows[shards] - numbers * group_rows[shards])
    starts = np.cumulative_sum(lengths, dtype=np.int64, include_initial=True)
    return _Stream(shards, numbers, starts)

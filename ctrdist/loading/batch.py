"""The packed batch, and how a worker's batches are read from shards."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.base.threads import ahead
from ctrdist.features.layout import Layout
from ctrdist.loading.order import Order, Turn
from ctrdist.prepare.shards import read_units

ROUNDS_AT_ONCE = 2
"""Two, so that a reader decodes one round while it waits for storage to deliver the next."""


class Batch(NamedTuple):
    """One worker's rows of a step, as the flat arrays of TorchRec's `KeyedJaggedTensor`.

    A bag is the ids of one row for one lookup. The all-to-all needs the same number of bags from
    every worker, so a short batch is padded with empty bags. Numbers, labels and weights are not
    padded.
    """

    ids: np.ndarray
    """The ids of lookup 0 for all rows, then those of lookup 1, and so on."""
    lengths: np.ndarray | None
    """[lookups · padded rows]: the number of ids in each bag. None if every bag holds one."""
    values: np.ndarray | None
    """The factor on each id's embedding (TorchRec's per-sample weights)."""
    numbers: np.ndarray
    """[rows · dense width]: the dense features, row by row."""
    labels: np.ndarray
    """[rows · tasks], row by row."""
    weights: np.ndarray | None


def pack(
    table: pa.Table | None, layout: Layout, counts: Iterable[int], size: int
) -> Iterator[Batch]:
    """Cuts encoded rows into batches of `counts[i]` rows, each padded to `size` rows."""
    flat: dict[str, np.ndarray] = {}
    offsets: dict[int, np.ndarray] = {}
    columns = {
        name: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        for name, column in (zip(table.column_names, table.columns, strict=True) if table else ())
    }
    for name, array in columns.items():
        if pa.types.is_list(array.type):
            offsets[int(name.lstrip("idvalue"))], array = array.offsets.to_numpy(), array.values
        if not name.startswith(("x", "vector")):
            flat[name] = array.to_numpy()
    lookups, nothing = range(len(layout.lookups)), np.zeros(0, np.float32)
    numbers = dense_features(columns, layout, len(table or ()))
    labels = np.stack([flat.get(column, nothing) for column in layout.labels], 1)
    for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0)):
        rows = slice(start, stop)
        spans = [slice(*offsets[i][[start, stop]]) if i in offsets else rows for i in lookups]
        ids = [flat.get(f"id{i}", nothing.view(np.int32))[spans[i]] for i in lookups]
        lengths = values = None
        if offsets or stop - start < size:
            grid = np.zeros((len(lookups), size), np.int32)
            grid[:, : stop - start] = 1
            for i, starts in offsets.items():
                grid[i, : stop - start] = np.diff(starts[start : stop + 1])
            lengths = grid.ravel()
        if layout.valued:
            values = np.concatenate(
                [
                    flat[f"value{i}"][spans[i]]
                    if f"value{i}" in flat
                    else np.ones(len(ids[i]), np.float32)
                    for i in lookups
                ]
            )
        weights = flat["weight"][rows] if "weight" in flat else None
        dense = numbers[rows].ravel(), labels[rows].ravel(), weights
        yield Batch(np.concatenate(ids), lengths, values, *dense)


def dense_features(columns: Mapping[str, pa.Array], layout: Layout, rows: int) -> np.ndarray:
    """[rows, dense width], from encoded columns."""
    dense, start = np.empty((rows, layout.dense_width), np.float32), len(layout.numbers)
    for j in range(start if rows else 0):
        dense[:, j] = columns[f"x{j}"].to_numpy()
    for k, length in enumerate(layout.vectors.values() if rows else ()):
        floats = columns[f"vector{k}"].flatten().to_numpy()
        dense[:, start : start + length], start = floats.reshape(rows, length), start + length
    return dense


@dataclass(frozen=True)
class Reading:
    """One worker's batches for a range of steps. Any process can read any of its rounds."""

    shards: tuple[str, ...]
    layout: Layout
    order: Order
    rank: int
    world: int
    steps: range

    @property
    def rounds(self) -> range:
        order, steps = self.order, self.steps
        return range(order.round_of(steps[0]), order.round_of(steps[-1]) + 1) if steps else range(0)

    def read(self, round: int) -> list[Batch]:
        units, rows, counts = self.order.read(round, self.rank, self.world)
        table = (
            read_units((self.shards[s], group) for s, group in units).take(rows) if units else None
        )
        batches = pack(table, self.layout, counts, self.order.share(self.world))
        numbered = enumerate(batches, self.order.first_step(round))
        return [batch for step, batch in numbered if step in self.steps]


def read_ahead(reading: Reading) -> Iterator[Batch]:
    """Yields the batches, which threads of this process prefetch."""
    return itertools.chain.from_iterable(ahead(reading.read, reading.rounds, ROUNDS_AT_ONCE))


def read_turns(
    shards: Sequence[str], layout: Layout, turns: Iterable[Turn], share: int
) -> Iterator[Batch]:
    """A worker's held-out batches, each of at most `share` rows.

    All workers get the same number of batches, because every lookup is a collective.
    """

    def read(turn: Turn) -> list[Batch]:
        steps = -(-turn.longest // share)
        size = -(-turn.longest // steps)
        counts = np.diff((np.arange(steps + 1) * size).clip(max=turn.rows)).tolist()
        table = turn.unit and read_units([(shards[turn.unit[0]], turn.unit[1])])
        return list(pack(table, layout, counts, size))

    return itertools.chain.from_iterable(ahead(read, turns, 8))

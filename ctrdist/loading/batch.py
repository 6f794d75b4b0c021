"""The packed batch, and how a worker's batches are read from shards."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.base.threads import ahead
from ctrdist.features.events import ITEM_KEY, SEEN_KEYS
from ctrdist.features.layout import Layout, LookupColumns
from ctrdist.loading.order import Order, Turn
from ctrdist.objectives.retrieval import Candidates
from ctrdist.prepare.grouped import unfolded
from ctrdist.prepare.shards import read_row_groups

ROUNDS_AT_ONCE = 2
"""Two, so that a reader decodes one round while it waits for storage to deliver the next."""


class BatchLookup(NamedTuple):
    """One lookup's part of a batch."""

    ids: np.ndarray
    values: np.ndarray | None
    lengths: np.ndarray | None
    """[rows]. None if the lookup has one id in every row."""

    @property
    def rows(self) -> int:
        return len(self.ids if self.lengths is None else self.lengths)


class Events(NamedTuple):
    """What retrieval has of each row. See `features.events`."""

    items: np.ndarray
    seen: pa.Array


class Batch(NamedTuple):
    """One worker's rows of a step, as flat arrays."""

    ids: np.ndarray
    """The ids of lookup 0 for all rows, then those of lookup 1, and so on."""
    lengths: np.ndarray | None
    """[lookups · rows]: each row's number of ids. None if every lookup has just one."""
    values: np.ndarray | None
    """The factor on each id's embedding."""
    numbers: np.ndarray
    """[rows · dense width]: the dense features, row by row."""
    labels: np.ndarray
    """[rows · tasks], row by row."""
    weights: np.ndarray | None
    group_sizes: np.ndarray | None = None
    """[groups], for a job with groups."""
    history_rows: tuple[np.ndarray, ...] = ()
    """With groups, [rows] for each history: the row that holds this row's, which has no ids if
    that is another."""
    events: Events | None = None
    candidates: Candidates | None = None
    item_lookups: Mapping[int, BatchLookup] | None = None
    """By the lookup's number: the candidates' ids, which stand in for the rows' own."""


def by_lookup(batch: Batch, layout: Layout) -> list[BatchLookup]:
    rows = len(batch.labels) // len(layout.labels)
    parts = []
    start = 0
    for number, lookup in enumerate(layout.lookups):
        lengths = None
        if batch.lengths is not None and lookup.is_bag:
            lengths = batch.lengths[number * rows : (number + 1) * rows]
        stop = start + (rows if lengths is None else int(lengths.sum()))
        values = None if batch.values is None else batch.values[start:stop]
        parts.append(BatchLookup(batch.ids[start:stop], values, lengths))
        start = stop
    return [(batch.item_lookups or {}).get(number, part) for number, part in enumerate(parts)]


def lookups_in(
    columns: Mapping[str, pa.Array], layout: Layout, rows: int
) -> dict[int, BatchLookup]:
    """Those that some encoded columns have, by their number."""
    parts = {}
    for number, names in enumerate(layout.lookup_columns):
        if names.ids in columns:
            lookup = _encoded_lookup(columns, names)
            span = lookup.span(slice(0, rows))
            lengths = None if lookup.offsets is None else np.diff(lookup.offsets)
            values = lookup.values_in(span) if layout.valued else None
            parts[number] = BatchLookup(lookup.ids[span], values, lengths)
    return parts


class _EncodedLookup(NamedTuple):
    """One lookup's part of some encoded rows, as flat arrays."""

    ids: np.ndarray
    values: np.ndarray | None = None
    offsets: np.ndarray | None = None
    """[rows + 1]: where each row's ids begin. None if each row has one."""

    def span(self, rows: slice) -> slice:
        """The place of these rows' ids."""
        if self.offsets is None:
            return rows
        return slice(self.offsets[rows.start], self.offsets[rows.stop])

    def values_in(self, span: slice) -> np.ndarray:
        if self.values is None:
            return np.ones(span.stop - span.start, np.float32)
        return self.values[span]


def pack(table: pa.Table | None, layout: Layout, counts: Iterable[int]) -> Iterator[Batch]:
    """Cuts a shard's records, which are rows or groups, into batches of `counts[i]` of them."""
    if not table:
        yield from (empty_batch(layout) for _ in counts)
        return
    columns = {name: _one_array(table[name]) for name in table.column_names}
    sizes = None
    history_rows: list[np.ndarray] = []
    first_rows = np.arange(len(table) + 1)
    if layout.is_grouped:
        columns, sizes, history_rows = unfolded(columns, layout)
        first_rows = np.cumulative_sum(sizes, include_initial=True)
    lookups = [_encoded_lookup(columns, names) for names in layout.lookup_columns]
    has_bags = any(lookup.offsets is not None for lookup in lookups)
    numbers = dense_features(columns, layout, first_rows[-1])
    labels = np.stack([columns[name].to_numpy() for name in layout.labels], 1)
    weights = columns["weight"].to_numpy() if "weight" in columns else None
    for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0)):
        rows = slice(int(first_rows[start]), int(first_rows[stop]))
        spans = [(lookup, lookup.span(rows)) for lookup in lookups]
        values = None
        if layout.valued:
            values = np.concatenate([lookup.values_in(span) for lookup, span in spans])
        yield Batch(
            ids=np.concatenate([lookup.ids[span] for lookup, span in spans]),
            lengths=_lengths(lookups, rows) if has_bags else None,
            values=values,
            numbers=numbers[rows].ravel(),
            labels=labels[rows].ravel(),
            weights=None if weights is None else weights[rows],
            group_sizes=None if sizes is None else sizes[start:stop],
            history_rows=tuple(holders[rows] - rows.start for holders in history_rows),
            events=_events(columns, rows) if layout.item_fields else None,
        )


def _events(columns: Mapping[str, pa.Array], rows: slice) -> Events:
    return Events(columns[ITEM_KEY][rows].to_numpy(), columns[SEEN_KEYS][rows])


def dense_features(columns: Mapping[str, pa.Array], layout: Layout, rows: int) -> np.ndarray:
    """[rows, dense width], from encoded columns."""
    dense = np.empty((rows, layout.dense_width), np.float32)
    fill_dense(dense, columns, layout)
    return dense


def fill_dense(dense: np.ndarray, columns: Mapping[str, pa.Array], layout: Layout) -> None:
    """Writes the numbers and vectors that `columns` has to their places in `dense`."""
    for place, name in enumerate(layout.number_columns.values()):
        if name in columns:
            dense[:, place] = columns[name].to_numpy()
    start = len(layout.numbers)
    for name, length in zip(layout.vector_columns.values(), layout.vectors.values(), strict=True):
        if name in columns:
            floats = columns[name].flatten().to_numpy()
            dense[:, start : start + length] = floats.reshape(len(dense), length)
        start += length


def _one_array(column: pa.ChunkedArray) -> pa.Array:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def _encoded_lookup(columns: Mapping[str, pa.Array], names: LookupColumns) -> _EncodedLookup:
    ids = columns[names.ids]
    if not pa.types.is_list(ids.type):
        values = columns[names.values].to_numpy() if names.values else None
        return _EncodedLookup(ids.to_numpy(), values)
    values = columns[names.values].values.to_numpy() if names.values else None
    return _EncodedLookup(ids.values.to_numpy(), values, ids.offsets.to_numpy())


def _lengths(lookups: Sequence[_EncodedLookup], rows: slice) -> np.ndarray:
    lengths = np.ones((len(lookups), rows.stop - rows.start), np.int32)
    for i, lookup in enumerate(lookups):
        if lookup.offsets is not None:
            lengths[i] = np.diff(lookup.offsets[rows.start : rows.stop + 1])
    return lengths.ravel()


def empty_batch(layout: Layout) -> Batch:
    no_floats = np.zeros(0, np.float32)
    return Batch(
        ids=np.zeros(0, np.int32),
        lengths=np.zeros(0, np.int32),
        values=no_floats if layout.valued else None,
        numbers=no_floats,
        labels=no_floats,
        weights=None,
        group_sizes=np.zeros(0, np.int32) if layout.is_grouped else None,
        events=Events(np.zeros(0, np.int64), pa.array([], pa.list_(pa.int64()))),
    )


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
        if not self.steps:
            return range(0)
        return range(self.order.round_of(self.steps[0]), self.order.round_of(self.steps[-1]) + 1)

    def read(self, round: int) -> list[Batch]:
        row_groups, rows, counts = self.order.read(round, self.rank, self.world)
        table = None
        if row_groups:
            table = read_row_groups(
                (self.shards[shard], group) for shard, group in row_groups
            ).take(rows)
        batches = pack(table, self.layout, counts)
        numbered = enumerate(batches, self.order.first_step(round))
        return [batch for step, batch in numbered if step in self.steps]


def read_ahead(reading: Reading) -> Iterator[Batch]:
    """Yields the batches, which threads of this process prefetch."""
    return itertools.chain.from_iterable(ahead(reading.read, reading.rounds, ROUNDS_AT_ONCE))


def read_turns(
    shards: Sequence[str], layout: Layout, turns: Iterable[Turn], share: int
) -> Iterator[Batch]:
    """A worker's held-out batches, each of at most `share` records.

    All workers get the same number of batches, because every lookup is a collective.
    """

    def read(turn: Turn) -> list[Batch]:
        steps = math.ceil(turn.longest / share)
        size = math.ceil(turn.longest / steps)
        counts = np.diff((np.arange(steps + 1) * size).clip(max=turn.rows)).tolist()
        table = None
        if turn.row_group:
            shard, group = turn.row_group
            table = read_row_groups([(shards[shard], group)])
        return list(pack(table, layout, counts))

    return itertools.chain.from_iterable(ahead(read, turns, 8))

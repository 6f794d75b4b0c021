"""Finds a batch's distinct ids, so that each is looked up and sent once. The readers do this."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ctrdist.base.threads import ahead
from ctrdist.errors import JobError
from ctrdist.features.layout import Layout
from ctrdist.loading import loops
from ctrdist.loading.batch import ROUNDS_AT_ONCE, Batch, BatchLookup, Reading, by_lookup
from ctrdist.loading.packing import Packing, packing_of
from ctrdist.loading.routes import RankRoutes, Route, key_of
from ctrdist.objectives.grouped import Grouping
from ctrdist.objectives.retrieval import Candidates

Array = Any
"""A NumPy array in a reader, and a tensor once `train.feed` has copied it."""
_RUN = 256
"""The most gradients in one sum. A GPU gives each sum one thread for each column, so an id that
fills a batch is summed in runs, and then the runs are."""


class Sums(NamedTuple):
    """Weighted sums of a matrix's rows, as `embedding_bag` takes them.

    Their order is fixed, so a GPU gives the same bits each time, as it wouldn't with `index_add`.
    """

    indices: Array
    offsets: Array | None
    """[sums + 1]: where each one's indices begin. None if each has one index."""
    weights: Array | None = None


class IdRequest(NamedTuple):
    """What a batch needs of one route. A *bag* is the ids that make one of the model's vectors."""

    rows: Array
    """Each distinct id's row in its stack, in the order of `counts`."""
    counts: list[list[int]]
    """[stacks, ranks]: how many of those rows each holds."""
    group_lengths: list[int]
    """For each group, the batch's rows, or the positions of a sequence."""
    to_bags: Sums
    """From the distinct ids' vectors to the bags: group by group, and in each row by row."""
    to_ids: tuple[Sums, ...]
    """One after the other, from the bags' gradients to the distinct ids'."""


class SharedHistory(NamedTuple):
    """How the rows of groups share one history, whose ids only its first row has."""

    holders: Array
    """[rows]: the row that has this row's ids."""
    positions: int
    """How many there would be if each row had its own."""


class RoutedBatch(NamedTuple):
    """A `Batch` whose ids have become a request for each route."""

    requests: tuple[IdRequest, ...]
    numbers: Array
    """[rows, dense width]"""
    labels: Array
    """[rows, tasks]"""
    weights: Array | None
    history_lengths: tuple[Array, ...]
    """[rows] for each history."""
    grouping: Grouping | None = None
    shared_histories: tuple[SharedHistory, ...] = ()
    """With groups, one for each history."""
    candidates: Candidates | None = None
    packing: Packing | None = None
    """For a next-item model."""


class _ListedIds(NamedTuple):
    """A batch's ids for one route, strip by strip."""

    ids: np.ndarray
    bags: np.ndarray
    values: np.ndarray | None
    strip_starts: np.ndarray
    """[strips + 1]"""


def read_routed(reading: Reading, routes: RankRoutes) -> Iterator[RoutedBatch]:
    """Yields the batches, which threads of this process prefetch."""
    rounds = ahead(lambda n: routed_round(reading, routes, n), reading.rounds, ROUNDS_AT_ONCE)
    return (batch for batches in rounds for batch in batches)


def routed_round(reading: Reading, routes: RankRoutes, round: int) -> list[RoutedBatch]:
    return [routed(batch, routes) for batch in reading.read(round)]


def routed(batch: Batch, routes: RankRoutes) -> RoutedBatch:
    layout = routes.layout
    labels = batch.labels.reshape(-1, len(layout.labels))
    lookups = by_lookup(batch, layout)
    history_lengths: list[Array] = [lookups[h.lookups[0]].lengths for h in layout.histories]
    sharing = zip(batch.history_rows, history_lengths, strict=False)
    packing = None
    if layout.item_fields and history_lengths:
        packing = packing_of(history_lengths[0], batch.group_sizes)
    return RoutedBatch(
        tuple(_request(lookups, route, routes) for route in routes.each),
        batch.numbers.reshape(len(labels), layout.dense_width),
        labels,
        batch.weights,
        tuple(history_lengths),
        None if batch.group_sizes is None else _grouping(batch.group_sizes.astype(np.int64)),
        tuple(SharedHistory(holders, int(lengths[holders].sum())) for holders, lengths in sharing),
        batch.candidates,
        packing,
    )


def _grouping(sizes: np.ndarray) -> Grouping:
    return Grouping(firsts=(sizes.cumsum() - sizes).repeat(sizes), sizes=sizes.repeat(sizes))


def _request(lookups: list[BatchLookup], route: Route, routes: RankRoutes) -> IdRequest:
    layout = routes.layout
    members = list(route.groups.values())
    lengths = [
        len(lookups[first].ids) if layout.lookups[first].is_sequence else lookups[first].rows
        for first, *_ in members
    ]
    bag_count = route.strips * sum(
        n * len(group) for n, group in zip(lengths, members, strict=True)
    )
    listed = _listed(lookups, lengths, route, layout)

    numbers, ids, strips = loops.numbered(listed.ids, listed.strip_starts)
    stack_rows, destinations = _located(ids, strips, route, routes.world)
    each_number = np.arange(len(ids), dtype=np.int32)
    destination_count = route.stacks * routes.world
    by_destination, starts, _ = loops.grouped(destinations, each_number, None, destination_count)
    place_of_number = loops.placed(by_destination, each_number)
    places = loops.taken(place_of_number, numbers)

    has_bags = any(lookup.lengths is not None for lookup in lookups)
    if has_bags or listed.values is not None:
        to_bags = Sums(*loops.grouped(listed.bags, places, listed.values, bag_count))
    else:
        to_bags = Sums(loops.placed(listed.bags, places), offsets=None)
    return IdRequest(
        rows=stack_rows[by_destination],
        counts=np.diff(starts).reshape(route.stacks, routes.world).tolist(),
        group_lengths=lengths,
        to_bags=to_bags,
        to_ids=_in_runs(Sums(*loops.grouped(places, listed.bags, listed.values, len(ids)))),
    )


def _listed(
    lookups: list[BatchLookup], group_lengths: list[int], route: Route, layout: Layout
) -> _ListedIds:
    """Each id is listed once for each strip of its table, with the bag that it goes to."""
    by_strip: list[list[tuple[BatchLookup, np.ndarray]]] = [
        [] for _ in range(len(route.tables) * route.strips)
    ]
    first_strips = {table: number * route.strips for number, table in enumerate(route.tables)}
    start = 0
    for group, length in zip(route.groups.values(), group_lengths, strict=True):
        row_bags = len(group) * route.strips
        stop = start + length * row_bags
        for slot, (i, strip) in enumerate(itertools.product(group, range(route.strips))):
            lookup = layout.lookups[i]
            bags = np.arange(start + slot, stop, row_bags, dtype=np.int32)
            lengths = lookups[i].lengths
            if lengths is not None and not lookup.is_sequence:
                bags = bags.repeat(lengths)
            by_strip[first_strips[lookup.table] + strip].append((lookups[i], bags))
        start = stop
    parts = [part for strip_parts in by_strip for part in strip_parts]
    is_valued = any(layout.lookups[i].valued for group in route.groups.values() for i in group)
    sizes = (sum(len(bags) for _, bags in strip_parts) for strip_parts in by_strip)
    return _ListedIds(
        ids=np.concatenate([lookup.ids for lookup, _ in parts]),
        bags=np.concatenate([bags for _, bags in parts]),
        values=np.concatenate([lookup.values for lookup, _ in parts]) if is_valued else None,
        strip_starts=np.array([0, *itertools.accumulate(sizes)]),
    )


def _located(
    ids: np.ndarray, strips: np.ndarray, route: Route, world: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each id's row in its stack, and its destination: the stack's number · world + the rank."""
    blocks = route.blocks
    keys = key_of(strips, ids)
    numbers = np.searchsorted(blocks["first_key"], keys, "right") - 1
    within = keys - blocks["first_key"][numbers]
    is_outside = (within >= blocks["rows"][numbers]) | (ids < 0)
    if is_outside.any():
        table = route.tables[strips[is_outside][0] // route.strips]
        raise JobError(
            f"the prepared rows hold the id {ids[is_outside][0]}, for which the table {table!r} "
            "has no row; delete them to prepare them again"
        )
    rows = blocks["start"][numbers] + within * blocks["stride"][numbers]
    destinations = (blocks["stack"] * world + blocks["rank"])[numbers]
    return rows.astype(np.int32), destinations.astype(np.int32)


def _in_runs(sums: Sums) -> tuple[Sums, ...]:
    """The same sums, in two steps if one is longer than `_RUN`."""
    assert sums.offsets is not None
    if np.diff(sums.offsets).max(initial=0) <= _RUN:
        return (sums,)
    run_offsets, first_runs = loops.cut(sums.offsets, _RUN)
    runs = np.arange(len(run_offsets) - 1, dtype=np.int32)
    return sums._replace(offsets=run_offsets), Sums(runs, first_runs)

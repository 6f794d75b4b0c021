import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrdist.features.layout import Layout, Lookup
from ctrdist.loading import batch
from ctrdist.loading.batch import Reading, read_ahead
from ctrdist.loading.order import Order, turns_of
from ctrdist.prepare.shards import read_row_groups, row_group_size, write_shard


def rows_by_step(order, round, rank, world):
    """Each row as its number in the data set."""
    units, taken, counts = order.read(round, rank, world)
    starts, read = np.cumsum([0, *order.shard_rows]), [np.zeros(0, int)]
    for shard, group in units:
        size = row_group_size(order.shard_rows[shard])
        read.append(np.arange(starts[shard], starts[shard + 1])[group * size :][:size])
    steps = np.split(np.concatenate(read)[taken], np.cumsum(counts)[:-1])
    return dict(enumerate(steps, order.first_step(round)))


def global_batches(order, steps, world):
    rounds = range(order.round_of(steps[0]), order.round_of(steps[-1]) + 1)
    parts = [rows_by_step(order, round, rank, world) for round in rounds for rank in range(world)]
    assert all(len(rows) <= order.share(world) for part in parts for rows in part.values())
    return [np.concatenate([part[step] for part in parts if step in part]) for step in steps]


@given(st.data(), st.lists(st.integers(1, 40_000) | st.integers(1, 50), min_size=1, max_size=4))
def test_each_row_is_trained_once_an_epoch_whatever_the_stops_and_workers(data, shard_rows):
    least = 1 + sum(shard_rows) // 60
    size, shuffle = data.draw(st.integers(least, 4 * least + 8)), data.draw(st.booleans())
    order = Order(tuple(shard_rows), size, data.draw(st.integers(0, 9)), shuffle, 10 * size)
    stops = data.draw(st.sets(st.integers(1, 2 * order.steps), max_size=5))
    edges, batches = sorted({0, *stops, 2 * order.steps}), []
    for start, stop in itertools.pairwise(edges):
        batches += global_batches(order, range(start, stop), data.draw(st.integers(1, 8)))
    for epoch in (batches[: order.steps], batches[order.steps :]):
        assert np.array_equal(np.sort(np.concatenate(epoch)), np.arange(sum(shard_rows)))
    unbroken = global_batches(order, range(2 * order.steps), 1)
    assert all(map(np.array_equal, batches, unbroken))


def test_a_million_rows_come_once_each_and_in_a_new_order_each_epoch(tmp_path):
    shards = tuple(f"{tmp_path}/{number}.parquet" for number in range(4))
    for uri, ids in zip(shards, np.arange(10**6, dtype=np.int32).reshape(4, -1), strict=True):
        write_shard(uri, pa.table({"id0": ids, "label": np.zeros(len(ids), "f")}))
    layout = Layout((Lookup("a", "a", "a", False, False),), (), {"a": 10**6})

    def epochs(order):
        batches = read_ahead(Reading(shards, layout, order, 0, 1, range(2 * order.steps)))
        return np.concatenate([batch.ids for batch in batches]).reshape(2, -1)

    assert (epochs(Order((250_000,) * 4, 4096, shuffle=False)) == np.arange(10**6)).all()
    first, second = epochs(Order((250_000,) * 4, 4096))
    assert (np.sort([first, second]) == np.arange(10**6)).all()
    assert (first == second).mean() < 0.001 and (np.diff(first) == 1).mean() < 0.001
    assert len(set(first[:4096] // 250_000)) == 4


def test_the_plan_for_terabyte_takes_a_few_megabytes():
    order = Order((130_000,) * 33_847, 65_536, shuffle_rows=2**24)
    tracemalloc.start()
    parts = (order.read(order.round_of(50_000), rank, 64) for rank in range(64))
    rows = sum(sum(part.step_rows) for part in parts)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert order.rows > 4.4e9 and rows == 2**24 and peak < 25e6


@pytest.mark.parametrize("world", [1, 2, 16])
@pytest.mark.parametrize("max_rows", [None, 60_000])
def test_each_row_group_of_held_out_rows_is_decoded_by_one_rank(
    tmp_path, monkeypatch, world, max_rows
):
    sizes, decoded, read_row_groups = (50_000, 7, 90_000), [], batch.read_row_groups
    shards = [f"{tmp_path}/{number}.parquet" for number in range(3)]
    parts = np.split(np.arange(sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
    for uri, ids in zip(shards, parts, strict=True):
        write_shard(uri, pa.table({"id0": ids, "label": np.zeros(len(ids), "f")}))
    layout = Layout((Lookup("a", "a", "a", False, False),), (), {"a": 10**6})
    monkeypatch.setattr(batch, "read_row_groups", lambda u: decoded.extend(u) or read_row_groups(u))

    def batches(rank, world):
        turns = turns_of(sizes, max_rows, rank, world)
        return list(batch.read_turns(shards, layout, turns, 4096 // world))

    ranks = [batches(rank, world) for rank in range(world)]
    assert (
        len(decoded) == len(set(decoded)) <= sum(pq.read_metadata(s).num_row_groups for s in shards)
    )
    assert len({len(own) for own in ranks}) == 1  # every lookup is a collective
    rows = np.sort(np.concatenate([b.ids for own in ranks for b in own]))
    assert len(set(rows)) == len(rows) == (max_rows or sum(sizes))
    assert np.array_equal(rows, np.sort(np.concatenate([b.ids for b in batches(0, 1)])))


def test_in_order_a_rank_reads_only_the_row_groups_that_hold_its_rows():
    order = Order((2**20,) * 2, 65_536, shuffle=False, shuffle_rows=2**21)
    assert [len(order.read(0, rank, 16).row_groups) for rank in range(16)] == [order.steps] * 16


def test_shards_with_and_without_nullable_columns_are_read_together(tmp_path):
    """As after a `prepare` that an older release began."""
    table, (old, new) = (
        pa.table({"id0": [1, 2], "id1": [[3], []]}),
        (f"{tmp_path}/{n}" for n in "ab"),
    )
    pq.write_table(table, old), write_shard(new, table)
    assert read_row_groups([(new, 0), (old, 0)]).to_pylist() == 2 * table.to_pylist()

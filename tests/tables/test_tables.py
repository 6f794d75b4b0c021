import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

from ctrdist.base.clock import Clock
from ctrdist.features.cells import Keys
from ctrdist.features.encoder import Encoder
from ctrdist.features.layout import layout_of
from ctrdist.loading.batch import pack
from ctrdist.tables import first_values
from ctrdist.tables.sharded import ShardedTables
from ctrdist.tables.slices import Part, TensorSlice
from tests.jobs import fed, make_job
from tests.ranks import device, on_ranks
from tests.train.oracle import first_table

SHARDINGS = ["table_wise", "row_wise", "column_wise"]


def one_step(folder, world, sharding, features, start, bags, values=None):
    """Every field gets the same bags, one a rank. SGD at rate 1 on the mean of the vectors' sums.

    Returns the pooled vectors [bags, fields, width], and each table afterwards.
    """
    features = {n: {"kind": "multi", "hash_size": len(start)} | f for n, f in features.items()}
    settings = {"sharding": sharding, "optimizer": "sgd", "lr": 1}
    job = make_job(folder, {"features": features, "tables": settings})
    encoder, ids = Encoder(job, {}), np.array([i for bag in bags for i in bag], np.int32)
    keys = Keys(ids, np.repeat(np.arange(len(bags)), [len(bag) for bag in bags]), values)
    rows = encoder.table(dict.fromkeys(features, keys), dict.fromkeys(features, ids), len(bags))
    rows, share = rows.append_column("label", [np.zeros(len(bags), "f")]), -(-len(bags) // world)

    def step():
        tables = ShardedTables(
            job, encoder.layout, dict.fromkeys(features, start.shape[1]), device()
        )
        own = rows.slice(dist.get_rank() * share, share)
        places = [
            (
                s,
                (
                    slice(s.row, s.row + len(s.tensor)),
                    slice(s.column, s.column + s.tensor.shape[1]),
                ),
            )
            for s in tables.slices()
        ]
        for shard, place in places:
            shard.tensor.copy_(start[place])
        (batch,) = fed(pack(own, encoder.layout, [len(own)]), tables)
        tables.start_step(0, 1)
        (pooled,) = tables.exchange.look_up(batch.ids, Clock(device())).values()
        tables.exchange.send_gradients({"fields": torch.full_like(pooled, 1 / len(bags))})
        tables.update(lambda gradient: gradient, torch.tensor(True), Clock(device()))
        return pooled.detach().cpu(), [(s.name, p, s.tensor.cpu()) for s, p in places]

    pooled, shards = zip(*on_ranks(world, step), strict=True)
    after = {name: torch.full_like(start, torch.nan) for name in features}
    for name, place, tensor in (shard for own in shards for shard in own):
        after[name.removeprefix("tables/")][place] = tensor
    return torch.cat(pooled), after


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("world", [1, 2])
def test_updates_do_not_shrink_as_ranks_are_added(tmp_path, world, sharding):
    _, after = one_step(tmp_path, world, sharding, {"a": {}}, torch.zeros(2, 4), [[0], [1]])
    assert after["a"].eq(-0.5).all()


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_sums_and_means_are_right_across_shards(tmp_path, sharding):
    start = torch.tensor([1.0, 2, 3, 6])[:, None].repeat(1, 8)
    features = {"sum": {}, "mean": {"pooling": "mean"}}
    pooled, after = one_step(tmp_path, 2, sharding, features, start, [[0, 1, 3], []])
    torch.testing.assert_close(pooled, torch.tensor([[9.0, 3], [0, 0]])[..., None].repeat(1, 1, 8))
    assert after["sum"][:, 0].tolist() == [0.5, 1.5, 3, 5.5]


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("world", [1, 2])
def test_a_weighted_mean_gets_the_update_of_a_mean(tmp_path, world, sharding):
    features = {"a": {"pooling": "mean", "value_separator": ":"}}
    start, values = torch.zeros(2, 8), np.array([1.0, 3.0])
    _, after = one_step(tmp_path, world, sharding, features, start, [[0, 1]], values)
    assert after["a"].tolist() == [[-0.5] * 8, [-1.5] * 8]


def test_a_table_may_have_too_few_rows_for_every_rank(tmp_path):
    _, after = one_step(tmp_path, 3, "row_wise", {"a": {}}, torch.zeros(4, 4), [[0], [3], [3]])
    assert after["a"][:, 0].tolist() == pytest.approx([-1 / 3, 0, 0, -2 / 3])


@pytest.mark.parametrize(("sharding", "dtype"), [("row_wise", "fp32"), ("column_wise", "fp16")])
def test_first_values_depend_on_the_row_alone_and_count_as_progress(tmp_path, sharding, dtype):
    settings = {"sharding": sharding, "dtype": dtype, "optimizer": "sgd"}
    job = make_job(tmp_path, {"features": {"item": {"hash_size": 70_001}}, "tables": settings})
    expected = first_table(job, "item", 70_001, 7)

    def check():
        tables, blocks = ShardedTables(job, layout_of(job), {"item": 7}, device()), []
        tables.initialise(lambda: blocks.append(1))
        for shard in tables.slices():
            rows, columns = shard.tensor.shape
            own = expected[shard.row :, shard.column :][:rows, :columns]
            assert torch.equal(shard.tensor.cpu(), own.to(shard.tensor.dtype))
        return len(blocks)

    assert sum(on_ranks(2, check)) == (6 if sharding == "row_wise" else 10)


def test_blocks_of_first_values_are_drawn_at_the_same_time(tmp_path):
    shard = TensorSlice(Part.TABLES.tensor("a"), (2**15, 4), torch.zeros(2**15, 4))
    both_blocks = threading.Barrier(2, timeout=60)
    first_values.fill(job := make_job(tmp_path), [shard], {"a": 4}, 2, both_blocks.wait)
    assert torch.equal(shard.tensor, first_table(job, "a", 2**15, 4))

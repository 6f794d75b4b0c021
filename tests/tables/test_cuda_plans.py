"""The plans and the masked step that GPUs get. Without GPUs, they run on gloo."""

import pytest
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as FusedKernel,
)

from ctrdist.base.clock import Clock
from ctrdist.errors import JobError, RunError
from ctrdist.loading.batch import read_ahead
from ctrdist.model.network import Network
from ctrdist.tables import placement
from ctrdist.tables.machines import Machines
from ctrdist.tables.memory import reserved_bytes
from ctrdist.tables.sharded import ShardedTables
from tests.jobs import fed, launch_of, make_job, poisoned, train
from tests.ranks import TWO, device, on_ranks
from tests.train.oracle import assert_matches_plain_training

CARD = 8 * 10**9


@pytest.mark.parametrize(
    ("sharding", "optimizer"),
    [("table_row_wise", "rowwise_adagrad"), ("table_column_wise", "adagrad")],
)
def test_two_nodes_with_a_nan_batch_match_one_plain_rank(tmp_path, sharding, optimizer):
    tables = {"sharding": sharding, "optimizer": optimizer, "replicate_up_to": 6}
    job = make_job(tmp_path, {"tables": tables, "model.dim": 22})
    result = train(job, 4, poisoned({2}), nodes=2, gpu_bytes=CARD)
    assert_matches_plain_training(job, skipped={2})
    assert result["nodes"] == ["node-0", "node-0", "node-1", "node-1"]
    (item,) = (table for table in result["tables"] if table["table"] == "item")
    assert item["sharding"] == sharding and len(item["shards"]) > 1
    assert len({rank // 2 for rank, _ in item["shards"]}) == 1


@pytest.mark.parametrize("optimizer", ["adam", "sgd", "rmsprop", "adagrad"])
def test_the_masked_step_skips_a_nan_batch_under_any_optimizer(tmp_path, optimizer):
    changes = {
        "train": {"optimizer": optimizer, "lr": 1e-3, "weight_decay": 0.1, "clip_norm": 0.5},
        "tables": {"l2": 0.1, "replicate_up_to": 12},
        "train.max_skipped_share": 0.5,
    }
    train(job := make_job(tmp_path, changes), TWO, poisoned({0, 3}), gpu_bytes=CARD)
    assert_matches_plain_training(job, skipped={0, 3})


def host_memory_job(folder, changes):
    """A job with a table of 7 MB, and the size of a card that has room for half of it."""
    job = make_job(folder, {"features.item.hash_size": 200_000} | changes)
    reserved = reserved_bytes(job, launch_of(job).layout, Machines("cuda", 1, 1, CARD, CARD))
    return job, reserved.head + 4 * 10**6


def test_a_host_memory_table_trains_as_a_plain_one_and_saves_keep_its_cache(tmp_path):
    job, card = host_memory_job(tmp_path, {"checkpoint.every_steps": 2})

    def forbid_emptying_after_the_first_lookup():
        reset = FusedKernel.reset_cache_states

        def checked(kernel):
            assert kernel.step == 0, "a save emptied the cache"
            reset(kernel)

        FusedKernel.reset_cache_states = checked

    result = train(job, before=forbid_emptying_after_the_first_lookup, gpu_bytes=card)
    assert {t["table"]: t["kernel"] for t in result["tables"]}["item"] == "fused_uvm_caching"
    assert_matches_plain_training(job)


def test_a_load_is_not_hidden_by_the_cache_of_a_host_memory_table(tmp_path):
    job, card = host_memory_job(tmp_path, {})
    launch = launch_of(job)

    def vectors_before_and_after_a_load():
        widths = Network(job, launch.layout).widths
        tables = ShardedTables(job, launch.layout, widths, device(), gpu_bytes=card)
        tables.initialise()
        batches = list(read_ahead(launch.reading(0, 1, range(1))))
        largest = []
        for batch in fed(batches * 2, tables):
            largest.append(
                tables.exchange.look_up(batch.ids, Clock(device()))["fields"].abs().max().item()
            )
            for shard in tables.slices():
                shard.tensor.zero_()
        return largest

    ((before, after),) = on_ranks(1, vectors_before_and_after_a_load)
    assert before > 0 and after == 0


@pytest.mark.parametrize("fault", [None, JobError, KeyError])
def test_every_rank_gets_rank_zeros_plan_or_its_failure(tmp_path, fault):
    job = make_job(tmp_path, {"tables.sharding": "row_wise"})
    other, layout = make_job(tmp_path, {"tables.sharding": "table_wise"}), launch_of(job).layout

    def plan():
        real = placement.plan_tables

        def disagreeing(_, *rest):
            if fault and dist.get_rank() == 0:
                raise fault("only on rank 0")
            return real(other if dist.get_rank() else job, *rest)

        placement.plan_tables = disagreeing
        try:
            return ShardedTables(job, layout, Network(job, layout).widths, device()).plan.tables
        except (JobError, RunError) as error:
            return type(error), str(error)

    first, second = on_ranks(2, plan)
    assert first == second
    if fault:
        assert first[0] is (JobError if fault is JobError else RunError)
        assert "only on rank 0" in first[1]
    else:
        assert {table.sharding for table in first} == {"row_wise"}

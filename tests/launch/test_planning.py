import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrdist import api
from ctrdist.config import recipes
from ctrdist.errors import JobError
from ctrdist.tables.memory import CUDA_BYTES
from ctrdist.train.step import Trainer
from tests.jobs import job_file, launch_of, make_job, make_rows, train, write_csv
from tests.ranks import device, on_ranks

TERABYTE = recipes.folder() / "criteo/terabyte.yaml"


@pytest.mark.parametrize("nodes", [1, 2, 8])
def test_terabyte_fits_on_the_gpus(nodes):
    plan = api.plan(TERABYTE, nodes=nodes, gpus_per_node=8)
    assert {table.kernel for table in plan.tables} <= {"fused", "dense"}
    assert not any("column" in table.sharding for table in plan.tables)
    assert len(plan.device_bytes) == 8 * nodes and max(plan.device_bytes) < 80e9
    assert (
        sum(plan.device_bytes) > sum(4 * table.rows * table.width for table in plan.tables) > 1e10
    )


def test_tables_too_large_for_the_gpu_go_behind_a_cache_and_then_do_not_fit(command):
    machine = ("plan", TERABYTE, "--nodes", 1, "--gpus-per-node", 1, "--gpu-memory", 40)
    status, said = command(*machine)
    assert status == 0 and "fused_uvm_caching" in said and "behind a cache" in said
    status, said = command(*machine, "--host-memory", 8)
    assert status == 2 and "don't fit" in said and "tables.dtype=fp16" in said


def test_host_memory_must_hold_the_save_buffers():
    """The tables take 57 GB. In host memory behind a cache, the large ones are there twice."""
    for gpus, gpu_memory, too_little, enough in ((8, 80, 50, 70), (1, 40, 100, 120)):
        machine = {"nodes": 1, "gpus_per_node": gpus, "gpu_memory": gpu_memory}
        plan = api.plan(TERABYTE, **machine, host_memory=enough)
        assert sum(plan.save_bytes) == pytest.approx(56.9e9, rel=0.01)
        with pytest.raises(JobError, match="as much again in host memory for saving"):
            api.plan(TERABYTE, **machine, host_memory=too_little)


def test_the_head_gets_what_it_needs_whatever_the_card():
    def head(*changes, gpu_memory=80):
        machine = {"nodes": 1, "gpus_per_node": 1, "gpu_memory": gpu_memory}
        return api.plan(TERABYTE, *changes, **machine).head_bytes - CUDA_BYTES

    eager = head("train.compile=false", gpu_memory=24)
    assert eager == pytest.approx(6.5e9, rel=0.1)
    assert head() == pytest.approx(2 * eager, rel=0.05)
    with pytest.raises(JobError, match=r"the head needs .* lower train.batch_size"):
        head("train.batch_size=1000000")


@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "table_row_wise", "table_column_wise"])
def test_a_pin_is_kept(kind):
    changes = (f"tables.pin.C1={kind}", "tables.optimizer=adagrad")
    plan = api.plan(TERABYTE, *changes, nodes=2, gpus_per_node=8)
    assert [table.sharding for table in plan.tables if table.table == "C1"] == [kind]


@pytest.mark.parametrize("tables", [{}, {"optimizer": "adagrad", "dtype": "fp16"}], ids=str)
def test_planned_sizes_are_the_real_ones(tmp_path, tables):
    job = make_job(tmp_path, {"features.item.hash_size": 300_000, "tables": tables})
    with pytest.raises(JobError, match="run `ctrdist prepare` first"):
        api.plan(job, nodes=2, gpus_per_node=0)
    launch, plan = launch_of(job), api.plan(job, nodes=2, gpus_per_node=0)

    def allocated():
        shards = Trainer(job, launch.layout, device()).tables.slices()
        return sum(
            {
                s.tensor.untyped_storage().data_ptr(): s.tensor.untyped_storage().nbytes()
                for s in shards
            }.values()
        )

    real = sum(on_ranks(2, allocated))
    assert sum(size for t in plan.tables for _, size in t.shards) == pytest.approx(real, rel=0.01)
    assert sum(plan.save_bytes) == pytest.approx(real, rel=0.01)
    assert sum(plan.host_bytes) == pytest.approx(2 * real, rel=0.1)


@pytest.mark.parametrize("nodes", [1, 2, 8])
def test_tables_are_balanced_by_their_distinct_ids_and_not_by_their_size(tmp_path, command, nodes):
    """All tables are as large, and one has most of the distinct ids."""
    random, world = np.random.default_rng(0), 8 * nodes
    spreads = {"busy": 10**6} | {f"id{i}": 3 + 20 * i for i in range(9)}
    columns = {name: random.integers(spread, size=4096 * world) for name, spread in spreads.items()}
    pq.write_table(pa.table(columns | {"label": columns["busy"] % 2}), tmp_path / "rows.parquet")
    changes = {
        "features": {name: {"hash_size": 100_000} for name in spreads},
        "data": {"train": str(tmp_path / "rows.parquet"), "valid": None},
        "train.batch_size": 4096 * world,
    }
    job = make_job(tmp_path, changes)
    machines = ("--nodes", nodes, "--gpus-per-node", 8)
    _, said = command("plan", job_file(job, tmp_path / "job.yaml"), *machines)
    assert "sends a step" in said and "assumes that ids seldom repeat" in said
    guessed = api.plan(job, nodes=nodes, gpus_per_node=8)
    api.prepare(job)
    counted = api.plan(job, nodes=nodes, gpus_per_node=8)
    assert counted.tables[0].sharding == "row_wise"
    assert max(counted.sent_bytes) < 1.2 * np.mean(counted.sent_bytes) < max(guessed.sent_bytes) / 5


def test_an_updates_job_is_planned_with_its_grown_vocabularies(tmp_path):
    train(job := make_job(tmp_path, {"features.user.min_count": 1}))
    day = [row | {"user": f"new{row['user']}"} for row in make_rows(200, seed=5)]
    api.update(job.run_dir, write_csv(tmp_path / "day.csv", day), tmp_path / "update", accept=True)
    before, after = (
        api.plan(tmp_path / run / "job.yaml", nodes=1, gpus_per_node=2) for run in ("run", "update")
    )
    assert after.counted_ids and after.tables[0].rows > before.tables[0].rows


def test_a_card_that_cuda_alone_fills_is_named_as_the_cause():
    with pytest.raises(JobError, match=r"the GPUs are too small.*2 GB of that for CUDA"):
        api.plan(TERABYTE, nodes=1, gpus_per_node=1, gpu_memory=1)

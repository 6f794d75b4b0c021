import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

from ctrdist import storage
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.save import Saver
from ctrdist.checkpoint.stored import committed
from ctrdist.errors import JobError, Stopped
from ctrdist.launch.start import resume
from ctrdist.loading.batch import read_ahead
from ctrdist.train import status
from ctrdist.train.step import Trainer
from tests.jobs import (
    assert_same,
    launch_of,
    logged,
    make_job,
    make_rows,
    notes_of,
    tensors_of,
    train,
    write_csv,
)
from tests.ranks import CUDA, TWO, RankDied, device, on_ranks
from tests.tables.test_exchange import SINGLE

EXACT = 1e-5 * CUDA
"""A GPU's reductions need not repeat bit for bit."""


def train_until_killed(job, world, saved_step, more_steps=0):
    """SIGKILL, so many steps after the checkpoint of that step."""

    def arm():
        step = Trainer.step

        def doomed(trainer, fed, number, *rest):
            if number == saved_step + more_steps:
                while not any(uri.endswith(f"{saved_step:09}") for uri in committed(job.run_dir)):
                    time.sleep(0.01)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            step(trainer, fed, number, *rest)

        Trainer.step = doomed

    with pytest.raises((RankDied, RuntimeError)):
        train(job, world, before=arm)
    assert next(committed(job.run_dir)).endswith(f"{saved_step:09}")


def both(folder, changes, **options):
    return (make_job(folder, changes, run=run, **options) for run in ("broken", "unbroken"))


def test_the_data_goes_on_where_it_stopped(tmp_path):
    broken, unbroken = both(tmp_path, {"train.batch_size": 1, "checkpoint.every_steps": 2}, rows=4)
    train_until_killed(broken, 1, saved_step=2)
    assert train(broken)["rows_trained"] == train(unbroken)["rows_trained"] == 4
    assert "Resuming from step 2" in notes_of(broken)
    assert_same(tensors_of(broken.run_dir), tensors_of(unbroken.run_dir), EXACT)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_killed_run_ends_bit_for_bit_as_an_unbroken_one(tmp_path, precision):
    changes = {
        "model.mlp": {"dropout": 0.3, "batch_norm": True},
        "train": {"epochs": 3, "decay": "cosine", "warmup_steps": 2, "precision": precision},
        "tables": {"replicate_up_to": 12, "l2": 0.01},
        "validation": {"every_steps": 2, "plateau_factor": 0.5},
        "checkpoint.every_steps": 5,
    }
    broken, unbroken = both(tmp_path, changes)
    train_until_killed(broken, TWO, saved_step=10, more_steps=1)
    for job in (broken, unbroken):
        train(job, TWO)
    assert_same(tensors_of(broken.run_dir), tensors_of(unbroken.run_dir), EXACT)
    lines = [[(x["step"], x["rows"], x["lr"]) for x in logged(job)] for job in (broken, unbroken)]
    assert lines[0] == lines[1] and [step for step, *_ in lines[0]] == list(range(1, 22))


def test_a_compiled_run_resumes_bit_for_bit(tmp_path):
    """With one id a field, the tables' kernel on CPU is compiled too."""
    changes = SINGLE | {"train.compile": True, "checkpoint.every_steps": 3}
    broken, unbroken = both(tmp_path, changes)
    train_until_killed(broken, 1, saved_step=3, more_steps=1)
    assert train(broken)["compiled"] and train(unbroken)["compiled"]
    assert_same(tensors_of(broken.run_dir), tensors_of(unbroken.run_dir), EXACT)


def test_a_run_goes_from_two_to_three_to_one_worker(tmp_path):
    broken, unbroken = both(
        tmp_path, {"train.epochs": 3, "checkpoint.every_steps": 4, "data.valid": None}
    )
    train_until_killed(broken, 2, saved_step=4, more_steps=2)
    train_until_killed(broken, 3, saved_step=12, more_steps=1)
    assert train(broken, 1)["rows_trained"] == train(unbroken, 2)["rows_trained"] == 600
    assert_same(tensors_of(broken.run_dir), tensors_of(unbroken.run_dir), 1e-4)


@pytest.mark.parametrize(
    "plans", ["row_wise table_wise", "table_wise row_wise", "column_wise row_wise"]
)
def test_optimizer_state_outlasts_a_change_of_plan(tmp_path, plans):
    optimizer = "adagrad" if "column" in plans else "rowwise_adagrad"
    changes = {"tables.optimizer": optimizer, "checkpoint.every_steps": 6}
    first, second = (make_job(tmp_path, changes | {"tables.sharding": p}) for p in plans.split())
    train_until_killed(first, TWO, saved_step=6)
    train(second, TWO)
    train(unbroken := make_job(tmp_path, changes, run="unbroken"), TWO)
    assert_same(tensors_of(second.run_dir), tensors_of(unbroken.run_dir), 1e-5)


@pytest.mark.parametrize("world", [1, 3])
def test_a_table_loads_bit_equal_on_other_ranks(tmp_path, world):
    changes = {
        "features": {"item": {"hash_size": 5}},
        "model.dim": 3,
        "tables.sharding": "row_wise",
    }
    launch = launch_of(job := make_job(tmp_path, changes))

    def save():
        trainer = Trainer(job, launch.layout, device())
        for shard in trainer.tables.slices(with_optimizer=False):
            shard.tensor.copy_(torch.arange(shard.row, shard.row + len(shard.tensor))[:, None])
        (saver := Saver(launch.origin, trainer.state, {})).save(Progress(1))
        saver.wait()

    def load():
        trainer = Trainer(job, launch.layout, device())
        resume(trainer, print)
        return trainer.tables.slices(with_optimizer=False)[0].tensor.cpu()

    on_ranks(2, save)
    assert torch.cat(on_ranks(world, load)).tolist() == [[i] * 4 for i in range(5)]


def test_adam_keeps_its_step_count_and_rate(tmp_path):
    launch = launch_of(job := make_job(tmp_path, {"train.lr": 0.1}))

    def one_step():
        trainer = Trainer(job, launch.layout, device(), label_mean=0.5)  # the bias starts at 0
        resume(trainer, print)
        trainer.network.bias.grad.fill_(1)
        for group in trainer.optimizer.param_groups:
            group["lr"] = group["full_lr"]
        trainer.optimizer.step()
        (saver := Saver(launch.origin, trainer.state, {})).save(Progress(1))
        saver.wait()
        return trainer.network.bias.item()

    assert [on_ranks(1, one_step)[0] for _ in range(2)] == pytest.approx([-0.1, -0.2])


def test_a_stop_saves_at_once_and_resumes(tmp_path):
    broken, unbroken = both(tmp_path, {"train.epochs": 2, "data.valid": None})

    def stopping(reading):
        for number, batch in enumerate(read_ahead(reading)):
            if number == 4:
                status.ask_to_stop(broken.run_dir)
                time.sleep(1)
            yield batch

    with pytest.raises(Stopped, match="saved at step"):
        train(broken, TWO, stopping)
    assert 0 < broken.folder.checkpoint_steps()[0] < 14
    status.clear(broken.run_dir)
    assert train(broken, TWO)["rows_trained"] == train(unbroken, TWO)["rows_trained"]
    assert_same(tensors_of(broken.run_dir), tensors_of(unbroken.run_dir), EXACT)


def test_saves_come_by_time_and_the_newest_are_kept(tmp_path):
    changes = {"checkpoint": {"every_seconds": 1e-9, "keep": 3}, "data.valid": None}
    train(job := make_job(tmp_path, changes), TWO)
    steps = job.folder.checkpoint_steps()
    assert len(steps) == 3 and steps[0] == 7


def test_a_finished_run_is_left_alone_but_can_have_more_epochs(tmp_path):
    train(job := make_job(tmp_path))
    assert launch_of(job).finished
    longer, unbroken = (make_job(tmp_path, {"train.epochs": 2}, run=r) for r in ("run", "other"))
    assert train(longer)["rows_trained"] == train(unbroken)["rows_trained"] == 400
    assert_same(tensors_of(longer.run_dir), tensors_of(unbroken.run_dir), EXACT)


def test_another_job_or_other_rows_are_refused_by_key(tmp_path):
    train(job := make_job(tmp_path))
    with pytest.raises(JobError, match=r"item.hash_size was 23 and is now 9; model.dim was 6 and"):
        launch_of(make_job(tmp_path, {"model.dim": 4, "features.item.hash_size": 9}))
    write_csv(tmp_path / "train.csv", make_rows(200, seed=9))
    with pytest.raises(JobError, match="other rows"):
        launch_of(job)
    assert storage.exists(f"{job.run_dir}/result.json")


def test_a_run_on_s3_resumes(tmp_path, s3):
    changes = {"checkpoint.every_steps": 3, "data.valid": None}
    unbroken = make_job(tmp_path, changes)
    storage.write(f"{s3}/rows/train.csv", (tmp_path / "train.csv").read_bytes())
    broken = make_job(
        tmp_path, changes | {"run_dir": f"{s3}/run", "data.train": f"{s3}/rows/*.csv"}
    )
    train_until_killed(broken, TWO, saved_step=3, more_steps=2)
    assert train(broken, TWO)["rows_trained"] == train(unbroken, TWO)["rows_trained"]
    assert [line["step"] for line in logged(broken)] == list(range(1, 8))
    assert_same(tensors_of(broken.run_dir), tensors_of(unbroken.run_dir), EXACT)

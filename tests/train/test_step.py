import pytest
import torch

from ctrdist.config.training import Train
from ctrdist.errors import Diverged
from ctrdist.loading.batch import read_ahead
from ctrdist.train.schedule import scheduled_lr_scale
from ctrdist.train.step import Trainer
from tests.jobs import (
    assert_same,
    fed,
    launch_of,
    logged,
    make_job,
    make_rows,
    notes_of,
    poisoned,
    tensors_of,
    train,
    write_csv,
)
from tests.ranks import TWO, device, on_ranks
from tests.train.oracle import assert_matches_plain_training

BATCH_NORM = {"model.mlp.batch_norm": True, "tables.replicate_up_to": 12}


def state_of(trainer):
    return {(s.name, s.row): s.tensor.cpu().clone() for s in trainer.state() if s.name != "totals"}


def stepped(job, world, stream, look):
    """What `look` finds on each rank, before the first step and after each of three."""
    launch = launch_of(job)

    def run():
        trainer = Trainer(job, launch.layout, device())
        trainer.tables.initialise()
        batches = stream(launch.reading(trainer.rank, world, range(3)))
        found = [look(trainer)]
        for number, batch in enumerate(fed(batches, trainer.tables)):
            trainer.step(batch, number, job.train.batch_size)
            found.append(look(trainer))
        return found

    return on_ranks(world, run)


@pytest.mark.parametrize("rows", [3, 1])
def test_a_rank_with_fewer_rows_hangs_nobody(tmp_path, rows):
    changes = {"train.batch_size": 2, "task": "regression"}  # one row can't hold two classes
    result = train(make_job(tmp_path, BATCH_NORM | changes, rows=rows), 2)
    assert (result["rows_trained"], result["valid"]["rows"]) == (rows, 101)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_batch_that_is_not_finite_changes_nothing(tmp_path, precision):
    job = make_job(tmp_path, BATCH_NORM | {"train.precision": precision, "tables.l2": 0.1})
    for _, first, second, third in stepped(job, TWO, poisoned({1}), state_of):
        assert_same(second, first)
        assert not torch.equal(third["network/bias", 0], second["network/bias", 0])


def test_skipped_rows_are_counted_apart_and_told(tmp_path):
    result = train(job := make_job(tmp_path), TWO, poisoned({2}))
    assert (result["rows_trained"], result["rows_skipped"]) == (168, 32)
    assert "32 rows were skipped" in notes_of(job)


def test_a_run_with_no_finite_batch_fails(tmp_path):
    with pytest.raises(Diverged, match="no batch had a finite loss"):
        train(make_job(tmp_path), 1, poisoned(range(7)))


def test_batch_norm_statistics_are_the_same_on_every_rank(tmp_path):
    def statistics(trainer):
        return {name: buffer.cpu().clone() for name, buffer in trainer.network.named_buffers()}

    first, second = stepped(make_job(tmp_path, BATCH_NORM), 2, read_ahead, statistics)
    assert_same(first, second)
    assert first[-1]["head.mlp.rest.0.running_mean"].ne(0).all()


@pytest.mark.parametrize(
    "changes", [{"train.precision": "bf16"}, {"tables.dtype": "fp16"}], ids=str
)
def test_half_precision_learns_as_well(tmp_path, changes):
    write_csv(tmp_path / "valid.csv", make_rows(2000, seed=1))
    jobs = [make_job(tmp_path, c, rows=2000, run=str(len(c))) for c in (changes, {})]
    half, full = (train(job, TWO)["valid"]["auc"] for job in jobs)
    assert half == pytest.approx(full, abs=0.01) and full > 0.7


def test_rates_warm_up_and_decay():
    factors = [
        scheduled_lr_scale(Train(warmup_steps=2, decay="linear"), step, 6) for step in range(6)
    ]
    assert factors == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert scheduled_lr_scale(Train(decay="cosine"), 5, 10) == pytest.approx(0.5)


def test_a_plateau_cuts_the_rate_and_an_early_stop_keeps_the_best(tmp_path):
    validation = {"patience": 3, "plateau_factor": 0.5, "metric": "logloss"}
    job = make_job(tmp_path, {"train.epochs": 50, "validation": validation, "checkpoint.keep": 1})
    result = train(job, TWO)
    losses = {line["step"]: line["valid"]["logloss"] for line in logged(job) if "valid" in line}
    assert result["best_step"] == min(losses, key=losses.get) == result["steps"] - 3 * 7
    assert result["valid"]["logloss"] == pytest.approx(min(losses.values()))
    assert logged(job)[-1]["lr"] <= 0.01 / 4
    best = f"{job.run_dir}/checkpoints/step-{result['best_step']:09}"
    assert_same(tensors_of(job.run_dir), tensors_of(best))


def test_validation_can_come_by_steps_on_capped_rows(tmp_path):
    result = train(
        job := make_job(tmp_path, {"validation": {"every_steps": 3, "max_rows": 40}}), TWO
    )
    validated = {line["step"]: line["valid"]["rows"] for line in logged(job) if "valid" in line}
    assert validated == {3: 40, 6: 40, 7: 40} and result["valid"]["rows"] == 101


def test_a_head_may_have_parameters_of_another_type(tmp_path):
    train(job := make_job(tmp_path, {"model.head": "tests.export.custom_head:WithDouble"}), TWO)
    assert_matches_plain_training(job)

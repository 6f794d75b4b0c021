"""Cycles of the learning rates, shrinking tables, and the choice of the best cycle."""

import math

import pytest

from ctrdist.config.training import Train
from ctrdist.metrics.reports import deciding_value, joined_report
from ctrdist.train.schedule import scheduled_lr_scale
from tests.jobs import logged, make_job, tensors_of, train
from tests.ranks import TWO
from tests.train.oracle import assert_matches_plain_training


@pytest.mark.parametrize(
    ("epochs", "lengths"), [(1, [1]), (3, [3]), (4, [1, 3]), (10, [3, 7]), (13, [1, 3, 9])]
)
def test_the_rates_fall_to_zero_in_each_cycle(epochs, lengths):
    settings = Train(decay="cycles", epochs=epochs)
    expected = [1 - step / (64 * length) for length in lengths for step in range(64 * length)]
    assert [scheduled_lr_scale(settings, step, 64) for step in range(64 * epochs)] == expected


def test_only_the_end_of_a_cycle_is_validated_and_none_is_very_short(tmp_path):
    train(job := make_job(tmp_path, {"train.decay": "cycles", "train.epochs": 40}))
    assert [line["step"] for line in logged(job) if "valid" in line] == [7 * 13, 7 * 40]


@pytest.mark.parametrize("world", [1, TWO])
def test_shrinking_tables_and_ranked_numbers_match_plain_training(tmp_path, world):
    changes = {
        "model.name": "nfm",
        "tables.shrink": 3,
        "train.decay": "linear",
        "features.price.buckets": "ranked",
    }
    train(job := make_job(tmp_path, changes), world)
    assert_matches_plain_training(job)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_tables_stay_in_range_however_far_they_shrink(tmp_path, dtype):
    changes = {"tables.shrink": 4, "tables.dtype": dtype, "tables.lr": 0.5, "train.epochs": 8}
    result = train(job := make_job(tmp_path, changes))
    assert result["rows_skipped"] == 0 and result["valid"]["auc"] > 0.7
    assert all(table.isfinite().all() for table in tensors_of(job.run_dir, ("tables/",)).values())


def tasks_job(folder, changes=None):
    tasks = {"click": {"label": "label"}, "like": {}, "seconds": {"kind": "regression"}}
    return make_job(folder, {"tasks": tasks, "model.name": "mmoe"} | (changes or {}))


def value(job, click, like, seconds):
    return deciding_value(
        job, joined_report(job, [{"auc": click}, {"auc": like}, {"rmse": seconds}])
    )


def test_every_task_has_a_say_in_the_best_checkpoint(tmp_path):
    job = tasks_job(tmp_path)
    assert value(job, 0.7, 0.8, 50) == pytest.approx(math.log(0.7 * 0.8 / 50) / 3)
    assert value(job, 0.7, 0.8, 50) > value(job, 0.71, 0.7, 50) > value(job, 0.71, 0.7, 60)
    assert value(job, 0.7, None, 50) == pytest.approx(math.log(0.7 / 50) / 2)
    assert value(tasks_job(tmp_path, {"validation.tasks": "first"}), 0.7, 0.8, 50) == 0.7

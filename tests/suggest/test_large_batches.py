"""The default rates follow a large batch, in every way that a run can begin."""

import pytest

import ctrdist
from ctrdist import api
from ctrdist.config.keys import keys_of
from ctrdist.config.load import changed, check_job, load_job
from ctrdist.daily.job import update_job
from ctrdist.launch.trials import trial_job
from ctrdist.resume.settings import settled
from ctrdist.suggest import large_batches, sizing
from ctrdist.suggest.large_batches import RATE_KEYS, large_batch_defaults
from tests.daily.days import ONE_THREAD, rows_of_day, write

BARE = check_job({"run_dir": "run", "data": {"train": "rows"}, "features": {"user": {}}}, "job")
LARGE = {"train.batch_size": 32_768, "train.epochs": 10}
ROWS = 600_000
USUAL = [0.001, 0, 0.01, 1, "none"]
SCALED = [0.0028, 19, 0.16, 16, "linear"]


def rates(job):
    keys = keys_of(job)
    return [keys[name].value for name in RATE_KEYS]


def rates_for(keys, rows=ROWS):
    job = changed(BARE, keys)
    return rates(changed(job, large_batch_defaults(job, rows)))


@pytest.mark.parametrize(
    ("keys", "rows", "expected"),
    [
        ({"train.batch_size": 4096}, ROWS, USUAL),
        (LARGE, 4000, USUAL),
        (LARGE, ROWS, SCALED),
        ({"train.batch_size": 65_536}, 10**9, [0.004, 1000, 0.01, 1, "none"]),
        ({"train.batch_size": 524_288}, 10**9, [0.004, 190, 0.016, 1.6, "linear"]),
        (LARGE | {"features.ids.columns": "C1..C38"}, ROWS, [0.0028, 19, 0.028, 2.8, "linear"]),
        (LARGE | {"data.keep_negatives": 0.1}, ROWS, [0.0028, 1, 0.16, 16, "linear"]),
        (LARGE | {"train.optimizer": "rmsprop", "tables.optimizer": "adagrad"}, ROWS, SCALED),
        (
            LARGE | {"train.optimizer": "sgd", "tables.optimizer": "sgd"},
            ROWS,
            [0.008, 19, 0.08, 1, "none"],
        ),
        (LARGE | {"train.optimizer": "adagrad", "tables.optimizer": "adam"}, ROWS, USUAL),
    ],
)
def test_the_rates_follow_the_batch_the_steps_and_the_optimizers(keys, rows, expected):
    assert rates_for(keys, rows) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"train.lr": 0.001}, [0.001, 19, 0.16, 16, "linear"]),
        ({"train.warmup_steps": 0}, [0.0028, 0, 0.16, 16, "linear"]),
        ({"train.decay": "none"}, [0.0028, 19, 0.16, 16, "none"]),
        ({"tables.lr": 0.02}, [0.0028, 19, 0.02, 1, "none"]),
        ({"tables.initial_sum": 0}, [0.0028, 19, 0.01, 0, "none"]),
        ({"train.lr": 0.001, "tables.lr": 0.01}, USUAL),
    ],
)
def test_given_keys_stay(given, expected):
    assert rates_for(LARGE | given) == expected


def test_a_large_batch_is_still_validated_ten_times():
    assert sizing.sized_defaults(2**30, 2**16)["validation.every_steps"] == 2**14 // 10


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A job with a schedule of its own, and a large batch. Its few rows pass for `ROWS`."""
    monkeypatch.setattr(large_batches, "training_rows", lambda job: ROWS)
    data = write(tmp_path / "rows.parquet", rows_of_day(1, 300))
    tree = {
        "run_dir": str(tmp_path / "run"),
        "data": {"train": str(data), "valid": str(data), "label": "click"},
        "features": {"user": {}, "item": {}},
        "train": {"batch_size": 32_768, "epochs": 10},
        "validation": {"patience": 2},
    }
    return load_job(tree, [ONE_THREAD])


def test_later_runs_go_on_from_the_rates_that_a_run_began_with(job, tmp_path):
    api.train(job)
    assert rates(ctrdist.load(job.run_dir).job) == SCALED
    assert rates(settled(changed(job, {"train.epochs": 100})).job) == SCALED

    day = write(tmp_path / "day.parquet", rows_of_day(2, 300))
    api.update(job.run_dir, day, tmp_path / "day", accept=True)
    assert rates(ctrdist.load(tmp_path / "day").job) == [0.0028, 0, 0.16, 16, "linear"]

    def next_day(*overrides):
        places = str(tmp_path / "day"), [str(day)], str(tmp_path / "next")
        return rates(settled(update_job(*places, overrides)).job)

    assert next_day() == [0.0028, 0, 0.16, 16, "linear"]
    assert next_day("train.batch_size=1024") == USUAL
    assert next_day("train.batch_size=8192", "train.lr=0.5") == [0.5, 6, 0.04, 4, "linear"]


def test_a_run_that_began_without_the_rule_goes_on_without_it(job, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(large_batches, "large_batch_defaults", lambda *arguments: {})
        api.train(job)
    assert rates(settled(job).job) == USUAL
    update = update_job(job.run_dir, job.data.train, str(tmp_path / "day"), [])
    assert rates(settled(update).job) == USUAL
    warm = changed(job, {"run_dir": str(tmp_path / "warm"), "train.warm_start": job.run_dir})
    assert rates(settled(warm).job) == [0.0028, 19, 0.01, 1, "none"]


def test_each_trial_gets_the_rates_of_its_own_batch(job):
    job = changed(job, {"tune.space": {"train.batch_size": {"choice": [1024]}}})
    for _ in ("begun", "started again"):
        search = settled(job, job.folder.trial(0).uri).job
        assert [rates(settled(trial_job(search, n)).job) for n in (0, 1)] == [SCALED, USUAL]
        api.train(trial_job(search, 0))


def test_a_search_over_a_rate_starts_from_its_default(job):
    job = changed(job, {"tune.space": {"train.lr": {"choice": [0.5]}}})
    for _ in ("begun", "started again"):
        search = settled(job, job.folder.trial(0).uri).job
        assert [rates(trial_job(search, n)) for n in (0, 1)] == [SCALED, [0.5, *SCALED[1:]]]
        api.train(trial_job(search, 0))

"""The defaults for up to a few million rows, in every way that a run can begin."""

import re

import numpy as np
import pandas as pd
import pytest
import yaml
from sklearn.metrics import roc_auc_score

import ctrdist
from ctrdist import api
from ctrdist.config.keys import keys_of
from ctrdist.config.load import changed, check_job, load_job
from ctrdist.daily.job import update_job
from ctrdist.launch.trials import trial_job
from ctrdist.resume.settings import settled
from ctrdist.suggest import cycles, guess, sizing
from ctrdist.suggest.rare_labels import share_to_hold_out, task_weights
from tests.daily.days import rows_of_day, write

BARE = {"run_dir": "run", "data": {"train": "rows"}, "features": {"ids": {"columns": "C1..C40"}}}
QUICK = {"train": {"epochs": 1}, "resources": {"cpus_per_worker": 1}}


@pytest.fixture
def settle(tmp_path, monkeypatch):
    def settle(changes, rows=100_000):
        for module in (cycles, sizing):
            monkeypatch.setattr(module, "training_rows", lambda job: rows)
        job = check_job(BARE | {"run_dir": str(tmp_path / "run")}, "job")
        return settled(changed(job, changes)).job

    return settle


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ("nfm", 32, 13, "cycles", 0.5, 3)),
        ({"train.epochs": 3, "data.split.valid": 0.1}, ("nfm", 32, 3, "cycles", 0.5, 3)),
        ({"model.name": "dcnv2"}, ("dcnv2", 16, 13, "cycles", 0.5, 3)),
        ({"model.merge": "learned"}, ("deepfm", 16, 13, "cycles", 0.1, 2)),
        ({"train.decay": "cycles", "tables.lr": 0.05}, ("nfm", 32, 13, "cycles", 0.05, 0.3)),
        ({"train.decay": "cycles", "tables.optimizer": "sgd"}, ("nfm", 32, 13, "cycles", 0.01, 0)),
        ({"train.epochs": 3}, ("deepfm", 16, 3, "none", 0.01, 0)),
        ({"tables.lr": 0.05}, ("deepfm", 16, 10, "none", 0.05, 0)),
        ({"validation.patience": 2}, ("deepfm", 16, 10, "none", 0.01, 0)),
    ],
    ids=str,
)
def test_the_defaults_fit_the_keys_that_a_job_gives(settle, changes, expected):
    job = settle(changes)
    model, train, tables = job.model, job.train, job.tables
    assert (model.name, model.dim, train.epochs, train.decay, tables.lr, tables.shrink) == expected


def test_billions_of_rows_get_one_plain_epoch(settle):
    job = settle({}, rows=4 * 10**9)
    assert (job.model.name, job.train.epochs, job.tables.shrink) == ("deepfm", 1, 0)


def test_each_trial_of_a_search_shrinks_as_its_own_rate_allows(settle):
    tune = {"trials": 2, "space": {"tables.lr": {"choice": [0.05]}}}
    search = settle({"train.decay": "cycles", "tune": tune})
    assert settled(trial_job(search, 1)).job.tables.shrink == 0.3


def test_the_comments_that_init_writes_are_the_defaults(tmp_path):
    api.init(write(tmp_path / "1.parquet", rows_of_day(1)), tmp_path / "job.yaml", label="click")
    commented = re.findall(r"^#   (.*)  \(.*\)$", (tmp_path / "job.yaml").read_text(), re.M)
    said = yaml.safe_load("\n".join(commented))
    keys = keys_of(settled(load_job(tmp_path / "job.yaml")).job)
    assert "tables.shrink" in said and said == {name: keys[name].value for name in said}


def test_an_update_and_a_warm_start_forget_nothing(tmp_path):
    first = ctrdist.fit(rows_of_day(1), label="click", job=QUICK)
    day = write(tmp_path / "2.parquet", rows_of_day(2))
    update = settled(update_job(first.path, [str(day)], str(tmp_path / "2"), [])).job
    warm = ctrdist.fit(
        day, label="click", job=QUICK | {"train": {"warm_start": first.path, "epochs": 1}}
    )
    assert [job.tables.shrink for job in (first.job, update, warm.job)] == [4, 0, 0]


def test_fit_resumes_a_run_that_began_with_other_guesses(tmp_path, monkeypatch):
    rows = rows_of_day(1).assign(size=lambda rows: np.arange(len(rows)) % 97 / 7)
    with monkeypatch.context() as earlier:
        earlier.setitem(guess._QUANTILES, "buckets", 32)
        ctrdist.fit(rows, label="click", job=QUICK, run_dir=tmp_path)
    model = ctrdist.fit(rows, label="click", job=QUICK | {"train": {"epochs": 2}}, run_dir=tmp_path)
    assert model.job.features["size"].buckets == 32 and model.job.train.epochs == 2


def test_rare_labels_get_more_held_out_rows_and_more_weight():
    assert [share_to_hold_out(500_000, [rate]) for rate in (0.4, 0.05, 0.001, 0)] == [
        0.02,
        0.04,
        0.1,
        0.1,
    ]
    assert task_weights([0.5, 0.02, None, 1e-5]) == [1, 7.1, 1, 10]


def test_the_defaults_find_a_pattern_that_no_single_column_shows():
    random = np.random.default_rng(0)
    user, ad = random.integers(90, size=9000), random.integers(30, size=9000)
    click = random.random(9000) < 0.05 + 0.4 * (user % 3 == ad % 3)
    rows = pd.DataFrame({"a": user, "b": ad, "click": click})
    model = ctrdist.fit(rows[:6000], label="click", job={"resources": QUICK["resources"]})
    assert roc_auc_score(click[6000:], model.predict(rows[6000:])) > 0.77


def test_whole_numbers_are_amounts_if_the_label_follows_their_order(tmp_path):
    random = np.random.default_rng(0)
    level, code = random.integers(10, size=(2, 3000))
    click = random.logistic(size=3000) < 0.3 * level + 2 * (code % 2) - 3
    age = random.normal(45, 12, 3000).round().astype(int)
    rows = pd.DataFrame({"a": level, "b": code, "c": age, "shop_id": level, "click": click})
    api.init(write(tmp_path / "rows.parquet", rows), tmp_path / "job.yaml", label="click")
    kinds = [feature.kind for feature in load_job(tmp_path / "job.yaml").features.values()]
    assert kinds == ["numeric", "categorical", "numeric", "categorical"]

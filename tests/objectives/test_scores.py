"""Scores under default settings, against the probabilities that the rows were drawn from."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import ctrdist
from ctrdist import api
from ctrdist.serve.tensors import Input

QUICK = {"train": {"epochs": 3, "batch_size": 256, "lr": 0.01}, "resources": {"cpus_per_worker": 1}}


def fit(rows, folder, label, **keys):
    job = QUICK | {"features": {"item": {}}} | keys
    return ctrdist.fit(rows, label=label, valid=rows, job=job, run_dir=folder)


def test_click_rates_are_trained_on_measured_and_calibrated(tmp_path):
    random = np.random.default_rng(0)
    items, views = random.integers(10, size=4000), random.integers(1, 30, 4000)
    clicks = random.binomial(views, chance := 0.1 + 0.08 * items)
    rows = pd.DataFrame({"item": items, "views": views, "ctr": clicks / views})
    job = QUICK | {"data": {"weight": "views", "keep_negatives": 0.5}}
    model = ctrdist.fit(rows, label="ctr", valid=rows, job=job, run_dir=tmp_path / "run")
    scores = model.predict(rows)
    assert np.abs(scores - chance).mean() < 0.03
    each_view = np.repeat([1, 0], 4000), np.tile(scores, 2)
    counts = np.append(clicks, views - clicks)
    expected = {
        "auc": roc_auc_score(*each_view, sample_weight=counts),
        "logloss": log_loss(*each_view, sample_weight=counts),
        "accuracy": np.average(each_view[0] == (each_view[1] > 0.5), weights=counts),
    }
    assert {name: model.metrics["valid"][name] for name in expected} == pytest.approx(
        expected, 1e-4
    )
    rows.assign(ctr=rows.ctr / 2).to_parquet(tmp_path / "later.parquet")
    api.export(tmp_path / "run", tmp_path / "bundle", calibrate=tmp_path / "later.parquet")
    halved = ctrdist.load(tmp_path / "bundle").predict(rows)
    assert halved @ views == pytest.approx(clicks.sum() / 2, rel=0.01)


def funnel(seed, pending):
    random = np.random.default_rng(seed)
    items = random.integers(4, size=12_000)
    click = random.random(len(items)) < 0.2 + 0.1 * items
    buy = random.random(len(items)) < 0.5 - 0.1 * items
    known = click & (random.random(len(items)) > pending)
    rows = pd.DataFrame({"item": items, "click": 1 * click, "buy": np.where(known, buy, np.nan)})
    return rows, (0.2 + 0.1 * items) * (0.5 - 0.1 * items)


def test_conversions_that_are_empty_or_pending_bias_no_score_and_no_metric(tmp_path):
    rows, chance = funnel(0, pending=0.5)
    train = QUICK["train"] | {"decay": "linear"}
    model = fit(
        rows, tmp_path / "run", ["click", "buy"], tasks={"buy": {"after": "click"}}, train=train
    )
    later, _ = funnel(1, pending=0.5)
    later.to_parquet(tmp_path / "later.parquet")
    api.export(tmp_path / "run", tmp_path / "bundle", calibrate=tmp_path / "later.parquet")
    for scorer in (model, ctrdist.load(tmp_path / "bundle")):
        assert scorer.predict(rows)["buy"].mean() == pytest.approx(chance.mean(), rel=0.08)
    conversions = rows.click.mean() * rows.buy.mean()
    for metrics in (model.metrics["valid"], model.evaluate(rows)):
        expected = model.predict(rows)["buy"].mean() / conversions
        assert metrics["tasks"]["buy"]["calibration"] == pytest.approx(expected, rel=0.02)


def watch_times(seed):
    random = np.random.default_rng(seed)
    items = random.integers(20, size=2000)
    click = 1 * (random.random(2000) < 0.1 + 0.8 * (items % 2))
    return pd.DataFrame({"item": items, "click": click, "time": random.gamma(9, 1 + items % 3)})


@pytest.mark.parametrize("beside_clicks", [True, False])
def test_a_labels_unit_changes_nothing(tmp_path, beside_clicks):
    keys = {"tasks": {"time": {"kind": "regression"}}} if beside_clicks else {"task": "regression"}
    label, rows, scores = ["click", "time"] if beside_clicks else "time", watch_times(0), {}
    for unit in (1, 64):  # a power of two, so that even the rounding is the same
        model = fit(rows.assign(time=rows.time * unit), tmp_path / str(unit), label, **keys)
        found = model.predict(rows)
        scores[unit] = found if beside_clicks else {"time": found}
    scores[64]["time"] /= 64
    np.testing.assert_equal(scores[1], scores[64])
    assert np.abs(scores[1]["time"] - 9 * (1 + rows.item % 3)).mean() < 1.5


def test_an_update_and_a_warm_start_keep_the_labels_unit(tmp_path):
    rows, later = watch_times(0), watch_times(1).eval("time = time * 1.1")
    scores = fit(rows, tmp_path / "run", "time", task="regression").predict(rows)
    frozen = {"train": {"lr": 0, "epochs": 1, "warm_start": tmp_path / "run"}, "tables": {"lr": 0}}
    warm = fit(later, tmp_path / "warm", "time", task="regression", **frozen)
    later.to_parquet(day := tmp_path / "day.parquet")
    api.update(tmp_path / "run", day, tmp_path / "new", "train.lr=0", "tables.lr=0", accept=True)
    for model in (warm, ctrdist.load(tmp_path / "new")):
        np.testing.assert_array_equal(model.predict(rows), scores)


def visitors(seed, first_rate):
    """Those who come once click at `first_rate`, and the regulars at 0.1."""
    random = np.random.default_rng(seed)
    is_new = random.random(8000) < 0.3
    users = np.where(is_new, 10**6 * (seed + 1) + np.arange(8000), random.integers(1, 50, 8000))
    return pd.DataFrame(
        {"user": users, "y": random.random(8000) < np.where(is_new, first_rate, 0.1)}
    )


def test_an_unseen_id_scores_like_those_that_came_once_also_after_an_update(tmp_path):
    keys = {"features": {"user": {}}, "model": {"name": "lr"}, "tables": {"lr": 0.5}}
    keys["train"] = {"epochs": 1, "batch_size": 256}
    model = fit(visitors(0, 0.8), tmp_path / "run", "y", **keys)
    assert model.predict({"user": [-7]}) == pytest.approx([0.8], abs=0.1)
    visitors(1, 0.3).to_parquet(day := tmp_path / "day.parquet")
    api.update(tmp_path / "run", day, tmp_path / "new", accept=True)
    assert ctrdist.load(tmp_path / "new").predict({"user": [-7]}) == pytest.approx([0.3], abs=0.1)


def test_a_padded_tensor_scores_as_the_histories_that_the_model_was_trained_on(tmp_path):
    random = np.random.default_rng(0)
    lists = [random.integers(1, 9, 1 + n % 6).tolist() for n in range(600)]
    rows = pd.DataFrame({"item": random.integers(1, 9, 600), "past": lists})
    features = {"item": {}, "past": {"kind": "sequence", "target": "item", "max_length": 3}}
    model = fit(rows.assign(y=[ids[-1] % 2 for ids in lists]), tmp_path, "y", features=features)
    padded = [ids + [0] * (9 - len(ids)) for ids in lists]
    tensor = Input(name="past", shape=[600, 9], datatype="INT64", data=padded)
    columns = {"item": rows.item.tolist(), "past": tensor.column(tensor.values(memoryview(b"")))}
    expected = model.predict(rows)
    assert model.predictor.predict(columns) == pytest.approx(expected, abs=1e-6)
    assert expected.std() > 0.1

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from ctrdist import Predictor, api
from ctrdist.analysis.comparison import compare
from ctrdist.analysis.runs import read_runs
from ctrdist.errors import JobError
from ctrdist.export.onnx import onnx_inputs
from tests.jobs import make_job, make_rows, train, write_csv
from tests.rankers import ranker_job, ranker_rows
from tests.ranks import TWO


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Bundles `a` and `b`, of which b is a little better. A session repeats its row five times."""
    folder = tmp_path_factory.mktemp("pair")
    rows = make_rows(3000, seed=5)
    write_csv(folder / "valid.csv", rows)
    sessions = [row | {"session": i} for i, row in enumerate(rows[:600]) for _ in range(5)]
    write_csv(folder / "sessions.csv", sessions)
    for name, changes in (("a", {"features.price": None}), ("b", {})):
        job = make_job(folder, changes | {"train.epochs": 2}, rows=2000, run=f"run_{name}")
        train(job, TWO if changes else 1)
        api.export(job.run_dir, folder / name)
    return folder


def bootstrap(folder, rows, units, draws=1000):
    """The width of the middle 95% of each difference, as `units` are drawn with replacement."""
    a, b = (Predictor(folder / name).predict(rows).astype(float) for name in "ab")
    y, random, found = rows.label.to_numpy(), np.random.default_rng(0), []

    def metrics(p, w):
        order = np.argsort(p)
        positives, negatives = (w * y)[order], (w * (1 - y))[order]
        auc = positives @ negatives.cumsum() / positives.sum() / negatives.sum()
        return np.array([auc, -w @ np.log(np.where(y, p, 1 - p)) / w.sum(), w @ p / (w @ y)])

    for _ in range(draws):
        w = np.bincount(random.integers(count := units.max() + 1, size=count), minlength=count)
        found.append(metrics(b, w[units]) - metrics(a, w[units]))
    return np.diff(np.percentile(found, [2.5, 97.5], axis=0), axis=0)[0]


@pytest.mark.parametrize("group_by", [None, "session"])
def test_intervals_match_a_paired_bootstrap(pair, group_by):
    rows = pd.read_csv(data := pair / ("sessions.csv" if group_by else "valid.csv"))
    found = api.compare(pair / "a", pair / "run_b", data, group_by)
    expected = bootstrap(
        pair, rows, rows.session.to_numpy() if group_by else np.arange(len(rows)), 4000
    )
    widths = [np.diff(found[name]["interval"])[0] for name in ("auc", "logloss", "calibration")]
    assert widths == pytest.approx(expected, rel=0.1)
    a, b = (Predictor(pair / name).predict(rows) for name in "ab")
    gain = roc_auc_score(rows.label, b) - roc_auc_score(rows.label, a)
    assert found["auc"]["difference"] == pytest.approx(gain, abs=1e-4)
    assert found["logloss"]["b"] == pytest.approx(log_loss(rows.label, b), abs=1e-5)


def test_the_command_ends_with_the_verdict_and_finds_nothing_between_equals(pair, command):
    def compared(a, b):
        status, printed = command("compare", pair / a, pair / b, pair / "valid.csv")
        found = json.loads(printed)
        assert status == 0 and list(found)[-1] == "verdict"
        return found

    better, worse, same = compared("a", "b"), compared("b", "a"), compared("a", "run_a")
    assert better["verdict"].startswith("B is better than A: its AUC differs by +0.0")
    assert worse["verdict"].startswith("B is worse than A: its AUC differs by -0.0")
    assert [sentence.partition(" differs")[0] for sentence in worse["worse"]] == [
        "B is worse than A: its AUC",
        "B is worse than A: its log loss",
    ]
    assert better["worse"] == same["worse"] == []
    for name in ("auc", "logloss", "calibration"):
        assert (same[name]["difference"], same[name]["interval"]) == (0, [0, 0])


def test_the_report_s_paired_test_agrees_across_encoders_and_workers(pair):
    a, b = read_runs([str(pair / "run_a"), str(pair / "run_b")])
    assert a.curves["valid"]["checksum"] == b.curves["valid"]["checksum"]
    width = 2 * 1.96 * np.linalg.norm(b.influence("valid") - a.influence("valid"))
    expected = api.compare(pair / "a", pair / "b", pair / "valid.csv")["auc"]["interval"]
    assert width == pytest.approx(np.diff(expected)[0], rel=0.1)


def test_each_task_is_compared_and_calibrated(tmp_path, pair):
    write_csv(tmp_path / "valid.csv", ranker_rows(1500, seed=1))
    for name, lr in (("a", 0.001), ("b", 0.02)):
        changes = {"run_dir": str(tmp_path / name), "train.lr": lr, "train.epochs": 3}
        api.train(job := ranker_job(tmp_path, changes, rows=1000))
    found = api.compare(tmp_path / "a", tmp_path / "b", data := tmp_path / "valid.csv")
    expected = api.evaluate(tmp_path / "b", data)["tasks"]
    assert list(found["tasks"]) == list(job.tasks)
    for name, own in found["tasks"].items():
        metric = "auc" if "auc" in own else "rmse"
        assert own[metric]["b"] == pytest.approx(expected[name][metric])
        assert own[metric]["interval"][0] < own[metric]["difference"] < own[metric]["interval"][1]
        assert f"or {name}, B is" in found["verdict"]
    api.export(tmp_path / "b", tmp_path / "bundle", calibrate=data)
    before, after = (api.evaluate(tmp_path / m, data)["tasks"] for m in ("b", "bundle"))
    for name, own in after.items():
        assert (
            own["calibration"] == pytest.approx(1, abs=0.05)
            if "auc" in own
            else own["rmse"] < before[name]["rmse"]
        )
    with pytest.raises(JobError, match="can't be compared"):
        api.compare(pair / "a", tmp_path / "b", data)


def test_a_later_task_that_is_worse_is_named(tmp_path):
    api.train(job := ranker_job(tmp_path, {"train.epochs": 2}))
    api.export(job.run_dir, tmp_path / "bundle")
    a, b = Predictor(tmp_path / "bundle"), Predictor(tmp_path / "bundle")
    b.network.calibration = torch.tensor([[1.0, 1, 1], [0, 0, 50]])
    (worse,) = compare(a, b, [str(tmp_path / "valid.csv")], None, 10)["worse"]
    assert worse.startswith("For seconds, B is worse than A: its RMSE differs by +")


def test_rows_of_one_label_give_no_verdict_and_no_calibration(pair, tmp_path):
    data = write_csv(tmp_path / "rows.csv", [row | {"label": 0} for row in make_rows(50, seed=77)])
    found = api.compare(pair / "a", pair / "b", data)
    assert found["verdict"] == "A and B can't be compared, as no row is positive."
    with pytest.raises(JobError, match="scores vary"):
        api.export(pair / "run_a", tmp_path / "bundle", calibrate=data)
    assert not (tmp_path / "bundle").exists()


def test_a_model_of_twice_the_click_rate_is_calibrated_with_its_auc_unchanged(tmp_path):
    random = np.random.default_rng(0)
    for name, count, factor in (("train", 20_000, 2), ("held", 200_000, 1), ("fresh", 200_000, 1)):
        user = random.integers(50, size=count)
        clicks = random.random(count) < factor * (0.05 + user / 150)
        pd.DataFrame({"label": clicks, "user": user}).to_csv(tmp_path / f"{name}.csv")
    changes = {"features": {"user": {}}, "data.valid": None, "train.batch_size": 256}
    api.train(job := make_job(tmp_path, changes))
    api.export(job.run_dir, plain := tmp_path / "plain")
    api.export(
        job.run_dir, bundle := tmp_path / "bundle", onnx=True, calibrate=tmp_path / "held.csv"
    )
    before, after = (api.evaluate(model, tmp_path / "fresh.csv") for model in (plain, bundle))
    assert before["calibration"] > 1.8 and after["calibration"] == pytest.approx(1, abs=0.02)
    assert after["auc"] == pytest.approx(before["auc"], abs=1e-9)
    rows, predictor = {"user": list(range(50))}, Predictor(bundle)
    session = onnxruntime.InferenceSession(bundle / "onnx/model.onnx")
    assert session.run(None, onnx_inputs(predictor, rows))[0] == pytest.approx(
        predictor.predict(rows), abs=1e-6
    )
    api.export(job.run_dir, tmp_path / "delta", since=plain, calibrate=tmp_path / "held.csv")
    api.patch(plain, tmp_path / "delta", tmp_path / "patched")
    assert np.array_equal(Predictor(tmp_path / "patched").predict(rows), predictor.predict(rows))

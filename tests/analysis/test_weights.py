"""A model that was trained with class weights, on rows with and without that column."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

import ctrdist
from ctrdist import api
from ctrdist.errors import JobError
from tests.jobs import make_job

COLUMNS = ["label", "w", "user"]


def rows_of(count, seed):
    random = np.random.default_rng(seed)
    user = random.integers(20, size=count)
    label = (random.random(count) < 0.05 + user / 60).astype(int)
    return pd.DataFrame({"label": label, "w": 1 + 3 * label, "user": user})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Bundles `weighted` and `plain`, of the same rows."""
    folder = tmp_path_factory.mktemp("weights")
    rows_of(10_000, 0).to_csv(folder / "train.csv", index=False)
    changes = {"features": {"user": {}}, "data.valid": None, "data.columns": COLUMNS}
    for name, weight in (("weighted", "w"), ("plain", None)):
        more = {"data.weight": weight, "train.batch_size": 256}
        api.train(job := make_job(folder, changes | more, run=f"run_{name}"))
        api.export(job.run_dir, folder / name)
    return folder


def written(name, write):
    def form(rows, folder):
        write(rows, folder / name)
        return folder / name

    return form


FORMS = {
    "pandas": lambda rows, folder: rows,
    "polars": lambda rows, folder: pl.from_pandas(rows),
    "lazy": lambda rows, folder: pl.from_pandas(rows).lazy(),
    "arrow": lambda rows, folder: pa.table(rows),
    "columns": lambda rows, folder: rows.to_dict("list"),
    "dicts": lambda rows, folder: rows.to_dict("records"),
    "csv": written("rows.csv", lambda rows, path: rows.to_csv(path, index=False)),
    "bare": written("rows.csv", lambda rows, path: rows.to_csv(path, index=False, header=False)),
    "parquet": written("rows.parquet", pd.DataFrame.to_parquet),
}


@pytest.mark.parametrize("form", FORMS)
def test_rows_count_by_their_weights_and_without_the_column_once(folder, tmp_path, form):
    model, rows = ctrdist.load(folder / "weighted"), rows_of(300, 1)
    for given, weights in ((rows, rows.w), (rows.drop(columns="w"), None)):
        expected = log_loss(rows.label, model.predict(rows), sample_weight=weights)
        found = model.evaluate(FORMS[form](given, tmp_path))
        assert found["logloss"] == pytest.approx(expected, abs=1e-5)


def test_only_some_files_may_have_weights_but_no_weight_may_be_empty(folder, tmp_path):
    rows = rows_of(300, 1)
    rows[:100].drop(columns="w").to_parquet(tmp_path / "0.parquet")
    rows[100:200].to_csv(tmp_path / "1.csv", index=False)
    rows[200:].drop(columns="w").to_csv(tmp_path / "2.csv", index=False)
    model, weights = ctrdist.load(folder / "weighted"), rows.w.where(rows.index // 100 == 1, 1)
    expected = log_loss(rows.label, model.predict(rows), sample_weight=weights)
    compared = api.compare(folder / "weighted", folder / "weighted", tmp_path)
    assert model.evaluate(tmp_path)["logloss"] == pytest.approx(expected, abs=1e-5)
    assert compared["logloss"]["a"] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(JobError, match="is not a weight"):
        model.evaluate(rows.assign(w=rows.w.where(rows.index > 0)))
    with pytest.raises(JobError, match=r"A has data\.weight: w, but B has None"):
        api.compare(folder / "weighted", folder / "plain", tmp_path)


def test_calibration_undoes_class_weights_and_compare_sees_it_in_the_log_loss(folder, tmp_path):
    held, fresh = tmp_path / "held.parquet", tmp_path / "fresh.parquet"
    for seed, path in enumerate((held, fresh), 1):
        rows_of(50_000, seed).drop(columns="w").to_parquet(path)
    api.export(folder / "run_weighted", calibrated := tmp_path / "calibrated", calibrate=held)
    found = api.compare(calibrated, folder / "weighted", fresh)
    assert found["calibration"]["a"] == pytest.approx(1, abs=0.04)
    assert found["calibration"]["b"] > 1.8
    (worse,) = found["worse"]
    assert worse.startswith("B is worse than A: its log loss differs by +0.")
    assert found["verdict"].startswith(f"{worse[:-1]}, while its AUC is the same")
    assert api.compare(folder / "weighted", calibrated, fresh)["worse"] == []
    assert "log loss" in api.compare(folder / "plain", folder / "weighted", fresh)["worse"][-1]

"""Each function that takes the paths of rows also takes rows in memory."""

import shutil
import tempfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import ctrdist
from ctrdist import JobError, Predictor, api
from ctrdist.config.load import load_job
from tests.daily.days import files_in
from tests.jobs import FEATURES, assert_same, make_rows, tensors_of

JOB = {"features": FEATURES, "model": {"dim": 4, "mlp": {"widths": [8]}}, "tables": {"lr": 0.1}}
ROWS = pd.DataFrame(make_rows(400, seed=1))
BAD_CELL = ROWS.assign(price=ROWS.price.astype(object).mask(ROWS.index == 2, "dear"))
FORMS = {
    "pandas": lambda rows: rows.assign(unused=object()),
    "polars": lambda rows: pl.from_pandas(rows).lazy(),
    "arrow": pa.table,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("frames")
    job = JOB | {"train": {"batch_size": 50, "epochs": 3}}
    model = ctrdist.fit(make_rows(600), valid=make_rows(300, 2), job=job, run_dir=folder / "run")
    model.export(folder / "bundle")
    ROWS.to_parquet(folder / "rows.parquet")
    return folder


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_rows_in_memory_give_what_their_file_gives(folder, tmp_path, monkeypatch, form):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))

    def results(rows, name):
        calibrated = tmp_path / name
        api.export(folder / "run", calibrated, calibrate=rows)
        api.predict(calibrated, rows, tmp_path / f"{name}.csv", keep="user")
        return (
            Predictor(calibrated).manifest.calibration,
            (tmp_path / f"{name}.csv").read_text(),
            api.evaluate(calibrated, rows, "user", ["age"]),
            api.compare(folder / "bundle", calibrated, rows, "user"),
        )

    assert results(form(ROWS), "frame") == results(folder / "rows.parquet", "file")
    assert list((tmp_path / "temporary").glob(".ctrdist*")) == []


def test_a_model_is_calibrated_on_a_frame_but_not_on_its_training_rows(folder, tmp_path):
    model = ctrdist.load(folder / "run")
    model.export(tmp_path / "bundle", calibrate=ROWS)
    calibrated = ctrdist.load(tmp_path / "bundle")
    assert calibrated.predict(ROWS).mean() == pytest.approx(ROWS.label.mean(), abs=0.002)
    with pytest.raises(JobError, match="has trained on rows of the input;"):
        model.export(tmp_path / "again", calibrate=pd.DataFrame(make_rows(600)))


def test_both_models_are_compared_on_one_run_of_a_lazy_query(folder):
    shuffled = pl.from_pandas(ROWS).lazy().map_batches(lambda rows: rows.sample(400, shuffle=True))
    assert api.compare(folder / "bundle", folder / "bundle", shuffled)["auc"]["difference"] == 0


def test_an_update_on_a_frame_is_that_on_its_file_and_needs_neither_again(folder, tmp_path, capsys):
    parent = shutil.copytree(folder / "run", tmp_path / "parent")
    frame = ROWS.assign(unused=object())
    api.update(parent, folder / "rows.parquet", tmp_path / "file")
    result = api.update(parent, frame, tmp_path / "frame")
    assert_same(tensors_of(tmp_path / "frame"), tensors_of(tmp_path / "file"))
    assert api.train(tmp_path / "frame/job.yaml") == result
    assert api.update(parent, frame, tmp_path / "frame") == result
    shutil.rmtree(parent)
    assert api.update(parent, frame, tmp_path / "frame") == result
    assert capsys.readouterr().err.count("already finished") == 3

    before = files_in(tmp_path / "frame")
    with pytest.raises(JobError, match="trained on other files"):
        api.update(parent, frame[:300], tmp_path / "frame")
    assert files_in(tmp_path / "frame") == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run, out: api.update(run, ROWS, run / "inner"), "never changes"),
        (lambda run, out: api.update(run, ROWS, out, "train.lrr=1"), "unknown key"),
        (lambda run, out: api.update(run, ROWS.drop(columns="age"), out), "input has no column"),
        (lambda run, out: api.update(run, ROWS[:0], out), "rows are empty"),
        (lambda run, out: api.init(ROWS, out / "job.yaml", label="lable"), "did you mean 'label'"),
        (lambda run, out: api.init(ROWS[["label"]], out / "job.yaml"), "^the input has no column"),
        (lambda run, out: api.export(run, out, calibrate=BAD_CELL), "the input, row 3"),
        (lambda run, out: ctrdist.fit(ROWS, job={"modle": {}}, run_dir=out), "unknown key"),
    ],
)
def test_a_refusal_leaves_no_rows_behind(folder, tmp_path, call, message):
    before = sorted(folder.rglob("*"))
    with pytest.raises(JobError, match=message):
        call(folder / "run", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [] and sorted(folder.rglob("*")) == before


def test_messages_name_the_input_and_no_file(folder, tmp_path, capsys):
    with pytest.raises(JobError, match="the input, row 3"):
        api.predict(folder / "bundle", BAD_CELL, tmp_path / "bad.csv")
    with pytest.raises(JobError, match="the input, row 3"):
        api.update(folder / "run", BAD_CELL, tmp_path / "run")
    assert not (tmp_path / "run/rows").exists()
    with pytest.raises(JobError, match="the valid input, row 3"):
        ctrdist.fit(ROWS, valid=BAD_CELL, job=JOB)
    api.predict(folder / "bundle", ROWS.assign(user="new"), tmp_path / "scores.csv")
    assert "for example 'new' in the input, row 1." in capsys.readouterr().err


def test_init_writes_a_job_that_trains_on_the_frame(tmp_path):
    api.init(ROWS, tmp_path / "job.yaml")
    assert api.prepare(tmp_path / "job.yaml").rows_read == len(ROWS)


def test_columns_may_be_numbers_which_are_names_and_no_positions(tmp_path):
    random = np.random.default_rng(0)
    user = random.integers(10, size=600)
    rows = pd.DataFrame({2: user, 1: random.integers(3, size=600), 0: user % 2})
    model = ctrdist.fit(rows, label=0, features={1: None}, job={"model": {"name": "fm", "dim": 2}})
    assert model.job.data.label == "0" and list(model.job.features) == ["2"]
    assert model.vectors(2, [1]).shape == (1, 2)
    evaluated = model.evaluate(rows, group_by=1, slices=0)
    assert evaluated["gauc"]["groups"] == 3 and len(evaluated["slices"]["0"]) == 2
    assert api.compare(model.path, model.path, rows, group_by=0)["groups"] == 2

    api.init(rows, tmp_path / "job.yaml", label=0)
    assert load_job(tmp_path / "job.yaml").data.label == "0"
    with pytest.raises(JobError, match="the input has no column '0'"):
        api.init(rows.rename(columns={0: 3}), tmp_path / "other.yaml", label=0)

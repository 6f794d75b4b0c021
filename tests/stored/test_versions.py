"""What each format version stored must open, whole, in every later release.

`v1/` is what `make_job` on 200 rows leaves after `train` on two ranks and `export` in fp32 and in
int8, with the fp32 bundle's scores for `valid.csv`. `v2/` is the same with test rows, and holds
version 2 of prepared data. Never make either again: a new version gets a new folder,
as in `test_updated.py`.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ctrdist import Predictor, api, storage
from ctrdist.config.load import load_job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.shards import open_prepared, read_row_groups
from ctrdist.stored.formats import PREPARED
from tests.jobs import launch_of, notes_of, train


@pytest.fixture(params=["v1", "v2"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored")


def job_of(stored, *overrides):
    job = load_job(stored / "run/job.yaml")
    files = (f"data.{split}={stored}/{split}.csv" for split in job.data.splits)
    return load_job(job, [f"run_dir={stored}/run", *files, *overrides])


def prepared_in(stored):
    found = (open_prepared(str(folder)) for folder in (stored / "run/prepared").iterdir())
    return max(found, key=lambda prepared: len(prepared.splits))


@pytest.mark.parametrize(("bundle", "tolerance"), [("fp32", 1e-6), ("int8", 1e-2), ("new", 1e-6)])
def test_a_bundle_and_a_checkpoint_give_the_scores_that_they_gave(stored, bundle, tolerance):
    api.export(stored / "run", stored / "new")
    scores = Predictor(stored / bundle).predict(pd.read_csv(stored / "valid.csv"))
    assert scores == pytest.approx(pd.read_csv(stored / "scores.csv").score, abs=tolerance)


def test_a_run_goes_on(stored):
    assert train(job := job_of(stored, "train.epochs=2"))["rows_trained"] == 400
    assert "Resuming from step 7" in notes_of(job)


def test_a_run_can_be_updated_and_its_bundle_patched(stored):
    rows = pd.read_csv(stored / "valid.csv")
    rows.assign(user=rows.user + "x").to_csv(stored / "new.csv", index=False)
    held_out = "data.valid=null", "data.test=null"
    result = api.update(
        stored / "run", stored / "new.csv", stored / "next", *held_out, "train.lr=0", "tables.lr=0"
    )
    assert result["ids"]["user"]["gained"] == 12
    api.export(stored / "next", stored / "delta", since=stored / "fp32")
    api.patch(stored / "fp32", stored / "delta", stored / "patched")
    scores = Predictor(stored / "patched").predict(rows)
    assert scores == pytest.approx(pd.read_csv(stored / "scores.csv").score, abs=1e-6)


def test_prepared_data_holds_the_rows_that_are_prepared_today(stored):
    old, new = prepared_in(stored), launch_of(job_of(stored)).prepared
    assert old.uri != new.uri and list(old.splits) == list(new.splits)
    for split in old.splits:
        was, now = (read_row_groups((s, 0) for s in p.splits[split].shards) for p in (old, new))
        assert len(was) == new.splits[split].rows
        assert was.drop_columns("x0").to_pydict() == now.drop_columns("x0").to_pydict()
        assert was.schema.types == now.schema.types
        np.testing.assert_array_max_ulp(was["x0"].to_numpy(), now["x0"].to_numpy(), 1)


def test_prepared_data_is_used_where_it_lies(stored):
    """Its folder is named by the files' paths and times, which a checkout does not keep."""
    old, preparation = prepared_in(stored), Preparation(job := job_of(stored))
    version = PREPARED.read(f"{old.uri}/prepared.json")["version"]
    Path(old.uri).rename(moved := preparation._folder(version, preparation.files))
    if old.base != old.uri:
        Path(old.base).rename(preparation._base)
        manifest = PREPARED.read(f"{moved}/prepared.json") | {"base": Path(preparation._base).name}
        storage.write_json(f"{moved}/prepared.json", manifest)
    assert train(job_of(stored, "train.epochs=2"))["rows_trained"] == 400
    assert launch_of(job).prepared.fingerprint == old.fingerprint
    assert len(storage.children(f"{job.run_dir}/prepared")) == 1 + (old.base != old.uri)


def test_a_run_goes_on_where_logarithms_have_other_last_bits(stored, monkeypatch):
    scaled = Encoder.scaled
    monkeypatch.setattr(Encoder, "scaled", lambda *a: np.nextafter(x := scaled(*a), 2 * x))
    assert train(job_of(stored, "train.epochs=2"))["rows_trained"] == 400


@pytest.mark.parametrize("column", ["price", "item", "label"])
def test_a_run_is_refused_if_one_value_has_changed(stored, column):
    rows = pd.read_csv(stored / "train.csv")
    rows.loc[7, column] = 1 - rows.loc[7, column] if column == "label" else 2
    rows.to_csv(stored / "train.csv", index=False)
    with pytest.raises(JobError, match="other rows"):
        launch_of(job_of(stored))


def test_a_run_goes_on_without_its_prepared_data(stored, capsys):
    former = prepared_in(stored).training_fingerprint is None
    shutil.rmtree(stored / "run/prepared")
    assert train(job_of(stored, "train.epochs=2"))["rows_trained"] == 400
    assert ("can't confirm" in capsys.readouterr().out) == former

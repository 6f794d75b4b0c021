"""What each format version stored must open, whole, in every later release.

`v1/` is what `make_job` on 200 rows leaves after `train` on two ranks and `export` in fp32 and in
int8, with the fp32 bundle's scores for `valid.csv`. Never make it again: a new version gets a new
folder.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from ctrdist import api
from ctrdist.config.load import load_job
from ctrdist.data.shards import open_prepared, read_units
from ctrdist.export import Predictor
from tests.jobs import launch_of, notes_of, train


@pytest.fixture(params=["v1"])
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).parent / request.param, tmp_path / "stored")


def job_of(stored, *overrides):
    files = (f"data.{split}={stored}/{split}.csv" for split in ("train", "valid"))
    return load_job(stored / "run/job.yaml", [f"run_dir={stored}/run", *files, *overrides])


@pytest.mark.parametrize(("bundle", "tolerance"), [("fp32", 1e-6), ("int8", 1e-2), ("new", 1e-6)])
def test_a_bundle_and_a_checkpoint_give_the_scores_that_they_gave(stored, bundle, tolerance):
    api.export(stored / "run", stored / "new")
    scores = Predictor(stored / bundle).predict(pd.read_csv(stored / "valid.csv"))
    assert scores == pytest.approx(pd.read_csv(stored / "scores.csv").score, abs=tolerance)


def test_a_run_goes_on(stored):
    assert train(job := job_of(stored, "train.epochs=2"))["rows_trained"] == 400
    assert "Resuming from step 7" in notes_of(job)


def test_prepared_data_holds_the_rows_that_are_prepared_today(stored):
    (folder,) = (stored / "run/prepared").iterdir()
    old, new = open_prepared(str(folder)), launch_of(job_of(stored)).prepared
    assert old.uri != new.uri and old.fingerprint == new.fingerprint
    rows = [read_units((shard, 0) for shard in p.splits["train"].shards) for p in (old, new)]
    assert rows[0].equals(rows[1]) and len(rows[0]) == 200

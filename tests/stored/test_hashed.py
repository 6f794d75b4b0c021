"""`v5/` holds checkpoint 4, bundle 4 and delta 3, in which a hashed id has its usual spelling.

`run` is an update of a model with hashed timestamps, a decimal comma and a time. `delta` leads from
`base` to `fp32`, which gave `scores.csv` for `next.csv`. Never make these again.
"""

import shutil
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

import ctrdist
from ctrdist import Predictor, api
from ctrdist.features.hashing import hashed_ids, text_keys
from ctrdist.resume.settings import settled
from tests.stored.test_versions import job_of


def copy_of(version, tmp_path):
    return shutil.copytree(Path(__file__).parent / version, tmp_path / "stored")


def test_the_bundle_the_delta_and_the_checkpoint_give_the_scores_that_they_gave(tmp_path):
    stored = copy_of("v5", tmp_path)
    api.patch(stored / "base", stored / "delta", stored / "patched")
    api.export(stored / "run", stored / "new")
    expected = pytest.approx(pd.read_csv(stored / "scores.csv").score, abs=1e-6)
    rows = pd.read_csv(stored / "next.csv")
    for bundle in ("fp32", "patched", "new"):
        predictor = Predictor(stored / bundle)
        assert predictor.predict(stored / "next.csv") == expected
        assert predictor.predict(rows.assign(slot=pd.to_datetime(rows.slot))) == expected


def hashed_text(predictor, field, candidates):
    """Which of these spellings of one id the field hashes when it is given the first."""
    (row,) = predictor.vectors(field, candidates[:1])
    ids = hashed_ids(text_keys(pa.array(candidates)), len(predictor.shards[field][0]["weights"]))
    rows = predictor.table_rows(field, ids)[:, : len(row)]
    return [text for text, other in zip(candidates, rows, strict=True) if (other == row).all()]


def test_an_older_model_and_its_update_hash_an_id_as_it_is_written(tmp_path):
    stored, spellings = copy_of("v4", tmp_path), ["1e-07", "0.0000001"]
    added = "features.again={columns: item, hash_size: 23}"
    api.update(stored / "run", stored / "next.csv", stored / "next", added)
    updated = ctrdist.load(stored / "next").predictor
    for predictor in (Predictor(stored / "fp32"), updated):
        assert hashed_text(predictor, "item", spellings) == ["1e-07"]
    assert hashed_text(updated, "again", spellings) == ["0.0000001"]


def test_an_older_run_resumes_and_warm_starts_with_its_hashes(tmp_path):
    stored = copy_of("v2", tmp_path)
    warm = job_of(stored, f"run_dir={stored}/warm", f"train.warm_start={stored}/run")
    for job in (job_of(stored), warm):
        assert job.features["item"].hash_spelling == "usual"
        assert settled(job).job.features["item"].hash_spelling is None

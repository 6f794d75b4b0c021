"""`v6/` holds checkpoint 5, of a run in cycles with ranked numbers, and its bundle.

`fp32` gave `scores.csv` for `valid.csv`. Never make these again.
"""

import pandas as pd
import pytest

import ctrdist
from ctrdist import api
from ctrdist.resume.settings import settled
from tests.stored.test_hashed import copy_of
from tests.stored.test_versions import job_of


@pytest.mark.parametrize("place", ["fp32", "run"])
def test_the_bundle_and_the_checkpoint_give_the_scores_that_they_gave(tmp_path, place):
    stored = copy_of("v6", tmp_path)
    scores = ctrdist.load(stored / place).predict(stored / "valid.csv")
    assert scores == pytest.approx(pd.read_csv(stored / "scores.csv").score, abs=1e-6)


def test_the_run_goes_on_with_more_epochs(tmp_path):
    stored = copy_of("v6", tmp_path)
    assert api.train(job_of(stored, "train.epochs=4"))["rows_trained"] == 800


def test_an_older_run_resumes_under_its_own_rules(tmp_path):
    job = settled(job_of(copy_of("v2", tmp_path))).job
    assert (job.tables.shrink, job.validation.tasks) == (0, "first")
    assert "short_batches" in job.legacy

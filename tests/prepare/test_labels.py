"""Labels from which nothing can be learned, and the rows of runs that began under other rules."""

import numpy as np
import pandas as pd
import pytest

from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.stored import old_jobs
from ctrdist.stored.seal import STORED
from tests.jobs import make_job
from tests.prepare.prepared import prepare, rows_of

FUNNEL = {"tasks": {"click": {}, "label": {"after": "click"}}, "model.name": "mmoe"}


def job_on(folder, labels, changes):
    frame = pd.DataFrame({"label": labels * 5, "click": [1, 1, 1, 0] * 5, "a": range(20)})
    frame.to_csv(folder / "train.csv", index=False)
    return make_job(folder, {"features": {"a": {}}, "data.valid": None} | changes)


@pytest.mark.parametrize("changes", [{}, {"data.max_bad_share": 0.9}, {"tasks.label": {}}, FUNNEL])
@pytest.mark.parametrize("label", [0, 1])
def test_one_label_among_empty_cells_is_refused_with_the_cause(tmp_path, changes, label):
    with pytest.raises(JobError, match=r"as after a left join, write 0 there, or set \S+positive"):
        prepare(job_on(tmp_path, [label, None, label, None], changes))


def test_the_advice_for_a_left_join_works(tmp_path):
    job = job_on(tmp_path, [1, None, 1, None], {"data.positive": 1, "data.negative": ""})
    assert rows_of(prepare(job))["label"] == [1, 0] * 10


@pytest.mark.parametrize(("label", "lacking"), [(0, "positive"), (1, "negative")])
def test_training_rows_of_one_class_are_refused(tmp_path, label, lacking):
    with pytest.raises(JobError, match=f"no training row has a {lacking} label"):
        prepare(job_on(tmp_path, [label] * 4, {}))


def test_no_click_means_no_conversion_and_pending_rows_leave_the_mean_as_it_is(tmp_path):
    prepared = prepare(job_on(tmp_path, [1, 0, None, None], FUNNEL))
    np.testing.assert_equal(rows_of(prepared)["label1"], [1, 0, np.nan, 0] * 5)
    assert prepared.splits["train"].label_means == (0.75, 0.75 / 2)


def old_rows(path):
    n = np.arange(400)
    columns = {
        "click": np.where(n % 50 == 7, 0.5, n % 2),
        "buy": np.where(n % 3 == 0, np.nan, n % 4 == 1),
        "seconds": n % 5,
        "item": n * n % 97,
        "count": n % 4,
        "past": [f"{i % 9}|{i % 7}|-1|-1|-1" for i in n],
        "ids": [f"{i % 11 + 1}|{i % 3 + 1}" for i in n],
    }
    pd.DataFrame(columns).to_csv(path, index=False)
    return str(path)


OLD_FEATURES = {
    "item": {},
    "count": {"kind": "numeric", "buckets": [1]},
    "past": {"kind": "sequence", "target": "item", "max_length": 4},
    "ids": {"kind": "multi", "pooling": "slots", "max_length": 2},
}
OLD_JOBS = {
    "398f79c518a696c6364dd195260e994824dd55a4efbeb38ad2336f45a72e9ba3": {
        "data": {"missing": ["0"], "split": {"valid": 0.2}},
        "tasks": {"click": {}, "buy": {"after": "click"}, "seconds": {"kind": "regression"}},
    },
    "35ce4e0361fed49f1a8a6d828c0e02246eaa4bfcbf7d74888aff6dbcac7e8123": {
        "data": {"label": "click", "keep_negatives": 0.5}
    },
}
"""By the fingerprint that their checkpoints of version 2 hold."""


def old_job(folder, keys):
    data = keys["data"] | {"train": [old_rows(folder / "rows.csv")], "max_bad_share": 0.1}
    usual = {"run_dir": str(folder / "run"), "features": OLD_FEATURES, "model": {"name": "mmoe"}}
    return usual | keys | {"data": data}


@pytest.mark.parametrize("fingerprint", OLD_JOBS)
def test_a_stored_run_prepares_the_rows_that_it_began_with(tmp_path, fingerprint):
    stored = old_jobs.migrated(old_job(tmp_path, OLD_JOBS[fingerprint]))
    assert prepare(Job.model_validate(stored, context=STORED)).fingerprint == fingerprint

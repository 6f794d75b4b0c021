"""The fast path for small requests gives what the general one gives."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrdist import Predictor, api
from ctrdist.errors import JobError
from ctrdist.export import write
from ctrdist.features.stacked import Unusual
from ctrdist.score.drift import Drift
from tests.daily.test_update import day
from tests.jobs import FEATURES, make_job, make_rows
from tests.rankers import ranker_rows

MORE = {
    "z": {"kind": "numeric", "columns": "price", "scale": "standard"},
    "q": {"kind": "numeric", "columns": "price", "buckets": [0.1, 4.99]},
    "l": {"kind": "numeric", "columns": "age", "buckets": "log_squared"},
    "pair": {"kind": "cross", "columns": ["user", "q"], "hash_size": 30},
}


@pytest.fixture(scope="module", params=["fp32", "fp16", "int8"])
def predictor(request, tmp_path_factory):
    """Of an updated run, so that its vocabulary has rows of its own, in several shards."""
    folder = tmp_path_factory.mktemp("requests")
    missing = ["?", "-1"] if request.param == "fp16" else []
    changes = {"features": FEATURES | MORE, "data.missing": missing}
    if request.param == "int8":
        changes |= {"features.user.missing": ["?", 7], "features.q.missing": [25, -1]}
    api.train(job := make_job(folder, changes))
    api.update(
        job.run_dir, day(folder, 1, ["4.99", "2024-01-02", "7", "true", "u1"]), folder / "new"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write, "TABLE_FILE_BYTES", 4 * 7 * 5)
        api.export(folder / "new", folder / "bundle", request.param)
    return Predictor(folder / "bundle")


def general(predictor, rows, drift=None):
    return predictor.predict(tuple(rows), drift=drift)  # a tuple never takes the fast path


def unchecked_scores(predictor, rows):
    """Like `predict`, which would refuse those that overflow."""
    logits = torch.cat(list(predictor.block_logits(rows)))
    return predictor.network.scores(logits).numpy()


def is_fast(predictor, rows, shared=None):
    try:
        return bool(predictor._requests.read(rows, shared or {}, Drift({})))
    except Unusual:
        return False


ODD = [None, float("nan"), "", " ", "?", -1, "-1.0", True, 7, 7.0, "7", 4.99, 1e30, 2**70, [1]]
ODD += [float(np.float32(4.99)), "4.989999771118164", "2024-01-02T00:00:00", "NaN", "u1", " u2", 25]
CELLS = st.sampled_from(ODD)


@given(
    st.lists(
        st.dictionaries(st.sampled_from(["user", "item", "price", "age"]), CELLS, max_size=2),
        min_size=1,
        max_size=3,
    )
)
@settings(max_examples=150)
def test_the_fast_path_takes_only_values_that_it_scores_as_the_general_path_does(
    predictor, changes
):
    rows = [row | change for row, change in zip(make_rows(3), changes, strict=False)]
    if is_fast(predictor, rows):  # then the general path refuses no row
        expected = np.concatenate([unchecked_scores(predictor, (row,)) for row in rows])
        assert unchecked_scores(predictor, rows) == pytest.approx(expected, abs=1e-6, nan_ok=True)


def test_every_form_of_a_request_is_fast_and_counts_the_same_drift(predictor):
    rows, fast, slow = make_rows(80, seed=3), Drift({}), Drift({})
    rows = [row | {"user": "never seen", "age": 30} for row in rows]
    expected, shared = general(predictor, rows, slow), {"user": "never seen", "age": 30}
    own = [{k: v for k, v in row.items() if k not in shared} for row in rows]
    columns = {name: [row[name] for row in own] for name in own[0]}
    for form, common in ((rows, None), (own, shared), (columns, shared)):
        assert is_fast(predictor, form, common)
        assert predictor.predict(form, common, fast) == pytest.approx(expected, abs=1e-6)
    assert is_fast(predictor, rows[0]) and predictor.predict(rows[0]) == pytest.approx(
        expected[:1], abs=1e-6
    )
    assert predictor.predict(pd.DataFrame(own), {"USER": "never seen", "age": 30}) == pytest.approx(
        expected, abs=1e-6
    )
    assert {f: (3 * s.rows, s.missing, s.unseen) for f, s in slow.shares().items()} == {
        f: (s.rows, s.missing, s.unseen) for f, s in fast.shares().items()
    }


@pytest.mark.parametrize(
    ("rows", "shared", "message"),
    [
        ([{"item": 1, "price": 1, "tags": ""}], {"user": "u1"}, "no column 'age'"),
        ([{"item": 1, "price": 1, "tags": "", "User": "a"}], {"user": "b", "age": 1}, "both in"),
        ([{"item": 1, "price": 1, "tags": ""}], {"user": "b", "age": "old"}, "'age': 'old'"),
        ([{}], make_rows(1)[0], "leave one"),
        ("rows.csv", {"user": "u1"}, "not with files"),
        (make_rows(1), ["user"], "must be a dict"),
    ],
)
def test_a_wrong_request_names_its_cause(trained, rows, shared, message):
    with pytest.raises(JobError, match=message):
        Predictor(trained / "bundle").predict(rows, shared)


@pytest.mark.parametrize(
    "names",
    [("history", "history_categories"), ("history", "history_categories", "searches", "image")],
)
def test_a_shared_history_scores_as_a_repeated_one(ranker_bundle, names):
    predictor, rows = Predictor(ranker_bundle), ranker_rows(20, seed=1)
    longest = max(rows, key=lambda row: len(row["history"]))
    shared = {name: longest[name] for name in names}
    expected = general(predictor, [row | shared for row in rows])
    own = [{k: v for k, v in row.items() if k not in shared} for row in rows]
    assert is_fast(predictor, own, shared)
    for task, scores in predictor.predict(own, shared).items():
        assert scores == pytest.approx(expected[task], abs=1e-5)

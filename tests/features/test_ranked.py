"""`buckets: ranked`."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctrdist
from ctrdist import Predictor, api
from ctrdist.features.buckets import balanced_bounds
from tests.jobs import make_job, make_rows, train, write_csv


def bucket_sizes(sample, count):
    bounds = balanced_bounds(np.sort(sample), count)
    return np.bincount(np.searchsorted(bounds, sample, "right"), minlength=len(bounds) + 1)


def test_a_column_that_is_mostly_zero_keeps_its_buckets_for_the_rest():
    sizes = bucket_sizes(np.r_[np.zeros(9370), np.arange(1, 631)], 64)
    assert list(sizes) == [9370] + [10] * 63


@given(st.lists(st.integers(-5, 5) | st.integers(-1000, 1000), min_size=1), st.integers(2, 16))
def test_no_bucket_is_empty_and_a_frequent_value_is_alone_in_its_own(values, count):
    sample = np.sort(np.array(values, float))
    sizes = bucket_sizes(sample, count)
    assert sizes.min() > 0 and len(sizes) <= 2 * count
    ids = np.searchsorted(balanced_bounds(sample, count), sample, "right")
    for value in set(values):
        if values.count(value) * count >= len(values):
            assert sizes[ids[sample == value][0]] == values.count(value)


def test_small_requests_and_files_get_the_same_ranks(tmp_path):
    features = {
        "user": {},
        "price": {"kind": "numeric", "buckets": "ranked"},
        "item": {"kind": "numeric"},
        "age": {"kind": "numeric", "buckets": "ranked"},
    }
    train(job := make_job(tmp_path, {"features": features}))
    api.export(job.run_dir, tmp_path / "bundle")
    predictor = Predictor(tmp_path / "bundle")
    rows = [make_rows(1)[0] | {"price": price} for price in (None, -1, 0.5, 3, 9, 1e6)]
    file = write_csv(tmp_path / "rows.csv", rows)
    missing, *ranks = predictor.encode(file)["x0"].to_pylist()
    assert missing == 0 and -2 < ranks[0] < ranks[1] < ranks[2] < ranks[3] < ranks[4] < 2
    assert predictor.predict(rows) == pytest.approx(predictor.predict(file), abs=1e-6)


def test_an_update_adds_a_ranked_number(tmp_path):
    train(job := make_job(tmp_path))
    added = "features.size={kind: numeric, buckets: ranked, columns: price}"
    day = write_csv(tmp_path / "day.csv", make_rows(200, seed=2))
    api.update(job.run_dir, day, tmp_path / "next", added, "train.lr=0", "tables.lr=0", accept=True)
    before, after = (ctrdist.load(run).predict(day) for run in (job.run_dir, tmp_path / "next"))
    assert after == pytest.approx(before, abs=1e-6)

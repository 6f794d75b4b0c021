"""The benchmarks count only what was done."""

import pytest

from benchmarks.contender import BATCHES, full_batches
from tests.jobs import launch_of, make_job


def test_a_contender_gets_no_short_batch(tmp_path):
    launch = launch_of(make_job(tmp_path, {"train.batch_size": 32}, rows=200))
    for rank in range(2):
        assert [len(batch.labels) for batch in full_batches(launch, rank, 2)] == [16] * BATCHES


def test_a_contender_refuses_rows_that_fill_no_batch(tmp_path):
    launch = launch_of(make_job(tmp_path, {"train.batch_size": 256}, rows=200))
    with pytest.raises(SystemExit, match="200 rows don't fill a batch of 256"):
        full_batches(launch, 0, 1)

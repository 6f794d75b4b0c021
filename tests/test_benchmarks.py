"""The benchmarks count only what was done."""

import pytest

from benchmarks.contender import BATCHES, full_batches
from benchmarks.gpu_check import PYTEST, verdict_of
from tests.jobs import launch_of, make_job


def test_a_contender_gets_no_short_batch(tmp_path):
    launch = launch_of(make_job(tmp_path, {"train.batch_size": 32}, rows=200))
    for rank in range(2):
        assert [len(batch.labels) for batch in full_batches(launch, rank, 2)] == [16] * BATCHES


def test_a_contender_refuses_rows_that_fill_no_batch(tmp_path):
    launch = launch_of(make_job(tmp_path, {"train.batch_size": 256}, rows=200))
    with pytest.raises(SystemExit, match="200 rows don't fill a batch of 256"):
        full_batches(launch, 0, 1)


@pytest.mark.parametrize(
    ("selected", "verdict"),
    [
        ("passes", "ok"),
        ("passes,skips", "1 of 2 skipped"),
        ("skips,fails", "FAILED"),
        ("is_gone", "FAILED"),
    ],
)
def test_a_part_of_the_gpu_check_is_ok_only_if_all_its_tests_ran(
    tmp_path, monkeypatch, selected, verdict
):
    (tmp_path / "test_part.py").write_text(
        "import os, pytest\n"
        "def test_passes(): assert os.environ['CTRDIST_TEST_DEVICE'] == 'cuda'\n"
        "def test_skips(): pytest.skip('needs 2 GPUs')\n"
        "def test_fails(): assert False\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    tests = " ".join(f"test_part.py::test_{name}" for name in selected.split(","))
    assert verdict_of(f"{PYTEST} {tests}") == verdict

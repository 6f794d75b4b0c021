"""Preparing, reading and training with a store that is far away and sometimes fails."""

import contextlib
import gzip
import shutil

import numpy as np
import pandas as pd
import pytest

from ctrdist import storage
from ctrdist.errors import JobError, RunError, StoreError
from ctrdist.formats import files
from ctrdist.launch import restarts
from ctrdist.loading.batch import read_ahead
from ctrdist.prepare import shards
from ctrdist.prepare.preparation import Preparation
from ctrdist.storage import source
from tests.jobs import assert_same, launch_of, make_job, make_rows, tensors_of, train, write_csv

IN_STORE = {"run_dir": "s3://far/run", "data.valid": None}


def gets(store, ending):
    return [r for r in store.requests if r.method == "GET" and r.key.endswith(ending)]


def write_days(folder, days=3, rows=400):
    for day in range(days):
        text = pd.DataFrame(make_rows(rows, day)).to_csv(index=False)
        (folder / f"day_{day}.gz").write_bytes(gzip.compress(text.encode()))


@pytest.mark.parametrize("name", ["rows.csv", "rows.csv.gz", "rows.parquet"])
def test_many_blocks_read_side_by_side_give_the_rows_of_a_disk(
    far_store, tmp_path, monkeypatch, name
):
    for constant in ("BLOCK_BYTES", "_FOOTER_BYTES", "_GAP_BYTES"):
        monkeypatch.setattr(source, constant, 2000)
    rows, path = pd.DataFrame(make_rows(3000)), far_store.bucket / name
    rows.to_parquet(path, row_group_size=700) if "parquet" in name else rows.to_csv(path)
    far, near = (
        Preparation(make_job(tmp_path, {"data.train": uri})).run()
        for uri in (f"s3://far/{name}", str(path))
    )
    assert far.fingerprint == near.fingerprint and far_store.most_at_once >= 4


def test_only_the_wanted_columns_of_parquet_are_downloaded(far_store, tmp_path):
    rows = pd.DataFrame(make_rows(200)).assign(image=[np.random.bytes(20_000) for _ in range(200)])
    rows.to_parquet(far_store.bucket / "rows.parquet")
    Preparation(make_job(tmp_path, {"data.train": "s3://far/rows.parquet"})).run()
    assert far_store.bytes_sent < 0.1 * (far_store.bucket / "rows.parquet").stat().st_size


def test_the_criteo_sample_takes_few_requests(far_store, real_data, tmp_path):
    shutil.copy(real_data / "criteo/train.tsv.gz", far_store.bucket)
    data = {"train": "s3://far/train.tsv.gz", "columns": ["label", "I1..I13", "C1..C26"]}
    job = make_job(tmp_path, {"data": data, "data.valid": None, "features": {"C1": {}}})
    assert Preparation(job).run().splits["train"].rows == 110_000
    assert len(far_store.requests) <= 30


def test_a_file_that_is_replaced_while_it_is_read_is_refused(far_store, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_BYTES", 2000)
    rows = make_rows(400)
    write_csv(far_store.bucket / "rows.csv", rows)
    write_csv(other := tmp_path / "other.csv", rows[::-1])

    def replace(request):
        if len(gets(far_store, "rows.csv")) > 2:
            with contextlib.suppress(FileNotFoundError):
                other.replace(far_store.bucket / "rows.csv")

    far_store.before = replace
    with pytest.raises(JobError, match=r"rows.csv changed while it was read"):
        Preparation(make_job(tmp_path, {"data.train": "s3://far/rows.csv"})).run()


def test_preparing_restarts_and_reads_no_finished_day_again(far_store, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 1000)
    monkeypatch.setattr(restarts, "_LONGEST_PAUSE_SECONDS", 0)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    write_days(far_store.bucket)
    changes = {"features": {"user": {"hash_size": 50}}, "data.train": "s3://far/day_?.gz"}
    job, told = make_job(tmp_path, IN_STORE | changes), []
    far_store.before = lambda request: 503 * (not told and "train/000002" in request.key)

    def log(text):
        told.append(text)
        far_store.requests.clear()

    prepared = restarts.restarting(job, log, Preparation(job).run)
    assert prepared.splits["train"].rows == 1200 and "Restarting (1 of at most 10)" in told[0]
    # The start of day 0 is read again, to check the columns.
    assert gets(far_store, "day_2.gz") and not gets(far_store, "day_1.gz")
    far_store.before = lambda request: 503
    with pytest.raises(RunError, match="max_restarts allows no more"):
        restarts.restarting(job, print, lambda: storage.read("s3://far/day_0.gz"))


def test_a_store_that_is_down_does_not_make_a_file_damaged(far_store, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(source, "BLOCK_BYTES", 2000)
    write_days(far_store.bucket, 1)
    launch = launch_of(make_job(tmp_path, IN_STORE | {"data.train": "s3://far/day_0.gz"}))
    far_store.requests.clear()
    far_store.before = lambda request: 503 * (len(gets(far_store, (".gz", ".parquet"))) > 1)
    with pytest.raises(StoreError):
        Preparation(make_job(tmp_path, {"data.train": "s3://far/day_0.gz"})).run()
    with pytest.raises(StoreError):
        list(read_ahead(launch.reading(0, 1, range(1))))


def test_a_reader_asks_for_its_shards_side_by_side(far_store, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 1000)
    monkeypatch.setattr(shards, "ROW_GROUP_ROWS", 16)
    write_days(far_store.bucket, 12, rows=64)
    changes = {"data.train": "s3://far/day_*.gz", "train.shuffle_rows": 1000}
    launch = launch_of(make_job(tmp_path, IN_STORE | changes))
    far_store.requests.clear()
    far_store.most_at_once, far_store.delay = 0, 0.2
    batches = read_ahead(launch.reading(0, 1, range(launch.order.steps)))
    assert sum(len(batch.labels) for batch in batches) == 12 * 64
    assert far_store.most_at_once >= 8 and len(far_store.requests) <= 3 * 12


def test_a_save_that_the_store_refuses_can_be_restarted(far_store, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    job = make_job(tmp_path, IN_STORE | {"checkpoint.every_steps": 5})
    far_store.before = lambda request: 503 * request.key.endswith("07/rank-1.bin")
    with pytest.raises(StoreError, match="saving failed"):
        train(job, 2)
    far_store.before = lambda request: None
    train(job, 2)
    train(unbroken := make_job(tmp_path, {"data.valid": None}), 2)
    assert_same(tensors_of(job.run_dir), tensors_of(unbroken.run_dir))

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ctrdist.data import counting, files, shards
from ctrdist.data.engine import in_process
from ctrdist.data.summary import describe
from ctrdist.errors import JobError
from tests.data.prepared import prepare, rows_of
from tests.jobs import make_job, make_rows, train, write_csv

NUMBERED = {"features": {"user": {}, "n": {"kind": "numeric", "scale": "none"}}, "data.valid": None}


def numbered_splits(folder, changes, run="run"):
    rows = [
        row | {"n": n, "day": f"2024-03-{1 + n // 100:02}"} for n, row in enumerate(make_rows(1000))
    ]
    write_csv(folder / "train.csv", rows)
    prepared = prepare(make_job(folder, NUMBERED | changes, run=run))
    return {split: rows_of(prepared, split)["x0"] for split in prepared.splits}


def test_a_random_split_is_seeded_and_holds_each_row_once(tmp_path):
    split = {"data.split": {"valid": 0.2, "test": 0.1}}
    found = numbered_splits(tmp_path, split)
    assert sorted(n for rows in found.values() for n in rows) == list(range(1000))
    assert [len(rows) for rows in found.values()] == pytest.approx([700, 200, 100], abs=35)
    assert found == numbered_splits(tmp_path, split, run="again")
    assert found != numbered_splits(tmp_path, split | {"data.split.seed": 1})


def test_a_split_by_time(tmp_path):
    split = {"column": "day", "valid_from": "2024-03-08", "test_from": "2024-03-10"}
    found = numbered_splits(tmp_path, {"data.split": split})
    assert list(found.values()) == [
        list(range(*ends)) for ends in ((700,), (700, 900), (900, 1000))
    ]


def test_scores_are_corrected_for_the_negatives_left_out(tmp_path):
    write_csv(tmp_path / "valid.csv", make_rows(2000, seed=1))
    changes = {"data.keep_negatives": 0.25, "train.decay": "linear", "train.epochs": 2}
    splits = prepare(job := make_job(tmp_path, changes, rows=4000)).splits
    assert splits["train"].label_mean > 0.75 and splits["valid"].rows == 2000
    assert train(job)["valid"]["calibration"] == pytest.approx(1, abs=0.06)


def test_it_is_reused_until_the_files_or_the_features_change(tmp_path):
    first = prepare(make_job(tmp_path))
    written = Path(first.uri, "prepared.json").stat().st_mtime_ns
    assert prepare(make_job(tmp_path, {"model.dim": 2, "train.epochs": 9})) == first
    assert Path(first.uri, "prepared.json").stat().st_mtime_ns == written
    assert prepare(make_job(tmp_path, {"features.user.min_count": 2})).uri != first.uri
    write_csv(tmp_path / "train.csv", make_rows(7))
    assert prepare(make_job(tmp_path)).splits["train"].rows == 7


def test_it_goes_on_after_an_interruption_without_doing_work_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 500)
    monkeypatch.setattr(files, "PIECE_BYTES", 1000)
    unbroken, write, calls = prepare(make_job(tmp_path, run="unbroken")), shards.write_shard, []

    def dying(uri, table):
        calls.append(uri)
        if len(calls) == 4:
            raise KeyboardInterrupt
        write(uri, table)

    monkeypatch.setattr(shards, "write_shard", dying)
    with pytest.raises(KeyboardInterrupt):
        prepare(make_job(tmp_path))
    resumed = prepare(make_job(tmp_path))
    assert (resumed.fingerprint, resumed.fields) == (unbroken.fingerprint, unbroken.fields)
    assert sorted(Counter(calls).values())[-2:] == [1, 2]


def test_vocabularies_merged_in_small_parts_equal_a_plain_count(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "FAN_IN", 3)
    monkeypatch.setattr(counting, "MAX_ENTRIES", 300)
    random = np.random.default_rng(0)
    keys = random.choice(random.integers(-(2**63), 2**63, 700), (10, 2, 200))
    uris = [f"{tmp_path}/{number}" for number in range(10)]
    counts = [
        counting.Counts(u, counting.write_counts(u, k)) for u, k in zip(uris, keys, strict=True)
    ]
    found = counting.vocabularies(counts, {"a": 1, "b": 4}, f"{tmp_path}/merged", in_process)
    for table, (name, least) in enumerate((("a", 1), ("b", 4))):
        seen = Counter(keys[:, table].ravel().tolist())
        assert found[name].tolist() == sorted(key for key, n in seen.items() if n >= least)


def test_the_summary_tells_of_missing_unseen_and_colliding_values(tmp_path):
    write_csv(
        tmp_path / "train.csv",
        [{"label": i % 4 == 0, "a": i % 5 or "", "b": i} for i in range(100)],
    )
    write_csv(tmp_path / "valid.csv", [{"label": 1, "a": a, "b": 0} for a in (1, 2, 3, 9)])
    prepared = prepare(make_job(tmp_path, {"features": {"a": {}, "b": {"hash_size": 101}}}))
    a, b = prepared.fields.values()
    assert (a["values"], a["missing"], a["unseen"]) == (4, 0.2, 0.25)
    assert b["collisions"] == pytest.approx(1 - 0.99**99, abs=0.03)
    assert "100 rows, 25.00% positive" in describe(prepared)


def test_a_damaged_shard_and_a_newer_format_are_named(tmp_path):
    prepared = prepare(job := make_job(tmp_path))
    (shard,) = map(Path, prepared.splits["train"].shards)
    shard.write_bytes(shard.read_bytes()[:60] + b"?" + shard.read_bytes()[61:])
    with pytest.raises(JobError, match="lost or damaged"):
        shards.read_units([(str(shard), 0)])
    manifest = Path(prepared.uri, "prepared.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(JobError, match="format version 99"):
        prepare(job)

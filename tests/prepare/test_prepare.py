import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ctrdist.errors import JobError
from ctrdist.formats import files
from ctrdist.prepare import counting, passes, shards
from ctrdist.prepare.engine import in_process
from ctrdist.prepare.summary import describe
from tests.jobs import job_file, make_job, make_rows, train, write_csv
from tests.prepare.prepared import prepare, rows_of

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
    counts = []
    for uri, by_table in zip(uris, keys, strict=True):
        counters = [counting.KeyCounts() for _ in by_table]
        for counter, found in zip(counters, by_table, strict=True):
            counter.add(found)
        counts.append(counting.Counts(uri, counting.write_counts(uri, counters)))
    tables = {"a": counting.Admission(1), "b": counting.Admission(4)}
    found = counting.vocabularies(counts, tables, f"{tmp_path}/merged", in_process).keys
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
        shards.read_row_groups([(str(shard), 0)])
    manifest = Path(prepared.uri, "prepared.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(JobError, match="format version 99"):
        prepare(job)


def test_other_test_files_cost_only_their_own_rows(tmp_path, monkeypatch):
    def job_with(name):
        path = write_csv(tmp_path / f"{name}.csv", make_rows(len(name), seed=5))
        return make_job(tmp_path, {"data.test": path})

    first, read, chunks = train(job_with("monday")), [], files.chunks
    monkeypatch.setattr(files, "chunks", lambda span, *a: read.append(span) or chunks(span, *a))
    second = train(job_with("wednesday"))
    assert [Path(span.file.uri).name for span in read] == ["wednesday.csv"]
    assert (first["test"]["rows"], second["test"]["rows"]) == (6, 9)
    assert (first["valid"], first["steps"]) == (second["valid"], second["steps"])
    assert list(prepare(make_job(tmp_path)).splits) == ["train", "valid"] and len(read) == 1


def test_bad_rows_are_counted_over_all_splits(tmp_path):
    bad = [make_rows(1)[0] | {"label": "maybe"}]
    write_csv(tmp_path / "train.csv", make_rows(8) + 2 * bad)
    changes = {"data.max_bad_share": 0.1, "data.valid": None}
    test = write_csv(tmp_path / "test.csv", make_rows(29) + bad)
    prepared = prepare(make_job(tmp_path, changes | {"data.test": test}))
    assert prepared.bad_rows == Path(prepared.uri, "bad_rows.jsonl").read_text().count("\n") == 3
    with pytest.raises(JobError, match="2 of 10 rows are bad"):
        prepare(make_job(tmp_path, changes))


FINGERPRINT = """
import sys
from ctrdist.config.load import load_job
from ctrdist.features.buckets import log_squared_bounds
from ctrdist.prepare.preparation import Preparation
from tests.prepare.prepared import rows_of
prepared = Preparation(load_job(sys.argv[1], sys.argv[2:])).run()
print(prepared.fingerprint, rows_of(prepared), log_squared_bounds().tolist())
"""


def test_the_cpus_vector_instructions_change_no_bit(tmp_path):
    numeric = {"kind": "numeric", "columns": "price"}
    kinds = [{}, {"scale": "standard"}, {"buckets": 7}, {"buckets": "log_squared"}]
    features = {f"n{i}": numeric | kind for i, kind in enumerate(kinds)}
    path = job_file(make_job(tmp_path, {"features": features}, rows=2000), tmp_path / "job.yaml")
    everything = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", []))
    found = [
        subprocess.check_output(
            [sys.executable, "-c", FINGERPRINT, path, f"run_dir={tmp_path}/{number}"],
            env=os.environ | {"NPY_DISABLE_CPU_FEATURES": disabled},
        )
        for number, disabled in enumerate(["", everything])
    ]
    assert found[0] == found[1]


def test_long_bags_are_encoded_in_slices_to_the_same_rows(tmp_path, monkeypatch):
    rows = make_rows(300)
    rows[150]["age"] = "old"
    write_csv(tmp_path / "train.csv", rows)
    changes = {"data.valid": None, "data.split.valid": 0.3, "data.keep_negatives": 0.5}
    changes |= {"data.max_bad_share": 0.1, "features.age.buckets": 4, "features.tags.min_count": 20}
    whole = prepare(make_job(tmp_path, changes))
    monkeypatch.setattr(passes, "SLICE_BYTES", 100)
    monkeypatch.setattr(counting, "_PENDING_KEYS", 10)
    sliced = prepare(make_job(tmp_path, changes, run="sliced"))
    assert (sliced.fingerprint, sliced.fields, sliced.bad_rows) == (
        whole.fingerprint,
        whole.fields,
        1,
    )
    assert rows_of(sliced, "valid") == rows_of(whole, "valid")

"""Side tables, built histories and `last_of`, against plain loops."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ctrdist
from ctrdist import api
from ctrdist.errors import JobError
from ctrdist.prepare.engine import in_process
from ctrdist.prepare.joining import joined, parts, steps
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.summary import describe
from tests.logs import ITEMS, SHOPS, USERS, events_of_day, joined_cells, joined_rows, log_job, wide

EVENT = st.fixed_dictionaries(
    {
        "user": st.sampled_from(["u1", "u2", "u31", None]),
        "item": st.sampled_from([0, 1, 2, 19, None]),
        "shop": st.sampled_from(["s0", "s2", "s3", None]),
        "time": st.integers(0, 8),
        "click": st.sampled_from([1, 1, 0]),
    }
)
MATCHING = {"user": "u1", "item": 1, "shop": "s0", "time": 5, "click": 1}
LOGS = st.lists(EVENT, min_size=10, max_size=30).map(lambda events: [*events, MATCHING])


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 2**16)
    monkeypatch.setattr(parts, "ROWS_PER_MARK", 16)
    monkeypatch.setattr(joined, "PIECE_ROWS", 50)


def assert_equals_the_double_loop(events, part_bytes, *engines):
    """The log comes in two files, of which one is Parquet, and is in no order of time."""
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", part_bytes)
        folder, half = Path(scratch), len(events) // 2
        pq.write_table(pa.Table.from_pylist(events[half:]), folder / "more.parquet")
        files = [f"{folder}/events.csv", f"{folder}/more.parquet"]
        job = log_job(folder, events[:half], {"data.train": files})
        assert joined_cells(joined_rows(job, *engines)) == joined_cells(wide(events, events))


@settings(max_examples=8)
@given(LOGS, st.sampled_from([700, 2**25]))
def test_joins_and_histories_equal_a_double_loop(events, part_bytes):
    assert_equals_the_double_loop(events, part_bytes)


def test_random_labels_cannot_be_learned_from_a_history():
    """A row's own item in its history would give its click away."""
    random, count = np.random.default_rng(0), 30_000
    sizes = {"user": 300, "item": 20, "time": 200, "click": 2}
    log = pd.DataFrame({name: random.integers(n, size=count) for name, n in sizes.items()})
    built = {"by": "user", "where": "click"}
    history = {"kind": "sequence", "target": "item", "max_length": 2, "built": built}
    job = {
        "data": {"time": "time", "split": {"valid": 0.4}},
        "features": {"item": {}, "history": history},
        "train": {"epochs": 4, "batch_size": 512},
    }
    assert ctrdist.fit(log, label="click", job=job).metrics["valid"]["auc"] < 0.52


@pytest.mark.parametrize("group", [None, "request", "user"])
def test_each_users_newest_events_or_groups_are_held_out(tmp_path, small_parts, group):
    events = events_of_day(0)
    split = {"last_of": "user", "valid": 2, "test": 1}
    rows = joined_rows(log_job(tmp_path, events, {"data.split": split, "data.group": group}))
    expected = Counter()
    for user in {event["user"] for event in events}:
        own = sorted((e for e in events if e["user"] == user), key=lambda event: event["time"])
        units = [e["request"] if group == "request" else i for i, e in enumerate(own)]
        ages = list(dict.fromkeys(reversed(units)))
        for event, unit in zip(own, units, strict=True):
            split = {0: 2, 1: 1, 2: 1}.get(ages.index(unit), 0)
            expected[user, str(event["item"]), str(event["time"]), split] += 1
    assert Counter((r["user"], r["item"], r["time"], r["split"]) for r in rows) == expected


def test_a_killed_preparation_goes_on_and_gives_the_same_rows(tmp_path, small_parts):
    changes = {"data.group": "request", "data.split.valid": 0.2}
    tasks = []

    def engine(items, expand, work):
        for result in in_process(items, expand, work):
            tasks.append(result)
            if len(tasks) in (3, 9, 16):
                raise KeyboardInterrupt
            yield result

    job = log_job(tmp_path, events_of_day(0), changes)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            Preparation(job).run(engine)
    staged = next((tmp_path / "run/prepared").glob("*/work/reading log/*/*"))
    written = staged.stat().st_mtime_ns
    joined_rows(job)
    assert staged.stat().st_mtime_ns == written
    unbroken = Preparation(log_job(tmp_path, None, changes, run="other")).run()
    assert Preparation(job).run().fingerprint == unbroken.fingerprint


def test_keys_without_a_row_and_bad_rows_are_counted(tmp_path):
    events = events_of_day(0)
    events[5]["time"] = "noon"
    with pytest.raises(JobError, match=r"events.csv, line 7, column 'time': 'noon' is not a time"):
        api.prepare(log_job(tmp_path, events))
    prepared = api.prepare(log_job(tmp_path, events, {"data.max_bad_share": 0.01}))
    good = events[:5] + events[6:]
    unmatched = sum(event["item"] >= len(ITEMS) for event in good)
    assert (prepared.bad_rows, prepared.unmatched["item"]) == (1, unmatched)
    assert f"{unmatched} rows have no row in data.join.item" in describe(prepared)
    assert '"line": 7' in Path(prepared.uri, "bad_rows.jsonl").read_text()


def changed(rows, **cells):
    return [row | {name: make(row) for name, make in cells.items()} for row in rows]


SECONDS, MILLISECONDS = (lambda row, n=n: n * (1_700_000_000 + row["time"]) for n in (1, 1000))
REFUSED = {
    "several rows for the 'user' 'u3', 'u4'": ([*USERS, *USERS[3:5]], ITEMS, SHOPS),
    "several rows with one 'time' for the 'shop' 's0'": (USERS, ITEMS, [*SHOPS, SHOPS[0]]),
    r"no event has a row in .*are 'u\d+', .* the table's '0', '1', '2'": (
        changed(USERS, user=lambda row: row["user"][1:]),
        ITEMS,
        SHOPS,
    ),
    "has dates or Unix seconds, but .*shop.csv has milliseconds": (
        USERS,
        ITEMS,
        changed(SHOPS, time=MILLISECONDS),
    ),
    "user.csv, line 2, column 'age': 'old'": (changed(USERS, age=lambda _: "old"), ITEMS, SHOPS),
    "both .*user.csv and .*item.csv have the column 'age'": (
        USERS,
        changed(ITEMS, age=lambda _: 1),
        SHOPS,
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_side_table_that_cannot_be_joined_is_refused_with_examples(tmp_path, message):
    events = changed(events_of_day(0, 10), time=SECONDS)
    with pytest.raises(JobError, match=message):
        api.prepare(log_job(tmp_path, events, sides=REFUSED[message]))


def test_groups_that_are_too_large_or_span_the_split_are_refused(tmp_path, monkeypatch):
    by_time = {"data.group": "user", "data.split": {"column": "time", "valid_from": 80}}
    with pytest.raises(JobError, match=r"groups of 'user' reach across data\.split"):
        api.prepare(log_job(tmp_path, events_of_day(0), by_time))
    monkeypatch.setattr(steps, "MAX_GROUP_ROWS", 5)
    with pytest.raises(JobError, match=r"rows have the 'shop' 's\d'; the limit is 5"):
        api.prepare(log_job(tmp_path, None, {"data.group": "shop"}))


def test_a_built_history_is_not_read_from_the_log(tmp_path):
    with pytest.raises(JobError, match=r"'history' is built, but .* has a column 'history'"):
        api.prepare(log_job(tmp_path, changed(events_of_day(0, 10), history=lambda _: "1|2")))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.time": None}, "'history' is built, which needs data.time"),
        ({"train.loss": "softmax"}, "softmax needs data.group"),
        ({"validation.metric": "ndcg@5"}, "ndcg@5 needs data.group"),
        ({"data.split": {"last_of": "user", "valid": 1.5}}, "a whole number of events"),
        ({"data.split.valid": 1}, "leave no rows to train on"),
    ],
)
def test_a_key_that_lacks_another_is_refused(tmp_path, changes, message):
    with pytest.raises(JobError, match=message):
        log_job(tmp_path, [MATCHING], changes)

"""Scores by ids, against those of the wide rows."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import ctrdist
from ctrdist import Predictor, api
from ctrdist.errors import JobError
from ctrdist.prepare.joining import parts
from tests.jobs import logged
from tests.logs import ITEMS, SHOPS, USERS, events_of_day, log_job, wide

LOG = events_of_day(0)
IDS = [{"user": f"u{i % 34}", "item": i % 21, "shop": f"s{i % 4}"} for i in range(60)]


def given_whole(predictor, rows):
    """The scores of wide rows. Their side tables can't be found, so nothing is filled in."""
    unfilled = Predictor(predictor._bundle)
    unfilled.filler.tables = []
    return unfilled.predict([dict.fromkeys(predictor.columns.wanted) | row for row in rows])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    changes = {"data.split.valid": 0.2, "data.group": "request", "model.sequence": "din"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", 2**16)
        api.train(log_job(folder, LOG, changes))
    api.export(folder / "run", folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def predictor(folder):
    predictor = Predictor(folder / "bundle")
    assert max(len(table.parts) for table in predictor.filler.tables) > 1
    return predictor


def test_ids_are_enough_through_every_door(folder, predictor, tmp_path):
    expected = pytest.approx(given_whole(predictor, wide(IDS, LOG)), abs=1e-6)
    assert predictor.predict(IDS) == expected
    assert predictor.predict(pd.DataFrame(IDS)) == expected
    assert [predictor.predict(row)[0] for row in IDS] == expected
    pd.DataFrame(IDS).to_csv(tmp_path / "ids.csv", index=False)
    for number, rows in enumerate([tmp_path / "ids.csv", IDS]):
        api.predict(folder / "bundle", rows, tmp_path / f"{number}.csv", keep="item")
        assert pd.read_csv(tmp_path / f"{number}.csv").score.to_numpy() == expected
    assert (
        pickle.loads(pickle.dumps(ctrdist.load(folder / "run"))).predictor.predict(IDS) == expected
    )
    with pytest.raises(JobError, match="no column 'shop'"):
        predictor.predict({"user": "u1", "item": 3})


@pytest.mark.parametrize(
    "shared",
    [{"user": "u3"}, {"user": "u3", "time": 50}, {"time": 5}, {"user": "u3", "history": [4, 19]}],
    ids=str,
)
def test_shared_values_give_what_they_give_in_each_row(predictor, shared):
    rows = [{name: row[name] for name in row if name not in shared} for row in IDS]
    rows[0] = rows[0] | {"age": 70}
    expected = predictor.predict([row | shared for row in rows])
    assert predictor.predict(rows, shared) == pytest.approx(expected, abs=1e-6)
    assert predictor.predict(rows[1:], shared) == pytest.approx(expected[1:], abs=1e-6)


def test_a_value_in_the_request_wins(predictor):
    own = [{"age": 3}, {"tags": ["t1"]}, {"history": [], "categories": []}, {"age": None}, {}]
    rows = [ids | values for ids, values in zip(IDS, own, strict=False)]
    expected = wide([{k: v for k, v in row.items() if v is not None} for row in rows], LOG)
    assert predictor.predict(rows) == pytest.approx(given_whole(predictor, expected), abs=1e-6)


def test_a_history_in_the_request_gets_its_items_columns_beside_it(predictor):
    row = IDS[1] | {"history": "4|19|5"}
    (expected,) = wide([row | {"categories": ["c1", None, "c2"]}], LOG)
    assert predictor.predict(row) == pytest.approx(given_whole(predictor, [expected]), abs=1e-6)


def test_a_row_with_a_time_sees_nothing_from_then_on(folder, predictor):
    rows = [event for event in LOG if event["time"] == 99]
    assert predictor.predict(rows) == pytest.approx(
        given_whole(predictor, wide(rows, LOG)), abs=1e-6
    )
    with pytest.raises(JobError, match="'soon' is not a time"):
        predictor.predict(IDS[0] | {"time": "soon"})


def test_the_held_out_files_give_the_runs_own_metrics(folder):
    valid = logged(ctrdist.load(folder / "run").job)[-1]["valid"]
    evaluated = api.evaluate(folder / "bundle", folder / "run/held_out/valid-*")
    for name in ("logloss", "ndcg@10", "mrr", "ranked_groups"):
        assert evaluated[name] == pytest.approx(valid[name], abs=1e-5)


def test_an_update_carries_histories_on_and_a_delta_their_changes(folder, tmp_path):
    first = shutil.copytree(
        folder / "run", tmp_path / "1", ignore=shutil.ignore_patterns("prepared")
    )
    day = [event for event in events_of_day(1) if event["user"] < "u2"]
    items = [ITEMS[0] | {"tags": "t5"}, *ITEMS[1:], {"item": 19, "category": None, "tags": "t3"}]
    model = ctrdist.load(first).update(
        pd.DataFrame(day), run_dir=tmp_path / "2", accept=True, join={"item": items}
    )
    held_out = pd.read_parquet(tmp_path / "2/held_out")
    rows = [IDS[0] | {"time": int(row.time), "user": row.user} for row in held_out.itertuples()]
    assert list(map(list, held_out.history)) == [row["history"] for row in wide(rows, LOG + day)]

    model.export(tmp_path / "whole")
    model.export(tmp_path / "delta", since=folder / "bundle")
    api.patch(folder / "bundle", tmp_path / "delta", tmp_path / "patched")
    predictor = Predictor(tmp_path / "patched")
    assert predictor.manifest.files == Predictor(tmp_path / "whole").manifest.files
    expected = given_whole(predictor, wide(IDS, LOG + day, (USERS, items, SHOPS)))
    assert predictor.predict(IDS) == pytest.approx(expected, abs=1e-6)
    users = "side-000-00000.safetensors"
    assert (tmp_path / "delta" / users).stat().st_size < (
        tmp_path / "whole" / users
    ).stat().st_size / 2

    shutil.rmtree(first)  # the next update has the frame of items from this one
    newer = model.update(pd.DataFrame(events_of_day(2)), accept=True)
    assert newer.predictor.filler.tables[1].spec == predictor.filler.tables[1].spec


def test_validation_files_that_come_again_in_an_update_count_once(tmp_path):
    day = events_of_day(1)
    pd.DataFrame(day).to_csv(tmp_path / "day.csv", index=False)
    api.train(log_job(tmp_path, LOG, {"data.valid": str(tmp_path / "day.csv")}))
    api.update(tmp_path / "run", tmp_path / "day.csv", tmp_path / "next")
    for run in ("run", "next"):
        predictor = ctrdist.load(tmp_path / run).predictor
        expected = given_whole(predictor, wide(IDS, LOG + day))
        assert predictor.predict(IDS) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(JobError, match="the very rows"):
        api.update(tmp_path / "next", tmp_path / "day.csv", tmp_path / "again")
    with pytest.raises(JobError, match="has trained on rows"):
        api.export(tmp_path / "run", tmp_path / "bundle", calibrate=pd.DataFrame(LOG))


def test_fit_suggests_features_of_side_tables_and_a_history_whatever_their_types():
    random = np.random.default_rng(0)
    log = pd.DataFrame(events_of_day(0)).drop(columns=["request", "shop"])
    log["time"] = pd.to_datetime(log.time, unit="h", origin="2024-01-01", utc=True)
    raw_ids = {f"u{i}": bytes([200 + i] * (15 + i % 2)) for i in range(32)}
    log["user"] = log.user.map(raw_ids)
    users = pd.DataFrame(USERS).assign(user=lambda rows: rows.user.map(raw_ids))
    items = pd.DataFrame(ITEMS).assign(item=lambda rows: rows.item.astype(float))
    items["image"] = list(random.normal(size=(len(items), 5)).astype(np.float32))
    job = {"train": {"epochs": 1}}
    model = ctrdist.fit(log, label="click", join={"user": users, "item": items}, job=job)
    assert {"age", "category", "image", "history"} < set(model.job.features)
    ids = log[["user", "item"]]
    whole = ids.merge(users, how="left").merge(items, how="left")
    assert model.predictor.predict(ids) == pytest.approx(model.predictor.predict(whole), abs=1e-6)
    assert model.predictor.drift.shares()["age"].missing < 0.1

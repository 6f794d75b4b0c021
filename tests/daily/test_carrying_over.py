"""What an update takes from the job and the rows of the run before it."""

import shutil

import numpy as np
import pandas as pd
import pytest

import ctrdist
from ctrdist import JobError, api
from tests.daily.days import ROWS, first_run, rows_of_day, update, write

STILL = "train.lr=0", "tables.lr=0"
LATER = rows_of_day(9, 10_000)


def auc(run):
    return ctrdist.load(run).evaluate(LATER)["auc"]


def test_every_row_is_trained_on_once_by_the_next_update(first, tmp_path):
    held_out = ctrdist.load(first).metrics["valid"]["rows"]
    second = update(first, rows_of_day(2), tmp_path / "2")
    assert second["rows_trained"] == held_out + ROWS - second["valid"]["rows"]
    shutil.rmtree(tmp_path / "2/run/prepared")
    (tmp_path / "2/rows.parquet").unlink()
    third = update(tmp_path / "2/run", rows_of_day(3), tmp_path / "3")
    assert third["rows_trained"] == second["valid"]["rows"] + ROWS - third["valid"]["rows"]
    assert auc(first) < auc(tmp_path / "2/run") < auc(tmp_path / "3/run")


def test_after_a_split_by_time_an_update_makes_one_pass_and_a_better_model(tmp_path):
    days = pd.concat([rows_of_day(1), rows_of_day(2, 1000)])
    split = {"column": "time", "valid_from": int(rows_of_day(2).time.min())}
    ctrdist.fit(days, label="click", job={"data": {"split": split}}, run_dir=tmp_path / "first")
    result = update(tmp_path / "first", rows_of_day(3), tmp_path)
    assert result["rows_trained"] + result["valid"]["rows"] == 1000 + ROWS
    assert auc(tmp_path / "run") > auc(tmp_path / "first")


def test_a_chain_from_frames_validates_on_new_rows_and_outlives_its_first_run(tmp_path):
    held_out = {"valid": rows_of_day(2), "test": rows_of_day(8, 200)}
    ctrdist.fit(rows_of_day(1), label="click", **held_out, run_dir=tmp_path / "first")
    result = update(tmp_path / "first", rows_of_day(2), tmp_path / "2")
    assert result["rows_trained"] + result["valid"]["rows"] == ROWS
    assert result["valid"]["auc"] == pytest.approx(auc(tmp_path / "2/run"), abs=0.06)
    assert auc(tmp_path / "2/run") > auc(tmp_path / "first")
    shutil.rmtree(tmp_path / "first")
    assert api.update(tmp_path / "first", tmp_path / "2/rows.parquet", tmp_path / "2/run") == result
    assert update(tmp_path / "2/run", rows_of_day(3), tmp_path / "3")["accepted"] == []


def test_another_share_of_negatives_shifts_no_score(first, tmp_path):
    result = update(first, rows_of_day(2), tmp_path, "data.keep_negatives=0.1", *STILL)
    old = ctrdist.load(first)
    assert result["before"]["logloss"] == pytest.approx(old.evaluate(rows_of_day(2))["logloss"])
    assert ctrdist.load(tmp_path / "run").predict(LATER) == pytest.approx(
        old.predict(LATER), abs=1e-5
    )
    keys = f"train.warm_start={first}", "data.keep_negatives=0.1", "train.epochs=1", *STILL
    api.train(first.parents[1] / "job.yaml", f"run_dir={tmp_path}/warm", *keys)
    assert ctrdist.load(tmp_path / "warm").predict(LATER) == pytest.approx(
        old.predict(LATER), abs=1e-5
    )


def test_a_delta_keeps_the_calibration(first, tmp_path):
    def thinned(rows):  # a log that has lost two of three negatives
        return rows[(rows.click == 1) | (np.arange(len(rows)) % 3 == 0)]

    run = first_run(tmp_path, rows=thinned(rows_of_day(1, 6000)))
    api.export(
        run, tmp_path / "base", calibrate=write(tmp_path / "traffic.parquet", rows_of_day(8))
    )
    update(run, thinned(rows_of_day(2, 6000)), tmp_path)
    api.export(tmp_path / "run", tmp_path / "delta", since=tmp_path / "base")
    api.patch(tmp_path / "base", tmp_path / "delta", tmp_path / "patched")
    assert ctrdist.load(tmp_path / "run").evaluate(LATER)["calibration"] > 1.4
    assert ctrdist.load(tmp_path / "patched").evaluate(LATER)["calibration"] == pytest.approx(
        1, abs=0.1
    )
    with pytest.raises(JobError, match="is no update of its model"):
        api.export(first, tmp_path / "unrelated", since=tmp_path / "base")


def test_calibrating_on_trained_rows_is_refused_but_not_on_held_out_ones(first, tmp_path):
    update(first, rows_of_day(2), tmp_path)
    rows_of_day(1)[:500].to_csv(tmp_path / "old.csv", index=False)
    for trained in ("rows.parquet", "old.csv"):
        with pytest.raises(JobError, match="has trained on rows of"):
            api.export(tmp_path / "run", tmp_path / "bundle", calibrate=tmp_path / trained)
    assert api.export(tmp_path / "run", tmp_path / "bundle", calibrate=tmp_path / "run/held_out")


def test_a_new_user_does_not_get_an_expired_ones_crosses(tmp_path):
    def day(fan, seed):
        rows = pd.DataFrame({"user": ["steady", fan] * 200, "ad": ["a", "a", "b", "b"] * 100})
        clicks = np.random.default_rng(seed).random(400) < np.where(rows.user == "fan", 0.95, 0.3)
        return rows.assign(click=clicks.astype(int))

    cross = {"kind": "cross", "columns": ["user", "ad"], "hash_size": 10_000}
    features = {"user": {"expire_after": 1}, "ad": {}, "pair": cross}
    job = {"features": features, "model": {"name": "lr"}, "tables": {"lr": 0.5}}
    old = ctrdist.fit(day("fan", 0), label="click", job=job, run_dir=tmp_path / "first")
    update(old.path, day("steady", 1), tmp_path / "2", *STILL, accept=True)
    result = update(tmp_path / "2/run", day("newcomer", 2), tmp_path / "3", *STILL, accept=True)
    assert result["ids"]["user"] == {"gained": 1, "lost": 1, "held": 2, "rows": 4}
    model, rows = (
        ctrdist.load(tmp_path / "3/run"),
        [{"user": u, "ad": "a"} for u in ("newcomer", "steady")],
    )
    newcomer, steady = model.predictor.predict(rows)
    assert newcomer == pytest.approx(old.predictor.predict({"user": None, "ad": "a"})[0], abs=0.03)
    assert steady == pytest.approx(old.predictor.predict(rows[1])[0])
    assert model.predictor.predict(pd.DataFrame(rows)) == pytest.approx([newcomer, steady])


@pytest.mark.parametrize("feature", ["item", "price"])
def test_a_feature_whose_column_is_gone_can_be_dropped(first, tmp_path, feature):
    def day(number):
        return rows_of_day(number).drop(columns=feature)

    with pytest.raises(JobError, match=f"no column '{feature}'"):
        update(first, day(2), tmp_path / "2")
    update(first, day(2), tmp_path / "2", f"features.{feature}=null")
    assert update(tmp_path / "2/run", day(3), tmp_path / "3")["accepted"] == []
    model = ctrdist.load(tmp_path / "3/run")
    without = LATER.drop(columns=feature)
    assert model.evaluate(without)["calibration"] == pytest.approx(1, abs=0.15)
    assert model.evaluate(without)["auc"] > 0.62
    for rows in (LATER[:20], LATER[:20].to_dict("records"), without[:20].to_dict("records")):
        assert model.predictor.predict(rows) == pytest.approx(model.predict(without)[:20], abs=1e-6)


def test_a_drop_names_a_feature_and_is_undone_by_adding_it(first, tmp_path):
    with pytest.raises(JobError, match="no 'devise' to drop; did you mean 'device'"):
        update(first, rows_of_day(2), tmp_path / "2", "features.devise=null")
    update(first, rows_of_day(2), tmp_path / "2", "features.device=null")
    update(tmp_path / "2/run", rows_of_day(3), tmp_path / "3", "features.device={}")
    assert "device" in ctrdist.load(tmp_path / "3/run").predictor.encoder.columns


def test_a_dropped_feature_does_not_excuse_broken_labels(first, tmp_path):
    day = rows_of_day(2).drop(columns="price")
    with pytest.raises(JobError, match="AUC on 'click'"):
        update(first, day.assign(click=np.roll(day.click, 1)), tmp_path, "features.price=null")


def test_a_sequence_can_be_added_beside_an_added_one(tmp_path):
    def day(number):
        return rows_of_day(number, 500).assign(items="i1|i2", users="u1|u2")

    run = first_run(tmp_path, "model.sequence=din", "train.epochs=1", rows=rows_of_day(1, 500))
    items = "features.items={kind: sequence, target: item}"
    users = "features.users={kind: sequence, target: user, beside: items}"
    assert update(run, day(2), tmp_path / "both", items, users)["rows_trained"]
    update(run, day(2), tmp_path / "2", items)
    result = update(tmp_path / "2/run", day(3), tmp_path / "3", users)
    expected = ctrdist.load(tmp_path / "2/run").evaluate(day(3))["logloss"]
    assert result["before"]["logloss"] == pytest.approx(expected, abs=1e-5)

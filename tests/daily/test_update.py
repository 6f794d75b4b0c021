import json
import os
import shutil
import signal
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import ctrdist
from ctrdist import api, storage
from ctrdist.checkpoint.load import use_outcome
from ctrdist.daily.job import update_job
from ctrdist.errors import JobError
from ctrdist.features.hashing import text_keys
from ctrdist.features.vocabulary import UNSEEN, Vocabulary
from ctrdist.formats.frames import as_array
from ctrdist.loading.batch import read_ahead
from ctrdist.prepare import counting
from tests.jobs import (
    assert_same,
    launch_of,
    make_job,
    make_rows,
    notes_of,
    tensors_of,
    train,
    write_csv,
)
from tests.ranks import TWO, RankDied
from tests.train.oracle import first_table

STILL = ["train.lr=0", "tables.lr=0"]
CROSS = {"features.pair": {"kind": "cross", "columns": ["user", "age"], "hash_size": 40}}


def day(folder, number, users=None, count=200):
    """Rows in which half of the users, or these, are new. Also has columns that no job reads."""
    rows = make_rows(count if users is None else len(users), seed=100 + number)
    for i, row in enumerate(rows):
        row["user"] = users[i] if users else row["user"] + f"-{number}" * (i % 2)
        row |= {"hint": "ab"[row["label"]], "size": i % 7, "seen": "u1|u2", "image": f"{i % 3}|1"}
    return write_csv(folder / f"day_{number}.csv", rows)


def updated(run, data, name, *overrides, world=1, **options):
    job = update_job(str(run), [data], str(Path(run).parent / name), overrides)
    return job, train(job, world, **options)


def rows_of(run, values, table="user"):
    fitted = use_outcome(str(run), lambda c: c.encoder(c.origin.job), print).fitted
    return Vocabulary.of(fitted, table).ids(text_keys(as_array(values, ""))).tolist()


def scores(run, rows):
    return ctrdist.load(run).predictor.predict(rows)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "tables",
    [
        {"sharding": "row_wise", "l2": 0.5, "initial_sum": 1},
        {"sharding": "column_wise", "optimizer": "adagrad"},
        {"replicate_up_to": 20},
    ],
    ids=["row_wise", "column_wise", "outgrows replication"],
)
def test_growing_from_two_workers_onto_three_keeps_every_old_id(tmp_path, tables):
    train(first := make_job(tmp_path, CROSS | {"tables": tables}), 2)
    untouched, data = contents(first.run_dir), day(tmp_path, 1)
    job, result = updated(first.run_dir, data, "new", *STILL, world=3)
    assert contents(first.run_dir) == untouched
    assert result["ids"]["user"] == {"gained": 12, "lost": 0, "held": 24, "rows": 26}
    old_rows = tmp_path / "train.csv"
    assert np.array_equal(scores(job.run_dir, old_rows), scores(first.run_dir, old_rows))
    assert len(set(rows_of(job.run_dir, [f"u{i}-1" for i in range(12)])) - {UNSEEN}) == 12
    expected = api.evaluate(first.run_dir, data)
    for metric in ("rows", "auc", "logloss"):
        assert result["before"][metric] == pytest.approx(expected[metric], abs=1e-5)


def test_before_covers_all_new_rows_whatever_is_held_out_or_dropped(tmp_path):
    data = {"valid": None, "split": {"valid": 0.2}, "keep_negatives": 0.5}
    train(first := make_job(tmp_path, {"data": data}))
    _, result = updated(first.run_dir, new := day(tmp_path, 1), "new")
    assert result["before"]["rows"] == 200 > result["rows_trained"] + result["valid"]["rows"]
    assert result["before"]["logloss"] == pytest.approx(api.evaluate(first.run_dir, new)["logloss"])


def test_a_row_that_is_used_again_starts_fresh_and_others_keep_their_state(tmp_path):
    changes = {
        "features.user.expire_after": 1,
        "tables": {"initial_sum": 1, "sharding": "row_wise"},
    }
    train(first := make_job(tmp_path, changes), TWO)
    data = day(tmp_path, 1, ["u0", "u1", "newcomer"] * 10)
    job = update_job(first.run_dir, [data], str(tmp_path / "new"), [])

    def without_gradients(reading):
        return (b._replace(weights=np.zeros(len(b.labels), "f")) for b in read_ahead(reading))

    result = train(job, TWO, without_gradients)
    assert result["ids"]["user"] == {"gained": 1, "lost": 10, "held": 3, "rows": 14}
    *kept, reused, gone = rows_of(job.run_dir, ["u0", "u1", "newcomer", "u2"])
    assert kept == rows_of(first.run_dir, ["u0", "u1"]) and gone == UNSEEN
    old, new = tensors_of(first.run_dir), tensors_of(job.run_dir)
    weights, sums = "tables/user", "optimizer/rowwise_adagrad.moment1/tables/user"
    assert all(torch.equal(new[name][kept], old[name][kept]) for name in (weights, sums))
    assert torch.equal(new[weights][reused], first_table(job, "user", 14, 7)[reused])
    assert new[sums][reused] == pytest.approx(7 / 8 / 32**2) != old[sums][reused]


def test_thirty_days_match_a_plain_count_and_the_table_levels_off(tmp_path, monkeypatch):
    monkeypatch.setattr(counting, "FAN_IN", 2)
    monkeypatch.setattr(counting, "MAX_ENTRIES", 150)
    random, features = np.random.default_rng(0), {"user": {"min_count": 3, "expire_after": 2}}
    counts, last_seen, sizes, run = Counter(), {}, [], None
    for number in range(30):
        users = [f"u{i}" for i in random.integers(10 * number, 10 * number + 60, 70)]
        data = day(tmp_path, number, users)
        if run:
            result = api.update(run, data, tmp_path / f"run_{number}")
            shutil.rmtree(run)
            sizes.append(result["ids"]["user"]["rows"])
        else:
            changes = {"features": features, "data": {"train": data, "valid": None}}
            api.train(make_job(tmp_path, changes | {"model.name": "lr"}, run="run_0"))
        shutil.rmtree((run := tmp_path / f"run_{number}") / "prepared")
        counts.update(users)
        last_seen |= dict.fromkeys(users, number)
        counts = Counter({user: n for user, n in counts.items() if number - last_seen[user] < 2})
        rows = dict(zip(last_seen, rows_of(run, list(last_seen)), strict=True))
        held = {user: row for user, row in rows.items() if row != UNSEEN}
        assert set(held) == {user for user, n in counts.items() if n >= 3}
        assert len(set(held.values())) == len(held)
    assert sizes[-1] <= 1.2 * sizes[9] < len(last_seen) / 4
    assert len(json.loads((run / "updates.json").read_text())["runs"]) == 30


def test_a_killed_update_ends_as_an_unbroken_one(tmp_path):
    tables = {"l2": 0.5, "forget": 0.1, "initial_sum": 1}
    train(first := make_job(tmp_path, {"tables": tables, "checkpoint.every_steps": 2}), TWO)
    whole, expected = updated(first.run_dir, data := day(tmp_path, 1), "whole", world=TWO)

    def dying(reading):
        for step, batch in enumerate(read_ahead(reading)):
            if step == 5:  # the feed is two steps ahead
                while not storage.exists(
                    f"{tmp_path}/killed/checkpoints/step-000000002/manifest.json"
                ):
                    pass
                os.kill(os.getpid(), signal.SIGKILL)
            yield batch

    with pytest.raises(RankDied):
        updated(first.run_dir, data, "killed", world=TWO, stream=dying)
    job, result = updated(first.run_dir, data, "killed", world=TWO)
    assert "Resuming from step" in notes_of(job)
    assert_same(tensors_of(job.run_dir), tensors_of(whole.run_dir))
    assert (result["before"], result["ids"]) == (expected["before"], expected["ids"])


ADDED = [
    "features.hint={}",
    "features.size={kind: numeric, scale: standard}",
    "features.seen={kind: sequence, target: user}",
    "features.image={kind: vector}",
    "features.wide={columns: hint, dim: 3, hash_size: 9}",
    "features.place={columns: size, train_only: true}",
    "features.both={kind: cross, columns: [user, hint], hash_size: 30}",
]


@pytest.mark.parametrize("model", ["deepfm", "lr", "dcnv2", "autoint"])
def test_added_features_start_with_no_effect_and_then_learn(tmp_path, model):
    first = make_job(tmp_path, CROSS | {"model.name": model, "data.valid": None})
    api.train(first)
    rows = pd.read_csv(data := day(tmp_path, 1, count=1000))
    result = api.update(first.run_dir, data, tmp_path / "still", *ADDED, *STILL)
    assert result["before"]["auc"] == pytest.approx(
        api.evaluate(first.run_dir, data)["auc"], abs=1e-4
    )
    old = rows[~rows.user.str.contains("-")]
    assert scores(tmp_path / "still", old) == pytest.approx(scores(first.run_dir, old), abs=1e-6)
    api.update(first.run_dir, data, tmp_path / "hinted", ADDED[0])
    result = api.update(tmp_path / "hinted", day(tmp_path, 2), tmp_path / "more", *ADDED[1:])
    assert result["before"]["auc"] > 0.98  # the hint gives the label away


def test_the_command_warns_of_files_that_were_trained_on(tmp_path, command):
    api.train(first := make_job(tmp_path))
    one, two = day(tmp_path / "date=1", 1), day(tmp_path, 2)
    status, printed = command("update", first.run_dir, one, tmp_path / "a", "train.epochs=2")
    assert status == 0 and "Warning" not in printed
    assert (
        "in 12 steps" in printed and "user: 12 ids gained" in printed and "before: AUC" in printed
    )
    copy = shutil.copy(one, tmp_path / "copy.csv")
    _, printed = command(
        "update", tmp_path / "a", copy, two, tmp_path / "train.csv", tmp_path / "b"
    )
    assert f"{tmp_path}/a has already trained on {copy}." in printed
    assert f"{first.run_dir} has already trained on {tmp_path}/train.csv." in printed
    assert (
        "already finished"
        in command("update", first.run_dir, one, tmp_path / "a", "train.epochs=2")[1]
    )


@pytest.mark.parametrize(
    ("new_run", "override", "message"),
    [
        ("run", "train.epochs=1", "never changes"),
        ("run/inside", "train.epochs=1", "never changes"),
        ("new", "model.dim=8", "model.dim was 6 and is now 8"),
        ("new", "features.tags.pooling=sum", "another model"),
        ("new", "features.item.hash_size=50", "hash_size was 23"),
        ("new", "model.mlp.dropout=0.1", "turned on or off"),
        ("new", "trian.epochs=2", "unknown key"),
    ],
)
def test_a_wrong_update_is_refused(trained, tmp_path, command, new_run, override, message):
    run = shutil.copytree(trained / "run", tmp_path / "run")
    before = contents(run)
    status, printed = command("update", run, day(tmp_path, 1), tmp_path / new_run, override)
    assert status == 2 and message in printed and contents(run) == before


def test_an_unfinished_run_is_refused_but_its_checkpoint_is_not(trained, tmp_path):
    (shutil.copytree(trained / "run", tmp_path / "run") / "result.json").unlink()
    with pytest.raises(JobError, match="not finished") as refusal:
        api.update(tmp_path / "run", data := day(tmp_path, 1), tmp_path / "new")
    checkpoint = str(refusal.value).rpartition(" ")[2]
    assert api.update(checkpoint, data, tmp_path / "new")["before"]["rows"] == 200


def test_a_chain_runs_in_a_far_store(tmp_path, far_store):
    api.train(make_job(tmp_path, {"run_dir": "s3://far/a", "features.user.min_count": 2}))
    api.update("s3://far/a", day(tmp_path, 1, ["u1", "new"]), "s3://far/b")
    result = api.update("s3://far/b", day(tmp_path, 2, ["u2", "new", "other"]), "s3://far/c")
    assert result["ids"]["user"]["gained"] == 1


def test_a_warm_start_warns_when_many_ids_are_unseen(trained, tmp_path, capsys):
    changes = CROSS | {"data.train": day(tmp_path, 1), "train.warm_start": str(trained / "run")}
    changes["features.user_age"] = changes.pop("features.pair") | {"hash_size": 50}
    launch_of(make_job(tmp_path, changes))
    assert "50% of the values of 'user' are unseen" in capsys.readouterr().out

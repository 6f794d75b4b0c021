"""Retrieval's rows, negatives, loss and exact metrics, on any number of workers."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ctrdist
from ctrdist import JobError, api
from ctrdist.loading.batch import read_ahead
from ctrdist.metrics import places
from ctrdist.objectives.retrieval import Candidates, sampled_softmax_losses
from ctrdist.prepare.joining import parts
from ctrdist.resume.settings import settled
from ctrdist.train import exact
from tests.checkpoint.test_resume import EXACT, train_until_killed
from tests.events import ITEM_COUNT, ITEMS, MODELS, event_job, walks
from tests.jobs import assert_same, fed, launch_of, logged, tensors_of, train
from tests.logs import joined_rows
from tests.ranks import TWO
from tests.train.test_compiled import both

SGD = {"train.optimizer": "sgd", "train.lr": 0.01, "tables.optimizer": "sgd", "tables.lr": 0.01}
SGD |= {"model.init_std": 0.5}


def test_the_loss_follows_its_formula():
    torch.manual_seed(0)
    users, items = (torch.randn(n, 3, dtype=torch.float64, requires_grad=True) for n in (5, 7))
    chosen, chances = torch.tensor([0, 6, 3, 3, 4]), torch.rand(4, dtype=torch.float64)
    loss = sampled_softmax_losses(users, items, Candidates(None, chosen, chances.log())).sum()
    expected = 0
    for user, own in zip(users, chosen, strict=True):
        others = sum((user @ items[j]).exp() / chances[j] for j in range(4) if j != own)
        expected += ((user @ items[own]).exp() + others).log() - user @ items[own]
    assert_same(loss, expected, 1e-9)
    assert_same(*(torch.autograd.grad(x, [users, items]) for x in (loss, expected)), 1e-9)


def test_each_item_is_a_negative_as_often_as_its_correction_says(tmp_path):
    events = pd.concat([walks(users=200, items=30), walks(1, users=200, items=6)])
    launch = launch_of(event_job(tmp_path, {"train.epochs": 6}, events=events))
    sums = pd.Series(0.0, range(launch.layout.tables["genre"]))
    (genre,) = launch.layout.field_lookups["genre"]
    for batch in read_ahead(launch.reading(0, 1, range(launch.steps))):
        chances = np.exp(batch.candidates.log_chances)
        sums += np.bincount(batch.item_lookups[genre].ids[: len(chances)], 1 / chances, len(sums))
    assert list(sums[2:] / launch.steps) == pytest.approx([10, 10, 10], rel=0.06)


@settings(max_examples=8)
@given(st.lists(st.tuples(*map(st.integers, (0, 0, 0), (2, 9, 3))), min_size=25, max_size=40))
def test_windows_and_seen_items_equal_a_double_loop(events):
    frame = pd.DataFrame(events, columns=["user", "item", "time"])
    changes = {"model.name": "hstu", "data.split": {"last_of": None, "valid": 0.2}}
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(parts, "PART_BYTES", 3000)
        rows = joined_rows(settled(event_job(Path(folder), changes, events=frame)).job)
    in_order = frame.sort_values("time", kind="stable").astype(str)
    expected = [
        (user, list(items[:i]), item)
        for user, items in in_order.groupby("user").item
        for i, item in enumerate(items)
    ]
    held_out = [row for row in rows if row["split"]]
    assert all(row["history"] == row["seen_items"][-4:] for row in held_out)
    for row in held_out:
        expected.remove((row["user"], row["seen_items"], row["item"]))
    earlier = []
    for row in reversed([row for row in rows if not row["split"]]):
        # A row without a history is the event before the next row's, or its user's first.
        earlier = row["history"] or (earlier[:-1] if earlier[-1:] == [row["item"]] else [])
        alike = [x for x in expected if x[::2] == (row["user"], row["item"])]
        matches = [x for x in alike if x[1][len(x[1]) - len(earlier) :] == earlier]
        assert matches
    assert len(rows) == len(events)


@pytest.mark.parametrize("name", MODELS)
def test_any_workers_train_and_evaluate_alike_even_if_one_has_no_rows(tmp_path, name):
    changes = SGD | {"model.name": name, "train.batch_size": 4 if name == "two_tower" else 6}
    jobs = [event_job(tmp_path, changes, f"{n}", walks(users=12)) for n in (1, 2, 3)]
    order = launch_of(jobs[2]).order
    assert 2 * order.share(3) >= order.batch_size
    results = [train(job, world)["valid"] for world, job in enumerate(jobs, 1)]
    losses = [[line["loss"] for line in logged(job)] for job in jobs]
    for job, result, of_job in zip(jobs, results, losses, strict=True):
        assert of_job == pytest.approx(losses[0], abs=1e-4)
        assert_same(tensors_of(job.run_dir), tensors_of(jobs[0].run_dir), 1e-4)
        assert result["mrr"] == pytest.approx(results[0]["mrr"])
        assert result["popular"] == pytest.approx(results[0]["popular"])


def test_a_killed_run_ends_bit_for_bit(tmp_path):
    changes = {"model.name": "hstu", "model.dropout": 0.2, "checkpoint.every_steps": 4}
    killed, whole = (event_job(tmp_path, changes, run) for run in ("killed", "whole"))
    train_until_killed(killed, TWO, saved_step=4, more_steps=2)
    for job in (killed, whole):
        train(job, TWO)
    assert_same(tensors_of(killed.run_dir), tensors_of(whole.run_dir), EXACT)


def test_batches_of_any_shape_compile_once(tmp_path):
    def steps(trainer, reading):
        for number, batch in enumerate(fed(read_ahead(reading), trainer.tables)):
            if number < reading.order.steps - 1:
                trainer.step(batch, number, 32)
        state = {(s.name, s.row): s.tensor.cpu() for s in trainer.state()}
        return state, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    ((compiled, graphs), (eager, _)), *_ = both(
        tmp_path, SGD | {"model.name": "hstu"}, 1, steps, event_job
    )
    assert graphs == 1
    assert_same(compiled, eager, 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_metrics_are_those_of_the_recommended_lists(tmp_path, monkeypatch, name):
    monkeypatch.setattr(exact, "BLOCK_ITEMS", 7)
    monkeypatch.setattr(places, "_TILE_SCORES", 100)
    events = walks(longest=9)
    job = event_job(tmp_path, {"model.name": name, "validation.metric": "recall@5"}, events=events)
    valid = api.train(job)["valid"]
    model, rows = ctrdist.load(job.run_dir), pd.read_parquet(tmp_path / "run/held_out")
    lists = model.recommend(rows, top=ITEM_COUNT).items
    for items, seen in zip(lists, rows.seen_items, strict=True):
        assert sorted([*items, *seen]) == sorted(ITEMS.item.astype(str))
    ranks = 1 + np.array([items.index(item) for items, item in zip(lists, rows.item, strict=True)])
    expected = {
        "recall@5": ranks <= 5,
        "ndcg@5": (ranks <= 5) / np.log2(1 + ranks),
        "mrr": 1 / ranks,
    }
    for report in (valid, model.evaluate(rows, top=5)):
        assert {key: report[key] for key in expected} == pytest.approx(
            {key: values.mean() for key, values in expected.items()}, abs=0.004
        )

    counts = events.drop(events.groupby("user").tail(1).index).item.astype(str).value_counts()
    popular = []
    for items, item in zip(lists, rows.item, strict=True):
        others = counts.reindex(items, fill_value=0).drop(item)
        ahead = (others > counts.get(item, 0)).sum() + (others == counts.get(item, 0)).sum() / 2
        popular.append(1 / (1 + ahead))
    assert valid["popular"]["mrr"] == pytest.approx(np.mean(popular))


def test_an_item_that_its_user_has_had_is_not_found(tmp_path):
    events = walks(users=10)
    again = events.groupby("user").head(1).assign(time=99)
    valid = api.train(event_job(tmp_path, events=pd.concat([events, again])))["valid"]
    assert valid["rows"] == 10 and max(valid["mrr"], valid["popular"]["mrr"]) < 1e-9


def test_a_plan_reserves_memory_for_the_logits(tmp_path):
    small = event_job(tmp_path, {"model.name": "hstu", "train.batch_size": 4096})
    large = event_job(
        tmp_path, {"model.name": "hstu", "train.batch_size": 4096, "retrieval.sampled": 8200}
    )
    api.prepare(small)
    first, second = (api.plan(job, nodes=1, gpus_per_node=0).head_bytes for job in (small, large))
    assert 2 < (second - first) / (4 * 4096 * 8192) < 6


def test_an_attribute_in_the_log_goes_to_the_items_tower(tmp_path):
    events = walks().merge(ITEMS).assign(device=lambda rows: rows.index % 50 == 0)
    job = event_job(tmp_path, {"data.join": None, "features.device": {}}, events=events)
    assert settled(job).job.retrieval.item_features == ("genre",)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"task": "binary"}, "retrieval needs `task: retrieval`"),
        ({"retrieval": None}, "needs the columns retrieval.user"),
        ({"model": {"name": "deepfm"}}, "retrieval takes two_tower, sasrec, hstu"),
        ({"model.name": "hstu", "features.history": None}, "needs the user's events"),
        ({"retrieval.item": "film"}, "needs the item's id"),
        ({"retrieval.item_features": "genr"}, "did you mean 'genre'"),
        ({"data.group": "user"}, "data.group does not apply"),
        (
            {"features.both": {"kind": "cross", "columns": ["user", "genre"], "hash_size": 9}},
            "each tower sees only its own",
        ),
    ],
)
def test_a_wrong_job_is_refused(tmp_path, changes, cause):
    with pytest.raises(JobError, match=cause):
        api.train(event_job(tmp_path, changes))

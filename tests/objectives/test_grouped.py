"""Groups in shards, batches, losses and metrics."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import ndcg_score

import ctrdist
from ctrdist import api
from ctrdist.config.training import LOSSES
from ctrdist.loading.batch import read_ahead
from ctrdist.objectives.grouped import Grouping
from ctrdist.prepare.joining import joined
from ctrdist.prepare.shards import read_row_groups
from tests.jobs import assert_same, fed, launch_of, tensors_of, train
from tests.logs import events_of_day, log_job
from tests.train.test_compiled import both

GROUPED = {"data.group": "request", "data.split.valid": 0.3}


def softmax(z, y, w):
    total = sum(wj * zj.sigmoid() for zj, wj in zip(z, w, strict=True))
    rows = zip(z, y, w, strict=True)
    return sum(-wi * yi * (wi * zi.sigmoid() / total).log() for zi, yi, wi in rows if wi)


def pairwise(z, y, w):
    return sum(
        w[i] * y[i] * w[j] * (1 - y[j]) * (1 + (z[j] - z[i]).exp()).log() / (w.sum() - w[i])
        for i, j in itertools.permutations(range(len(z)), 2)
    )


def grouping(sizes):
    sizes = torch.tensor(sizes)
    return Grouping(
        (sizes.cumsum(0) - sizes).repeat_interleave(sizes), sizes.repeat_interleave(sizes)
    )


@pytest.mark.parametrize("formula", [softmax, pairwise])
def test_a_loss_follows_its_formula(formula):
    torch.manual_seed(0)
    sizes = [3, 1, 33, 5]
    logits = torch.randn(sum(sizes), dtype=torch.float64, requires_grad=True)
    labels, weights = torch.randint(3, (2, sum(sizes))).double() / 2
    weights[:4] = 1
    loss = LOSSES[formula.__name__](logits, labels, weights, grouping(sizes)).sum()
    parts = zip(*(x.split(sizes) for x in (logits, labels, weights)), strict=True)
    expected = sum(formula(*part) for part in parts)
    assert_same(loss, expected, 1e-9)
    assert_same(*(torch.autograd.grad(x, logits) for x in (loss, expected)), 1e-9)


@pytest.mark.parametrize("loss", ["softmax", "pairwise"])
def test_a_loss_is_least_at_the_true_probabilities(loss):
    rates = torch.tensor([0.05, 0.5, 0.9], dtype=torch.float64)
    logits = rates.logit().requires_grad_()
    expected = 0
    for labels in map(torch.tensor, itertools.product([0.0, 1.0], repeat=3)):
        chance = torch.where(labels > 0, rates, 1 - rates).prod()
        expected += chance * LOSSES[loss](logits, labels, torch.ones(3), grouping([3])).sum()
    assert torch.autograd.grad(expected, logits)[0].abs().max() < 1e-7


def scattered(requests=40):
    """Groups of two to four rows, which lie anywhere in the file."""
    random = np.random.default_rng(0)
    events = [
        e for i, e in enumerate(events_of_day(0, requests)) if i % 4 < 2 or random.random() < 0.6
    ]
    return [events[i] for i in random.permutation(len(events))]


@pytest.mark.parametrize("loss", ["softmax", "pairwise"])
def test_any_workers_train_and_rank_alike_even_if_one_has_no_rows(tmp_path, monkeypatch, loss):
    monkeypatch.setattr(joined, "PIECE_ROWS", 30)
    sgd = {"train.optimizer": "sgd", "train.lr": 0.1, "tables.optimizer": "sgd", "tables.lr": 0.3}
    changes = GROUPED | sgd | {"train.batch_size": 7, "validation.metric": "ndcg@2"}
    changes["data.prepared_dir"] = str(tmp_path / "prepared")
    jobs = [
        log_job(tmp_path, scattered(), changes | {"train.loss": loss}, f"{n}") for n in (1, 2, 3)
    ]
    assert launch_of(jobs[2]).order.batch_size == 2
    results = [train(job, world)["valid"] for world, job in enumerate(jobs, 1)]
    rows = pd.read_parquet(tmp_path / "1/held_out").astype({"click": int})
    rows["score"] = ctrdist.load(tmp_path / "1").predictor.predict(rows)
    groups = [group for _, group in rows.groupby("request") if group.click.any()]
    ndcg = np.mean([ndcg_score([group.click], [group.score], k=2) for group in groups])
    for job, result in zip(jobs, results, strict=True):
        assert_same(tensors_of(job.run_dir), tensors_of(jobs[0].run_dir), 1e-5)
        assert result["ndcg@2"] == pytest.approx(ndcg)
    train(pointwise := log_job(tmp_path, None, changes, "pointwise"))
    items = (tensors_of(job.run_dir)["tables/item"] for job in (jobs[0], pointwise))
    assert not torch.allclose(*items, atol=1e-3)


def test_a_group_is_whole_in_one_split_and_one_batch_and_stores_what_it_shares_once(tmp_path):
    events = scattered()
    launch = launch_of(log_job(tmp_path, events, GROUPED | {"train.batch_size": 16}))
    held_out = set(pd.read_parquet(tmp_path / "run/held_out").request)
    sizes = pd.DataFrame(events).groupby("request").size().drop(list(held_out))
    steps = range(launch.order.steps)
    batches = [batch for rank in (0, 1) for batch in read_ahead(launch.reading(rank, 2, steps))]
    assert sorted(np.concatenate([batch.group_sizes for batch in batches])) == sorted(sizes)
    shard = read_row_groups((uri, 0) for uri in launch.prepared.splits["train"].shards)
    columns = launch.layout.field_columns
    for name in [name for field in ("user", "age", "history") for name in columns[field].all]:
        assert {len(cells) for cells in shard[name].to_pylist()} == {1}


@pytest.mark.parametrize("sequence", ["mean", "din", "bst"])
def test_sharing_changes_no_gradient(tmp_path, sequence):
    """One batch has all the rows, with groups and without."""
    events = events_of_day(0, 30)
    events[1]["time"] += 50  # so its group shares no history
    changes = {"train.batch_size": len(events), "train.optimizer": "sgd", "train.lr": 1}
    changes |= {"model.sequence": sequence, "legacy": ["untrained_unseen"]}
    jobs = [
        log_job(tmp_path, events, changes | {"data.group": g}, f"{g}") for g in (None, "request")
    ]
    for job in jobs:
        train(job)
    assert_same(*(tensors_of(job.run_dir) for job in jobs), 1e-5)


def test_batches_of_any_number_of_rows_compile_once(tmp_path):
    def steps(trainer, reading):
        for number, batch in enumerate(fed(read_ahead(reading), trainer.tables)):
            trainer.step(batch, number, 24)
        state = {(s.name, s.row): s.tensor.cpu() for s in trainer.state()}
        return state, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    changes = {"data.group": "request", "train.loss": "softmax", "train.batch_size": 24}
    changes |= {"train.optimizer": "sgd", "model.name": "fm"}
    ((compiled, graphs), (eager, _)), *_ = both(
        tmp_path, changes, 1, steps, lambda folder, keys: log_job(folder, scattered(), keys)
    )
    assert graphs == 1
    assert_same(compiled, eager, 1e-4)


def test_compare_and_the_report_lead_with_ndcg(tmp_path):
    changes = GROUPED | {"validation.metric": "ndcg@10", "train.epochs": 2, "tables.lr": 0.3}
    api.train(log_job(tmp_path, events_of_day(0, 1500), changes, "good"))
    api.train(log_job(tmp_path, None, changes | {"train.lr": 0, "tables.lr": 0}, "untrained"))
    rows = pd.DataFrame(events_of_day(1, 1000))
    report = api.compare(tmp_path / "untrained", tmp_path / "good", rows)
    assert report["verdict"].startswith("B is better than A: its NDCG@10")
    rows["a"], rows["b"] = (
        ctrdist.load(tmp_path / run).predictor.predict(rows) for run in ("untrained", "good")
    )
    groups = [group for _, group in rows.groupby("request") if group.click.any()]
    gains = [ndcg_score([g.click], [g.b]) - ndcg_score([g.click], [g.a]) for g in groups]
    margin = 1.96 * np.std(gains, ddof=1) / math.sqrt(len(gains))
    expected = [np.mean(gains) - margin, np.mean(gains) + margin]
    assert report["ndcg@10"]["interval"] == pytest.approx(expected, abs=1e-4)
    api.report([tmp_path / "untrained", tmp_path / "good"], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "good is better than untrained: its NDCG@10" in page

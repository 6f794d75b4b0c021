"""Scores without a `train_only` feature are as high, on average, as they are with it."""

import numpy as np
import pytest
import torch

import ctrdist
from ctrdist.features.layout import CROSSES, TRAIN_ONLY, layout_of
from ctrdist.model import usual_offset
from ctrdist.model.network import Network
from tests.jobs import make_job

FEATURES = {"user": {}, "position": {"train_only": True}}
TASKS = {"click": {}, "buy": {"after": "click"}, "seconds": {"kind": "regression"}}


def test_a_steep_position_bias_leaves_the_scores_calibrated():
    random = np.random.default_rng(0)
    position, user = random.integers(10, size=(2, 60_000))
    rate = 0.3 / (1 + position) ** 1.5
    rows = {"label": random.random(len(rate)) < rate, "user": user, "position": position}
    job = {"features": FEATURES, "model": {"name": "lr"}, "tables": {"lr": 0.5}}
    job["train"] = {"batch_size": 512, "decay": "linear", "epochs": 1}
    scores = ctrdist.fit(rows, job=job).predict({"user": user})
    assert scores.mean() / rate.mean() == pytest.approx(1, abs=0.08)


def mean_scores(folder, changes, level, steps, batch_size, weighted=False):
    """Estimates the offset for a model that stands still. Returns each task's mean score with the
    usual offset and with the rows' own, over all the labelled rows."""
    job = make_job(folder, {"features": FEATURES, "model.name": "shared_bottom"} | changes)
    network, tasks = Network(job, layout_of(job), 0.5), len(job.all_tasks)
    network.head.forward = lambda fields: torch.zeros(len(fields.flat), tasks)
    network.requires_grad_(False).bias.zero_()
    torch.manual_seed(0)
    rows = 200_000
    position = torch.randint(10, (rows, 1)).float()
    offsets = (1 - 1.5 * position.log1p()).expand(rows, tasks)
    rest = level + torch.randn(rows, tasks) - 0.1 * position  # better items are shown higher
    weights = 1 / (1 + position[:, 0]) if weighted else torch.ones(rows)

    def inputs(chosen, offsets=offsets):
        vectors = {CROSSES: rest[chosen, None], TRAIN_ONLY: offsets[chosen, None]}
        return torch.zeros(len(chosen), 0), vectors | {"fields": torch.zeros(len(chosen), 1, 6)}

    truth = network.scores(network(*inputs(torch.arange(rows))))
    labels = (torch.rand(rows, tasks) < truth).float()
    if tasks > 1:
        labels[position[:, 0] > 4, -1] = torch.nan
    keep = job.data.keep_negatives
    kept = ((labels[:, 0] == 1) | (torch.rand(rows) < keep)).nonzero()[:, 0]
    network.bias -= np.log(keep)
    largest = usual_offset.largest_changes(job.all_tasks)
    for step in range(steps):
        chosen = kept[torch.randint(len(kept), (batch_size,))]
        dense, vectors = inputs(chosen)
        pooled = network.inputs.pool_histories(vectors, [])
        logits = network.separate_logits(dense, pooled)
        sums = network.usual_offset_sums(logits, pooled, labels[chosen], weights[chosen])
        network.usual_offset += usual_offset.change(sums, largest, step, 1)
    scores = network.scores(network.eval()(*inputs(torch.arange(rows))))
    counted = weights[:, None] * ~labels.isnan()
    return [((counted * x).sum(0) / counted.sum(0)).tolist() for x in (scores, truth)]


@pytest.mark.parametrize(
    ("changes", "level", "steps", "batch_size", "weighted"),
    [
        pytest.param({}, -9, 100, 1024, False, id="rare clicks"),
        pytest.param({}, 5, 100, 1024, False, id="rare misses"),
        pytest.param({}, -2, 4, 8192, False, id="a short run"),
        pytest.param({}, -2, 600, 64, False, id="small batches"),
        pytest.param({}, -2, 100, 1024, True, id="row weights"),
        pytest.param({"data.keep_negatives": 0.05}, -2, 100, 1024, False, id="keep_negatives"),
        pytest.param({"tasks": TASKS}, -1, 100, 2048, True, id="tasks"),
    ],
)
def test_the_estimate_keeps_the_mean_score(tmp_path, changes, level, steps, batch_size, weighted):
    found, expected = mean_scores(tmp_path, changes, level, steps, batch_size, weighted)
    assert found == pytest.approx(expected, rel=0.06)
    assert 1 - found[0] == pytest.approx(1 - expected[0], rel=0.06)


def test_a_batch_without_a_tasks_labels_leaves_its_offset_alone():
    sums = torch.tensor([[0.0, 1.0], [0.0, 4.0]])
    assert usual_offset.change(sums, torch.ones(2), 0, 1).tolist() == [0, 0.25]

"""Heads that do what no built-in head does: NaN in an embedding's gradient, and odd buffers."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ctrdist
from ctrdist.loading.batch import read_ahead
from tests.jobs import assert_same, make_job, make_rows, tensors_of, train, write_csv
from tests.ranks import TWO
from tests.train.test_step import stepped


class Distance(nn.Module):
    """The square root's gradient at 0 is NaN, and no parameter lies before it."""

    reads = ("vectors",)

    def __init__(self, model, shape):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, fields):
        return self.scale * (fields.vectors[:, 0] - fields.vectors[:, 1]).square().sum(1).sqrt()


@pytest.mark.parametrize("gpu_bytes", [None, 8 * 10**9], ids=["skipped", "masked"])
def test_an_embeddings_gradient_that_is_not_finite_skips_one_batch(tmp_path, gpu_bytes):
    rows = [row | {"other": f"other{row['item']}"} for row in make_rows(640)]
    rows[100]["other"] = rows[100]["user"]
    write_csv(tmp_path / "train.csv", rows)
    shared = {"table": "people", "min_count": 1}
    changes = {"features": {"user": shared, "other": shared}, "data.valid": None}
    changes |= {"model.head": f"{__name__}:Distance", "train.max_skipped_share": 0.1}
    job = make_job(tmp_path, changes | {"train.clip_norm": None})
    result = train(job, TWO, gpu_bytes=gpu_bytes)
    assert (result["rows_trained"], result["rows_skipped"]) == (608, 32)
    assert all(tensor.isfinite().all() for tensor in tensors_of(job.run_dir).values())


class Masked(nn.Module):
    reads = ("vectors",)

    def __init__(self, model, shape):
        super().__init__()
        self.out = nn.Linear(shape.dim, 1)
        self.mask = nn.Buffer(torch.tensor([0, -math.inf, 0]))
        self.constants = nn.Buffer(torch.linspace(0.1, 7, 50))
        self.doubles = nn.Buffer(torch.linspace(0.1, 7, 50, dtype=torch.float64))
        self.peak = nn.Buffer(torch.tensor(-math.inf))

    def forward(self, fields):
        if self.training:
            self.peak.clamp_(min=3)
        vectors = fields.vectors[:, :3]
        attention = (vectors.sum(2) + self.mask).softmax(1)
        return self.out((attention[:, :, None] * vectors).sum(1))


def test_a_mask_scores_as_on_one_worker_though_a_rank_gets_no_rows(tmp_path):
    scores = []
    for world in (1, 2):
        changes = {"model.head": f"{__name__}:Masked", "train.optimizer": "sgd"}
        train(job := make_job(tmp_path, changes, rows=65, run=f"run{world}"), world)
        scores.append(ctrdist.load(job.run_dir).predict(pd.read_csv(tmp_path / "valid.csv")))
    np.testing.assert_allclose(*scores, atol=1e-5, equal_nan=False)


@pytest.mark.parametrize("world", [1, 3])
def test_constant_buffers_stay_exactly_as_they_are(tmp_path, world):
    def buffers(trainer):
        return {name: x.cpu().clone() for name, x in trainer.network.head.named_buffers()}

    job = make_job(tmp_path, {"model.head": f"{__name__}:Masked"})
    for before, *_, after in stepped(job, world, read_ahead, buffers):
        assert (before.pop("peak"), after.pop("peak")) == (-math.inf, pytest.approx(3))
        assert_same(after, before)

"""Sharded training against plain PyTorch in one process."""

import pytest
import torch

from tests.jobs import FEATURES, assert_same, make_job, tensors_of, train
from tests.ranks import CUDA, TWO
from tests.train.oracle import assert_matches_plain_training

REPLICATED = {"tables.replicate_up_to": 12}


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize(
    ("sharding", "optimizer", "replicate_up_to"),
    [
        ("table_wise", "rowwise_adagrad", 0),
        ("row_wise", "rowwise_adagrad", 0),
        ("column_wise", "adagrad", 0),
        ("column_wise", "sgd", 0),
        ("auto", "adagrad", 12),
    ],
)
def test_any_ranks_and_sharding_match_plain_embeddings(
    tmp_path, world, sharding, optimizer, replicate_up_to
):
    tables = {"sharding": sharding, "optimizer": optimizer, "replicate_up_to": replicate_up_to}
    job = make_job(tmp_path, {"tables": tables, "model.dim": 22})
    result = train(job, world)
    assert_matches_plain_training(job)
    (item,) = (table for table in result["tables"] if table["table"] == "item")
    assert item["kernel"] == "fused"
    if sharding != "auto":
        assert item["sharding"] == sharding
        assert len(item["shards"]) == (1 if sharding == "table_wise" else world)


# Adam and Adagrad hardly react to the scale of a gradient, so settings that scale it use SGD.
SGD = {"train.optimizer": "sgd", "train.lr": 0.1, "tables.optimizer": "sgd", "tables.lr": 0.5}
SETTINGS = {
    "row weights": SGD | {"data.weight": "age", "train.lr": 1e-3, "tables.lr": 0.02},
    "clipping before penalties": SGD | {"train.clip_norm": 0.1, "train.weight_decay": 0.1},
    "l2": SGD | {"tables.l2": 0.2, "tables.replicated_lr": 0.3},
    "penalties under rmsprop": {
        "tables.l2": 0.5,
        "train.optimizer": "rmsprop",
        "train.lr": 1e-3,
        "train.weight_decay": 0.1,
    },
    "warm-up and cosine": {
        "train.optimizer": "adagrad",
        "train.warmup_steps": 3,
        "train.decay": "cosine",
    },
    "linear decay with l2": {"train.decay": "linear", "tables.l2": 0.5},
    "an initial sum, with tables of two widths": {
        "tables.initial_sum": 1,
        "features.pair": {"kind": "cross", "columns": ["user", "age"], "hash_size": 40},
    },
    "an initial sum for each weight": {"tables": {"initial_sum": 0.1, "optimizer": "adagrad"}},
    "logistic regression's padding": {"tables.initial_sum": 0, "model.name": "lr"},
    "regression": SGD
    | {
        "task": "regression",
        "data.label": "age",
        "features": {name: feature for name, feature in FEATURES.items() if name != "age"},
        "train.lr": 1e-3,
        "tables.lr": 0.01,
    },
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_follows_its_formula(tmp_path, setting):
    train(job := make_job(tmp_path, REPLICATED | SETTINGS[setting]), TWO if CUDA else 3)
    assert_matches_plain_training(job)


@pytest.mark.parametrize(("l2", "forget"), [(0.5, 0.05), (19.9, 0)], ids=["mild", "folded"])
def test_decay_matches_a_pass_over_all_rows(tmp_path, l2, forget):
    tables = {"l2": l2, "forget": forget, "initial_sum": 1, "sharding": "row_wise"}
    train(job := make_job(tmp_path, {"tables": tables, "train.optimizer": "sgd"}), TWO)
    assert_matches_plain_training(job, tolerance=1e-5)


def test_sums_that_are_soon_forgotten_match_a_pass_over_all_rows(tmp_path):
    tables = {"forget": 0.99, "initial_sum": 1}
    train(job := make_job(tmp_path, {"tables": tables, "train.optimizer": "sgd"}))
    assert_matches_plain_training(job)


@pytest.mark.skipif(not CUDA, reason="FBGEMM's fused Adam needs CUDA")
def test_fused_adam_follows_its_formula_across_validations(tmp_path):
    changes = {"tables.optimizer": "adam", "tables.lr": 0.01, "validation.every_steps": 2}
    train(job := make_job(tmp_path, changes), TWO)
    assert_matches_plain_training(job)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_the_exchange_in_bf16_changes_only_the_rounding(tmp_path, sharding):
    tables = {"sharding": sharding, "optimizer": "sgd", "lr": 1, "replicate_up_to": 6}
    changes = {"tables": tables, "model.name": "fm", "train.precision": "bf16"}
    jobs = [make_job(tmp_path, changes, run=run) for run in ("one", "two")]
    train(jobs[0], 1), train(jobs[1], 2)
    one, two = (tensors_of(job.run_dir, ("tables/",)) for job in jobs)
    assert_same(two, one, 5e-3)
    assert not torch.allclose(two["tables/user"], one["tables/user"], atol=1e-6)

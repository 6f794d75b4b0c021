"""Training with each distinct id sent once, against plain embeddings."""

import itertools

import numpy as np
import pytest
import torch.distributed as dist

from ctrdist import api
from ctrdist.config.load import changed
from ctrdist.loading.batch import read_ahead
from ctrdist.loading.traffic import traffic_of
from ctrdist.train.step import Trainer
from tests.jobs import (
    FEATURES,
    assert_same,
    fed,
    launch_of,
    make_job,
    poisoned,
    tensors_of,
    train,
    write_csv,
)
from tests.ranks import TWO, device, on_ranks
from tests.train.oracle import assert_matches_plain_training
from tests.train.test_syncs import CARD, syncs_by_variant

SINGLE = {
    "features": {name: feature for name, feature in FEATURES.items() if name != "tags"},
    "tables.sharding": "table_wise",
}
WIDTHS = {
    "features.user.dim": 10,
    "features.pair": {"kind": "cross", "columns": ["user", "age"], "hash_size": 40},
    "tables.initial_sum": 1,
}
SGD = {"train.optimizer": "sgd", "train.lr": 0.1, "tables.optimizer": "sgd", "tables.lr": 0.5}
VARIANTS = {
    "plain": {},
    "three widths, in kernels of their own": WIDTHS,
    "clipped, decayed and partly replicated": SGD
    | {"train.clip_norm": 0.1, "tables.l2": 0.2, "tables.replicate_up_to": 15},
    "one table in strips beside whole and replicated ones": {
        "model.dim": 22,
        "tables": {"optimizer": "adagrad", "pin": {"item": "column_wise"}, "replicate_up_to": 6},
    },
    "all replicated": SGD | {"tables.replicate_up_to": 100},
}


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("variant", VARIANTS)
def test_it_matches_plain_embeddings_and_skips_a_nan_batch(tmp_path, variant, world):
    train(job := make_job(tmp_path, SINGLE | VARIANTS[variant]), world, poisoned({2}))
    assert_matches_plain_training(job, skipped={2})


def test_the_masked_step_matches_plain_embeddings(tmp_path):
    job = make_job(tmp_path, SINGLE | WIDTHS | {"tables.replicate_up_to": 6})
    train(job, TWO, poisoned({2}), gpu_bytes=CARD)
    assert_matches_plain_training(job, skipped={2})


def test_a_rank_without_rows_or_tables_takes_part(tmp_path):
    changes = SINGLE | {"features": {"user": {}, "price": {"kind": "numeric"}}}
    train(job := make_job(tmp_path, changes, rows=33), 2)
    assert_matches_plain_training(job)


def test_bf16_changes_only_the_rounding(tmp_path):
    changes = SINGLE | SGD | {"model.name": "fm", "train.precision": "bf16"}
    jobs = [make_job(tmp_path, changes, run=run) for run in ("one", "two")]
    train(jobs[0], 1), train(jobs[1], 2)
    one, two = (tensors_of(job.run_dir, ("tables/",)) for job in jobs)
    assert_same(two, one, 5e-3)
    assert not two["tables/user"].allclose(one["tables/user"], atol=1e-6)


def test_it_never_syncs(tmp_path):
    assert syncs_by_variant(tmp_path, {"all": SINGLE | WIDTHS}, TWO) == [{"all": []}] * TWO


def id_rows(draw, count):
    """Rows with a single id, a bag and a history. The last batch of 600 has one row."""
    random, fresh = np.random.default_rng(0), itertools.count()

    def ids(length):
        if draw == "all distinct":
            return "|".join(f"i{next(fresh)}" for _ in range(length))
        return "|".join(f"i{id % 500}" for id in random.zipf(2, length))

    return [
        {"label": row % 2, "item": ids(1), "tags": ids(row % 3), "history": ids(row % 4)}
        for row in range(count)
    ]


def id_job(folder, draw, changes):
    write_csv(folder / "train.csv", id_rows(draw, 1201))
    features = {
        "item": {"min_count": 1},
        "tags": {"kind": "multi", "min_count": 1},
        "history": {"kind": "sequence", "target": "item"},
    }
    common = {"features": features, "train.batch_size": 600, "data.valid": None}
    return make_job(folder, common | changes)


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("draw", ["skewed", "all distinct"])
def test_any_ids_and_a_rank_without_rows_match_plain_embeddings(tmp_path, draw, world):
    train(job := id_job(tmp_path, draw, {"tables.sharding": "row_wise"}), world)
    assert_matches_plain_training(job)


@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("draw", ["skewed", "all distinct"])
def test_the_ranks_send_the_bytes_that_the_plan_says(tmp_path, draw, precision):
    changes = {"train.precision": precision, "model.mlp.widths": [64, 64]}
    launch = launch_of(job := id_job(tmp_path, draw, changes))

    def sent():
        rank, sizes = dist.get_rank(), []
        reading = launch.reading(rank, 3, range(2))
        trainer = Trainer(job, launch.layout, device(), traffic=traffic_of(reading))

        def count(name, share_sent):
            def counted(*arguments, **options):
                sizes.append(share_sent(*arguments))
                return real(*arguments, **options)

            real = getattr(dist, name)
            setattr(dist, name, counted)

        def to_others(_, rows, received=None, sent=(1, 1, 1)):
            return rows.nbytes * (1 - sent[rank] / max(sum(sent), 1))

        count("all_to_all_single", to_others)
        count("all_reduce", lambda floats: 4 / 3 * floats.nbytes)
        for number, batch in enumerate(fed(read_ahead(reading), trainer.tables)):
            trainer.step(batch, number, 600)
        return sum(sizes) / 2

    planned = api.plan(job, nodes=3, gpus_per_node=0).sent_bytes
    assert on_ranks(3, sent) == pytest.approx(planned, rel=0.1)


def test_bytes_change_only_the_rounding_skip_a_nan_batch_and_resume_bit_for_bit(tmp_path):
    changes = SGD | {"model.name": "fm", "train.precision": "auto", "train.epochs": 2}
    changes["train.max_skipped_share"] = 0.5
    one, two, resumed = (make_job(tmp_path, changes, run=run) for run in ("one", "two", "resumed"))
    train(one, 1, poisoned({2})), train(two, 2, poisoned({2}))
    assert_same(tensors_of(two.run_dir), tensors_of(one.run_dir), 5e-3)
    train(changed(resumed, {"train.epochs": 1}), 2, poisoned({2})), train(resumed, 2)
    assert_same(tensors_of(resumed.run_dir), tensors_of(two.run_dir))

"""Jobs with one id per lookup and whole tables, which have an exchange of their own."""

import collections

import pytest
import torch.distributed as dist

from ctrdist.loading.batch import read_ahead
from ctrdist.train.step import Trainer
from tests.jobs import FEATURES, assert_same, fed, launch_of, make_job, poisoned, tensors_of, train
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


def test_a_step_takes_four_collectives(tmp_path):
    launch = launch_of(job := make_job(tmp_path, SINGLE))

    def count():
        trainer, calls = Trainer(job, launch.layout, device()), collections.Counter()
        for name in ("all_to_all_single", "all_reduce", "reduce_scatter_tensor"):
            real = getattr(dist, name)
            setattr(dist, name, lambda *a, n=name, f=real, **k: calls.update([n]) or f(*a, **k))
        batches = read_ahead(launch.reading(trainer.rank, 2, range(5)))
        for number, batch in enumerate(fed(batches, trainer.tables)):
            trainer.step(batch, number, job.train.batch_size)
        return calls

    assert on_ranks(2, count) == [{"all_to_all_single": 3 * 5, "all_reduce": 5}] * 2

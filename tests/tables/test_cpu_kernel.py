"""The lookups and row-wise Adagrad that a compiled run uses on CPU, in place of FBGEMM's."""

import numba
import pytest
import torch

from ctrdist.tables.cpu_kernel import CpuKernel
from ctrdist.tables.fixed_exchange import FbgemmKernel
from ctrdist.tables.torchrec_internals import kernels_of
from ctrdist.train import runtime
from ctrdist.train.step import Trainer
from tests.jobs import assert_same, launch_of, make_job, poisoned, train
from tests.ranks import CUDA, device, on_ranks
from tests.tables.test_fixed_exchange import SINGLE, WIDTHS
from tests.train.oracle import assert_matches_plain_training

pytestmark = pytest.mark.skipif(CUDA, reason="a GPU runs FBGEMM's kernels")
SHARED = {
    "features": {
        "user": {"hash_size": 5000, "table": "both"},
        "item": {"hash_size": 5000, "table": "both"},
        "age": {"hash_size": 7, "dim": 13},  # padded in the same ratio, so it shares their kernel
    }
}


def only_our_kernel():
    """The head stays eager, which saves compiling it."""
    runtime.compiled = lambda function, device: function
    FbgemmKernel.look_up = None


@pytest.mark.parametrize(("changes", "world"), [(SINGLE | WIDTHS, 1), (SINGLE | SHARED, 3)])
def test_it_matches_plain_embeddings_with_decay_and_skips_a_nan_batch(tmp_path, changes, world):
    decay = {
        "tables.l2": 0.2,
        "tables.forget": 0.1,
        "train.clip_norm": 0.1,
        "train.decay": "linear",
    }
    job = make_job(tmp_path, changes | decay | {"train.compile": True})
    train(job, world, poisoned({2}), before=only_our_kernel)
    assert_matches_plain_training(job, skipped={2})


def test_it_matches_fbgemm_and_gives_the_same_bits_on_any_number_of_threads(tmp_path):
    launch = launch_of(job := make_job(tmp_path, SINGLE | SHARED))

    def updated(make, threads):
        torch.set_num_threads(threads), torch.manual_seed(0)
        tables = Trainer(job, launch.layout, device()).tables
        tables.initialise()
        (kernel,) = map(make, kernels_of(*tables.collections))
        assert torch.get_num_threads() == threads
        found = []
        for rows in (3000, 1, 3000):
            ids = torch.randint(5002, (3, rows), dtype=torch.int32)  # a few are out of range
            found.append(kernel.look_up(ids))
            kernel.update(torch.randn(found[-1].shape))
        return [*found, *(shard.tensor for shard in tables.slices())]

    def compare():
        one = updated(CpuKernel, 1)
        assert_same(updated(CpuKernel, 2), one)
        assert numba.get_num_threads() == min(2, numba.config.NUMBA_NUM_THREADS)
        assert_same(one, updated(lambda kernel: FbgemmKernel(kernel, device()), 1), 1e-5)

    on_ranks(1, compare)

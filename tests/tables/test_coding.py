"""Gradients that travel as bytes."""

import pytest
import torch
import torch.distributed as dist

from ctrdist.tables.coding import BF16, BLOCK, BYTES, FP32, Codings, codings_of
from ctrdist.tables.machines import Machines
from ctrdist.train.all_reduce import all_reduce_of
from tests.jobs import make_job
from tests.ranks import device, on_ranks


def round_trip(rows):
    return BYTES.decode(BYTES.encode(rows))


@pytest.mark.parametrize("size", [1e-20, 1e-7, 1, 1e18])
@pytest.mark.parametrize("floats", [1, 17, 128])
def test_no_error_is_above_a_hundredth_of_its_rows_largest_float(size, floats):
    rows = size * torch.randn(3000, floats, generator=torch.Generator().manual_seed(0))
    assert BYTES.encode(rows).nbytes == len(rows) * BYTES.row_bytes(floats)
    errors = (round_trip(rows) - rows) / rows.abs().amax(1, keepdim=True)
    assert errors.abs().max() < 0.008
    assert (errors * rows.sign()).mean().abs() < 2e-4


def test_a_float_far_below_its_rows_largest_keeps_its_sign():
    assert round_trip(torch.tensor([[1, 2e-5, -2e-5, 0]])).sign().tolist() == [[1, 1, -1, 0]]


@pytest.mark.parametrize("count", [0, 1, 2])
def test_zeros_stay_zeros(count):
    assert torch.equal(round_trip(torch.zeros(count, 17)), torch.zeros(count, 17))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_stays_so_and_spoils_no_other(bad):
    rows = round_trip(torch.tensor([[1, bad], [1, 1]]))
    assert not rows[0, 1].isfinite() and rows[1].tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("precision", "kind", "per_node", "codings"),
    [
        ("auto", "cuda", 8, Codings(BF16, BYTES)),
        ("auto", "cuda", 16, Codings(BF16, BF16)),
        ("auto", "cpu", 16, Codings(BF16, BYTES)),
        ("bf16", "cuda", 8, Codings(BF16, BF16)),
        ("fp32", "cuda", 8, Codings(FP32, FP32)),
    ],
)
def test_only_auto_sends_bytes_and_not_within_a_node_of_gpus(
    tmp_path, precision, kind, per_node, codings
):
    job = make_job(tmp_path, {"train.precision": precision})
    assert codings_of(job, Machines(kind, 16, per_node, 1, 1)) == codings


@pytest.mark.parametrize("world", [2, 3])
def test_every_rank_gets_the_same_sums_in_each_coding(world):
    floats = 4 * BLOCK + 5
    parts = torch.randn(world, floats, generator=torch.Generator().manual_seed(0))

    def sums(coding):
        all_reduce = all_reduce_of(floats, coding, device())
        all_reduce.flat.copy_(parts[dist.get_rank()])
        all_reduce.start(), all_reduce.go_on(), all_reduce.finish()
        return all_reduce.flat.cpu()

    first, *others = on_ranks(world, lambda: torch.stack([sums(c) for c in (FP32, BF16, BYTES)]))
    assert all(torch.equal(first, other) for other in others)
    errors = (first - parts.sum(0)).norm(dim=1) / parts.sum(0).norm()
    assert errors[0] < 1e-6 and 1e-4 < errors[1] < 0.005 and 1e-4 < errors[2] < 0.015

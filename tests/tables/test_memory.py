"""What the planner is told about memory, and the buffers of a save."""

import psutil
import pytest
import torch

from ctrdist.base.hardware import node_memory
from ctrdist.checkpoint.buffers import host_buffers
from ctrdist.config.model import HEADS
from ctrdist.features.layout import layout_of
from ctrdist.model.heads.dnn import DNN
from ctrdist.model.network import Network
from ctrdist.tables.machines import Machines, Worker, machines_of
from ctrdist.tables.memory import head_peak, reserved_bytes
from tests.jobs import assert_same, make_job
from tests.ranks import device, on_ranks

V1, V2 = "memory/{}/memory.limit_in_bytes", "{}/memory.max"


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/", {V2.format("."): 5000}, 5000),
        ("0::/job/step", {V2.format("job/step"): "max", V2.format("job"): 7000}, 7000),
        ("5:cpu:/\n4:memory:/docker/abc", {V1.format("."): 3000}, 3000),
        ("4:memory:/a", {V1.format("a"): 2**63 - 4096, V1.format("other"): 1}, None),
        ("0::/", {}, None),
    ],
)
def test_a_cgroup_limits_the_memory_of_a_node(tmp_path, membership, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert node_memory(tmp_path) == (limit or psutil.virtual_memory().total)


@pytest.mark.parametrize(
    ("nodes", "per_node", "host"), [("aabb", 2, 30), ("abab", 1, 30), ("aaab", 1, 20)]
)
def test_a_plan_is_for_the_least_memory_and_for_even_nodes(nodes, per_node, host):
    workers = [Worker(node, 40 + rank, 60) for rank, node in enumerate(nodes)]
    assert machines_of(workers) == Machines("cuda", 4, per_node, 40, host)


@pytest.mark.parametrize("name", ["deepfm", "dcnv2", "pnn", "finalmlp"])
def test_the_peak_on_fake_tensors_is_the_profilers(tmp_path, name):
    job = make_job(tmp_path, {"model.name": name, "model.mlp.widths": [64, 64], "model.dim": 16})
    network, rows = Network(job, layout := layout_of(job)), 4096
    with torch.profiler.profile(profile_memory=True) as profile:
        vectors = torch.ones(rows, 4, -(-network.widths["user"] // 4) * 4, requires_grad=True)
        logits = network(torch.ones(rows, 1), {"fields": vectors})
        torch.autograd.grad(logits.sum(), [vectors, *network.parameters()])
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
    assert head_peak(network, layout, rows, False) == pytest.approx(
        int(sizes.cumsum(0).max()), rel=0.15
    )


def test_every_built_in_head_can_be_measured(tmp_path):
    for head in set(HEADS.values()):
        mlp = {"dropout": 0.1, "batch_norm": True}
        job = make_job(
            tmp_path, {"model.head": f"{head.__module__}:{head.__name__}", "model.mlp": mlp}
        )
        assert head_peak(Network(job, layout_of(job)), layout_of(job), 1000, True) > 64_000


class ReadsValues(DNN):
    def forward(self, fields):
        return super().forward(fields) * (2 if fields.vectors.sum() > 0 else 1)


def test_a_head_that_needs_real_values_gets_a_share_of_the_card(tmp_path):
    job = make_job(tmp_path, {"model.head": f"{__name__}:ReadsValues"})
    reserved = reserved_bytes(job, layout_of(job), Machines("cuda", 1, 1, 40 * 10**9, 10**12))
    assert reserved.head == pytest.approx(6e9 + 2e9, rel=0.001)


def test_save_buffers_take_the_size_of_the_state_and_are_pinned_for_a_gpu():
    def check():
        kinds = [
            ((2**18 + 1, 4), torch.float32),
            ((3, 1), torch.float16),
            ((0, 7), torch.float32),
            ((4, 1), torch.float64),
        ]
        state = [torch.rand(shape, dtype=dtype, device=device()) for shape, dtype in kinds]
        buffers = host_buffers(state)
        for buffer, tensor in zip(buffers, state, strict=True):
            buffer.copy_(tensor)
        assert_same(buffers, [tensor.cpu() for tensor in state])
        assert buffers[0].untyped_storage().nbytes() < sum(t.nbytes for t in state) + 256
        assert buffers[0].is_pinned() == state[0].is_cuda

    on_ranks(1, check)

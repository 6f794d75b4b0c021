"""Which failures of a worker lead to a restart."""

import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from ctrdist.errors import RunError, StoreError
from ctrdist.launch.on_ray.last_output import last_lines
from ctrdist.launch.on_ray.worker import named_failures
from ctrdist.launch.restarts import Lost
from tests.ranks import on_ranks


def failure_of(error):
    with pytest.raises((RunError, StoreError)) as failure, named_failures("rank 3"):
        raise error
    return failure.value


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: no kernel image is available for execution on the device"),
        RuntimeError("my own Connection to NCCL or gloo"),
    ],
)
def test_a_cuda_error_keeps_its_traceback_and_ends_the_run(error):
    failure = failure_of(error)
    assert type(failure) is RunError and "in failure_of" in str(failure)


def test_a_lost_peer_or_store_leads_to_a_restart():
    assert isinstance(failure_of(dist.DistBackendError("NCCL: remote process exited")), Lost)
    assert isinstance(failure_of(StoreError("can't read")), StoreError)


def test_gloos_own_error_counts_as_a_lost_peer():
    def lose_a_peer():
        group = dist.new_group(backend="gloo")
        dist.barrier()
        if dist.get_rank():
            dist.destroy_process_group(group)
            return None
        try:
            dist.all_reduce(torch.ones(1), group=group)
        except RuntimeError as error:
            return type(failure_of(error)).__name__

    assert on_ranks(2, lose_a_peer)[0] == "Lost"


def test_the_cause_of_a_crash_is_shown_above_a_deep_stack(tmp_path):
    script = """if True:
        import os, sys
        print("a warning\\n" * 10_000 + "what(): CUDA error", file=sys.stderr, flush=True)
        def deep(levels): deep(levels - 1) if levels else os.abort()
        import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        deep(90)
    """
    with (tmp_path / "log").open("w") as log:
        subprocess.run([sys.executable, "-X", "faulthandler", "-c", script], stderr=log)
    lines = last_lines(tmp_path / "log")
    assert len(lines) == 60 and lines[-1].endswith("in deep")
    assert lines[-13:-11] == ["what(): CUDA error", "Fatal Python error: Aborted"]


def test_readers_and_the_controller_start_without_torch():
    modules = [
        f"ctrdist.launch.on_ray.{name}" for name in ("streams", "backend", "fitting", "last_output")
    ]
    script = f"import sys, {', '.join(modules)}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)

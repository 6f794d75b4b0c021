"""One worker in the calling process, with no Ray. It runs the code that a Ray worker runs."""

import contextlib
import sys
import threading
from collections.abc import Iterator

import torch
import torch.distributed as dist

from ctrdist.base import process
from ctrdist.base.console import Logger
from ctrdist.base.hardware import cores
from ctrdist.base.threads import repeating
from ctrdist.launch.limits import collective_timeout
from ctrdist.launch.restarts import restarting
from ctrdist.launch.stopping import SAVING
from ctrdist.train import runtime, status
from ctrdist.train.spec import RunSpec
from ctrdist.train.status import Display, Status


def train_here(spec: RunSpec, log: Logger, stop: threading.Event) -> None:
    """Returns once the run has its result, or saves and raises `Stopped` once `stop` is set.

    There is no watchdog: it would end the caller's process, and a debugger's pause is no hang.
    """
    with process.collector_paused():
        from ctrdist.launch.worker import work  # imports TorchRec, which a driver need not have

    job = spec.job
    display = Display(job.run_dir, log)

    def attempt() -> None:
        def refresh() -> None:
            display.show(dict(worker_status.facts))
            if stop.is_set() and not worker_status.stop_asked:
                log(SAVING)
                worker_status.stop_asked = True

        worker_status = Status(job.run_dir)
        with _as_worker(spec) as device, repeating(refresh, 0.1):
            work(spec, device, status=worker_status, watchdog=False)

    status.clear(job.run_dir)
    with contextlib.closing(display):
        restarting(job, log, attempt)


@contextlib.contextmanager
def _as_worker(spec: RunSpec) -> Iterator[torch.device]:
    """Sets up torch as a worker has it, and afterwards as the caller had it."""
    job = spec.job
    cuda = job.resources.device != "cpu" and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            process.environment(runtime.NCCL_ENVIRONMENT | loopback | job.resources.env)
        )
        stack.enter_context(process.attribute(sys, "excepthook", sys.excepthook))  # torch wraps it
        stack.enter_context(torch.random.fork_rng([device] if cuda else []))
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(job.resources.cpus_per_worker or cores())
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=dist.HashStore(),
            rank=0,
            world_size=1,
            timeout=collective_timeout(spec),
        )
        stack.callback(dist.destroy_process_group)
        yield device

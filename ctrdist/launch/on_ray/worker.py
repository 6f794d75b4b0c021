"""The function that Ray Train runs on each worker: join the process group, then train."""

import contextlib
import functools
import logging
import os
import re
import socket
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from typing import TypeVar

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from ctrdist import storage
from ctrdist.base.process import collector_paused, reuse_freed_memory
from ctrdist.base.threads import in_background
from ctrdist.errors import JobError, RunError, StoreError
from ctrdist.launch.limits import collective_timeout
from ctrdist.launch.on_ray import last_output
from ctrdist.launch.on_ray.preflight import SHARED_STORAGE
from ctrdist.launch.on_ray.reports import reporting
from ctrdist.launch.on_ray.streams import reader_placement, stream
from ctrdist.launch.restarts import Lost
from ctrdist.model import heads
from ctrdist.train import runtime
from ctrdist.train.spec import RunSpec
from ctrdist.train.status import Status

T = TypeVar("T")
LINK_SECONDS = 60
"""How long the ranks get to reach rank 0 over TCP, once all have started."""


@dataclass(frozen=True)
class Assignment:
    spec: RunSpec
    device: str
    threads: int
    head: type[torch.nn.Module] | None
    """The class of a head that the worker can't import."""
    ray_folder: str
    """Where Ray Train keeps its own files of the run."""
    attempt_id: str


def run(assignment: Assignment) -> None:
    rank = ray.train.get_context().get_world_rank()
    address = ray.util.get_node_ip_address()
    last_output.register(assignment.attempt_id, rank)
    for logger in (None, "ray.train"):  # FBGEMM and Ray Train would fill the job's log
        logging.getLogger(logger).setLevel(logging.WARNING)
    with named_failures(f"rank {rank} on {address}"):
        _run(assignment, rank, address)


@contextlib.contextmanager
def named_failures(where: str) -> Iterator[None]:
    """A lost peer or store leads to a restart. Anything else, a CUDA error too, ends the run."""
    try:
        yield
    except (JobError, RunError):
        raise
    except StoreError as error:
        raise StoreError(f"{where}: {error}") from None
    except Exception as error:
        lost = (dist.DistError, ray.exceptions.RayError, ConnectionError)
        # Up to torch 2.13, gloo raises a bare RuntimeError that starts with its source file.
        if isinstance(error, lost) or re.match(r"\[\S*/gloo/transport/", str(error)):
            raise Lost(f"{where} lost another process ({str(error).strip()[:300]})") from None
        if isinstance(error, OSError):
            raise RunError(f"{where}: {error}") from None
        raise RunError(f"{where} failed: {error!r}\n{traceback.format_exc()}") from None


def _run(assignment: Assignment, rank: int, address: str) -> None:
    job = assignment.spec.job
    runtime.check_versions(runtime.installed(), assignment.device, f"the node {address}")
    if not storage.exists(job.folder.job):
        raise JobError(f"the node {address} can't see {job.run_dir}; {SHARED_STORAGE}")
    with collector_paused(freeze=True):
        from ctrdist.launch.worker import work  # imports TorchRec, which a driver need not have

    reuse_freed_memory()
    if assignment.head:
        heads.register(assignment.head, job.model.head)
    device = torch.device("cpu")
    if assignment.device == "cuda":
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        device = torch.device("cuda", visible.index(str(ray.get_gpu_ids()[0])))
        torch.cuda.set_device(device)
    torch.set_num_threads(assignment.threads)
    _choose_interface(address, job.resources.interface)
    _join(assignment.spec, rank, address, device)
    readers = job.resources.readers_per_worker
    workers_on_node = ray.train.get_context().get_local_world_size()
    placement = reader_placement(workers_on_node * (assignment.threads + readers))
    batches = functools.partial(stream, readers=readers, placement=placement)
    status = Status(job.run_dir)
    with reporting(status, assignment.ray_folder):
        work(assignment.spec, device, batches, node=address, status=status)


def _choose_interface(address: str, interface: str | None) -> None:
    interfaces = psutil.net_if_addrs()
    if interface and interface not in interfaces:
        raise JobError(f"resources.interface: {address} has only {', '.join(interfaces)}")
    with_node_address = (
        name
        for name, entries in interfaces.items()
        if any(entry.address == address for entry in entries)
    )
    name = interface or os.environ.get("GLOO_SOCKET_IFNAME") or next(with_node_address, None)
    if name:
        os.environ["GLOO_SOCKET_IFNAME"] = name
    if interface or name == "lo":
        os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"


def _join(spec: RunSpec, rank: int, address: str, device: torch.device) -> None:
    """Starts the process group on the node's address. Ray's set-up listens on every interface."""
    world = ray.train.get_context().get_world_size()
    listener = socket.create_server((address, 0), backlog=4096) if rank == 0 else None
    listening_at = listener.getsockname() if listener else None
    meeting = in_background(lambda: broadcast_from_rank_zero(listening_at))
    if not wait([meeting], _start_seconds(spec)).done:
        raise Lost(f"rank {rank} on {address} waited in vain for the other workers to start")
    host, port, *_ = meeting.result()
    descriptor = listener.detach() if listener else None
    timeout = collective_timeout(spec)
    store = _within(
        LINK_SECONDS,
        lambda: dist.TCPStore(host, port, world, rank == 0, timeout, master_listen_fd=descriptor),
        f"rank {rank}, {address}",
    )
    start_group(spec, store, rank, world, address, device)


def start_group(
    spec: RunSpec, store: dist.Store, rank: int, world: int, address: str, device: torch.device
) -> None:
    """Ends with a first all-reduce. On many GPUs, CUDA and NCCL can take minutes to get there."""

    def start() -> None:
        cuda = device.type == "cuda"
        if cuda:
            torch.cuda.set_device(device)  # the current device is per thread
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=store,
            rank=rank,
            world_size=world,
            timeout=collective_timeout(spec),
            device_id=device if cuda else None,
        )
        ones = torch.ones(2**18, device=device)
        dist.all_reduce(ones)
        if not ones.eq(world).all():
            raise RuntimeError("a wrong sum came back")

    _within(_start_seconds(spec), start, f"rank {rank}, {address}")


def _start_seconds(spec: RunSpec) -> float:
    return max(spec.job.resources.timeout_seconds, LINK_SECONDS)


def _within(seconds: float, connect: Callable[[], T], where: str) -> T:
    try:
        return in_background(connect).result(seconds)
    except torch.AcceleratorError:
        raise
    except (RuntimeError, TimeoutError) as error:
        cause = str(error).strip()[:300] or f"no answer in {seconds:g} s"
        raise Lost(
            f"the first all-reduce failed on {where} ({cause}); check resources.interface, and "
            "that all ports are open between the nodes"
        ) from None

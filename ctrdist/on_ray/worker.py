"""The function that Ray Train runs on each worker: join the others, then do the work."""

import functools
import os
import socket
import traceback
from dataclasses import dataclass
from datetime import timedelta

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from ctrdist.errors import JobError, RunError
from ctrdist.on_ray.datasets import stream
from ctrdist.run.launch import Launch

LINK_SECONDS = 60
_MACHINE_FAULTS = ("gloo", "NCCL", "CUDA error", "Connection")


class Lost(Exception):
    """A machine or a link failed, so that new workers may well succeed."""


@dataclass(frozen=True)
class Assignment:
    launch: Launch
    device: str
    threads: int


def run(assignment: Assignment) -> None:
    rank = ray.train.get_context().get_world_rank()
    try:
        _run(assignment, rank)
    except (JobError, RunError, Lost):
        raise
    except Exception as error:
        where = f"rank {rank} on {ray.util.get_node_ip_address()}"
        lost = (dist.DistError, ray.exceptions.RayError, ConnectionError)
        faulty = isinstance(error, RuntimeError) and any(w in str(error) for w in _MACHINE_FAULTS)
        if isinstance(error, lost) or faulty:
            raise Lost(f"{where} lost another process ({str(error).strip()[:300]})") from None
        if isinstance(error, OSError):
            raise RunError(f"{where}: {error}") from None
        raise RunError(f"{where} failed: {error!r}\n{traceback.format_exc()}") from None


def _run(assignment: Assignment, rank: int) -> None:
    from ctrdist.run.worker import work  # imports TorchRec, which a driver need not have

    resources, device = assignment.launch.job.resources, torch.device("cpu")
    if assignment.device == "cuda":
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        device = torch.device("cuda", visible.index(str(ray.get_gpu_ids()[0])))
        torch.cuda.set_device(device)
    torch.set_num_threads(assignment.threads)
    _join(rank, device, resources.interface, resources.timeout_seconds)
    # CPU trainers may hold every CPU of the cluster, so their readers ask for none.
    cpus = int(assignment.device == "cuda" and ray.available_resources().get("CPU", 0) >= 1)
    readers = functools.partial(stream, readers=resources.readers_per_worker, reader_cpus=cpus)
    work(assignment.launch, device, readers)


def _join(rank: int, device: torch.device, interface: str | None, timeout: float) -> None:
    """Ray's own set-up would listen on every interface. This listens on the node's address."""
    address, world = ray.util.get_node_ip_address(), ray.train.get_context().get_world_size()
    os.environ["CTRDIST_NODE"] = address
    interfaces = psutil.net_if_addrs()
    if interface and interface not in interfaces:
        raise JobError(f"resources.interface: {address} has only {', '.join(interfaces)}")
    own = (name for name, found in interfaces.items() if any(a.address == address for a in found))
    if name := interface or os.environ.get("GLOO_SOCKET_IFNAME") or next(own, None):
        os.environ["GLOO_SOCKET_IFNAME"] = name
    if interface or name == "lo":
        os.environ["NCCL_SOCKET_IFNAME"] = f"={name}"
    listener = socket.create_server((address, 0), backlog=4096) if rank == 0 else None
    host, port = broadcast_from_rank_zero(listener and listener.getsockname()[:2])
    limit = timedelta(seconds=LINK_SECONDS)
    try:
        descriptor = listener.detach() if listener else None
        store = dist.TCPStore(host, port, world, rank == 0, limit, master_listen_fd=descriptor)
        cuda = device.type == "cuda"
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=store,
            rank=rank,
            world_size=world,
            timeout=limit,
            device_id=device if cuda else None,
        )
        dist.all_reduce(ones := torch.ones(2**18, device=device))
        if not ones.eq(world).all():
            raise RuntimeError("a wrong sum came back")
    except RuntimeError as error:
        raise Lost(
            f"the first all-reduce failed on rank {rank}, {address} ({str(error).strip()[:300]}); "
            "check resources.interface, and that all ports are open between the nodes"
        ) from None
    # Later than the watchdog's, which can tell which rank hangs.
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout + 60))
    store.set_timeout(timedelta(seconds=timeout + 60))

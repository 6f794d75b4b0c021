"""Runs a function on several ranks, in plain processes. CTRDIST_TEST_DEVICE=cuda uses the GPUs."""

import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait

import cloudpickle
import pytest
import torch
import torch.distributed as dist

CUDA = os.environ.get("CTRDIST_TEST_DEVICE") == "cuda"
TWO = min(2, torch.cuda.device_count()) if CUDA else 2
"""For tests that are better with two ranks, but also make sense on one GPU."""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch"] if CUDA else ["ctrdist.launch.worker", "tests.jobs"])


class RankDied(Exception):
    pass


def device():
    return torch.device("cuda", dist.get_rank()) if CUDA else torch.device("cpu")


def on_ranks(world, function):
    """Each rank's result. The first failure is raised here, and ends the other ranks."""
    if CUDA and world > torch.cuda.device_count():
        pytest.skip(f"needs {world} GPUs")
    with tempfile.TemporaryDirectory() as scratch:
        task = cloudpickle.dumps((function, dict(os.environ)))
        pipes = [_context.Pipe(duplex=False) for _ in range(world)]
        ranks = [
            _context.Process(target=_rank, args=(rank, world, scratch, task, sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        try:
            for process, (_, sender) in zip(ranks, pipes, strict=True):
                process.start()
                sender.close()
            return _results([receiver for receiver, _ in pipes])
        finally:
            for process in filter(lambda process: process.pid, ranks):
                process.kill()
                process.join()


def _results(receivers):
    results = {}
    while len(results) < len(receivers):
        for receiver in wait([r for r in receivers if r not in results]):
            try:
                results[receiver] = result = cloudpickle.loads(receiver.recv_bytes())
            except EOFError:
                raise RankDied(receivers.index(receiver)) from None
            if isinstance(result, BaseException):
                raise result
    return [results[receiver] for receiver in receivers]


def _rank(rank, world, scratch, task, sender):
    function, environment = cloudpickle.loads(task)
    os.environ |= environment | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    if CUDA:
        torch.cuda.set_device(rank)
    backend = "nccl" if CUDA else "gloo"
    dist.init_process_group(backend, f"file://{scratch}/store", rank=rank, world_size=world)
    try:
        result = function()
    except BaseException as error:
        error.add_note(traceback.format_exc())
        result = error
    sender.send_bytes(cloudpickle.dumps(result))
    multiprocessing.parent_process().join()  # until all are done, peers may need this rank

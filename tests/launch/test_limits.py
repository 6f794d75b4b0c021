"""A slow start ends no run, and a start that hangs is found."""

import os
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from ctrdist.errors import Stopped
from ctrdist.launch import limits, watchdog, worker
from ctrdist.launch.local import train_here
from ctrdist.launch.on_ray import worker as ray_worker
from ctrdist.launch.restarts import Lost
from tests.jobs import launch_of, make_job, train
from tests.ranks import RankDied

CPU = torch.device("cpu")
LARGE = {"features": {"user": {"hash_size": 10**9}}, "model.dim": 24}


def delaying_the_set_up(seconds, values_per_second):
    """Rank 1 takes so long to allocate its tables. The run stops once all have."""

    def stop_there(*_):
        raise Stopped("the tables are set up")

    def before():
        set_up = worker.Trainer.__init__

        def allocate(*arguments, **options):
            time.sleep(seconds * dist.get_rank())
            set_up(*arguments, **options)

        worker.Trainer.__init__ = allocate
        limits.SET_UP_VALUES_PER_SECOND = values_per_second
        worker.start = stop_there

    return before


def test_large_tables_get_time_and_no_collective_gives_up_before(tmp_path):
    small = launch_of(make_job(tmp_path, run="small"))
    large = launch_of(make_job(tmp_path, LARGE))  # 100 GB
    assert limits.set_up_seconds(small) == 900 and limits.set_up_seconds(large) == 1900
    assert limits.collective_timeout(large).total_seconds() == 1960


def test_a_set_up_that_outlasts_the_time_out_is_not_taken_for_a_hang(tmp_path):
    job = make_job(tmp_path, {"resources.timeout_seconds": 0.1})
    with pytest.raises(Stopped, match="the tables are set up"):
        train(job, 2, before=delaying_the_set_up(4.5, values_per_second=1))


def test_a_set_up_that_hangs_is_named(tmp_path):
    job = make_job(tmp_path, {"resources.timeout_seconds": 1})
    with pytest.raises(RankDied):
        train(job, 2, before=delaying_the_set_up(1000, values_per_second=300))
    assert "hung for 2 s" in (hang := watchdog.who_hung(job)) and "rank 1 in allocate" in hang


def test_a_process_group_may_take_longer_to_start_than_a_link(tmp_path, monkeypatch):
    timeouts = []

    def init_process_group(*_, timeout, **options):
        time.sleep(0.5)
        timeouts.append(timeout.total_seconds())

    monkeypatch.setattr(ray_worker, "LINK_SECONDS", 0.1)
    library = SimpleNamespace(init_process_group=init_process_group, all_reduce=lambda ones: None)
    monkeypatch.setattr(ray_worker, "dist", library)
    spec = launch_of(make_job(tmp_path, LARGE))
    ray_worker.start_group(spec, dist.HashStore(), 0, 1, "127.0.0.1", CPU)
    assert timeouts == [1960]


def test_a_process_group_that_never_starts_is_given_up(tmp_path, monkeypatch):
    never = SimpleNamespace(init_process_group=lambda *_, **options: threading.Event().wait())
    monkeypatch.setattr(ray_worker, "LINK_SECONDS", 0.1)
    monkeypatch.setattr(ray_worker, "dist", never)
    spec = launch_of(make_job(tmp_path, {"resources.timeout_seconds": 0.2}))
    with pytest.raises(Lost, match=r"no answer in 0\.2 s"):
        ray_worker.start_group(spec, dist.HashStore(), 0, 1, "127.0.0.1", CPU)


def test_a_local_workers_group_starts_with_nccls_environment_and_the_time_out(
    tmp_path, monkeypatch
):
    seen = []

    def init_process_group(*_, timeout, **options):
        seen.append((os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"], timeout.total_seconds()))
        raise InterruptedError

    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    with pytest.raises(InterruptedError):
        train_here(launch_of(make_job(tmp_path, LARGE)), print, threading.Event())
    assert seen == [("0", 1960)] and "TORCH_NCCL_RETHROW_CUDA_ERRORS" not in os.environ

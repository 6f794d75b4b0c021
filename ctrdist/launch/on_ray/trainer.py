"""Ray Train runs the workers. This side replaces lost ones, and passes on signals and progress."""

import contextlib
import logging
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

import ray
import ray.train
from ray import cloudpickle

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.base.threads import in_background
from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError, Stopped, StoreError
from ctrdist.launch.on_ray import worker
from ctrdist.launch.on_ray.backend import SharedDevices, unpack_and_run
from ctrdist.launch.on_ray.capacity import Needs
from ctrdist.launch.on_ray.ray_internals import RayTrainer, original_error
from ctrdist.launch.restarts import Lost, restarting
from ctrdist.launch.stopping import SAVING
from ctrdist.launch.watchdog import who_hung
from ctrdist.model import heads
from ctrdist.train import status
from ctrdist.train.spec import RunSpec
from ctrdist.train.status import Display

_REMIND_SECONDS = 60


def check_head_is_picklable(job: Job) -> None:
    """A head that workers can't import is sent to them by value."""
    try:
        cloudpickle.dumps(heads.unimportable(job.model))
    except (TypeError, pickle.PicklingError) as error:
        raise JobError(
            f"model.head: {job.model.head} can't be sent to other processes ({error}); move it to "
            "a module of its own"
        ) from None


def train_on_ray(
    spec: RunSpec,
    needs: Needs,
    log: Logger,
    stop: threading.Event,
    on_status: Callable[[dict[str, Any]], None] = lambda facts: None,
    bar: bool = True,
    callbacks: Sequence[Any] = (),
) -> None:
    """Returns once the run has its result, or saves and raises `Stopped` once `stop` is set.

    Restarts are made here, because Ray's own retries would also repeat a faulty job.
    """
    job, display = spec.job, Display(spec.job.run_dir, log, bar)

    def follow(workers: Future[Any]) -> None:
        earlier, asked, reminded = display.facts.get("started"), False, time.monotonic()
        while True:
            ended = wait([workers], status.poll_seconds(job.run_dir)).done
            with contextlib.suppress(StoreError):
                storage.check_fences(job.run_dir)
            display.refresh()
            on_status(display.facts)
            if ended:
                return
            running = display.facts.get("started") != earlier
            if stop.is_set() and not (running and "step" in display.facts):
                raise Stopped("stopped before training went on; the same command resumes")
            if stop.is_set() and not asked:
                log(SAVING)
                with contextlib.suppress(StoreError):
                    status.ask_to_stop(job.run_dir)
                    asked = True
            if not running and time.monotonic() - reminded > _REMIND_SECONDS:
                reminded = time.monotonic()
                if not needs.has_nodes():
                    log(needs.waiting())

    def attempt() -> None:
        with tempfile.TemporaryDirectory() as scratch:  # checkpoints go straight to run_dir
            trainer = _trainer(spec, needs, list(callbacks), scratch)
            with trainer.aborted_on_error():
                follow(workers := in_background(trainer.fit))
        if error := workers.exception():
            raise _cause(job, error)

    status.clear(job.run_dir)
    if not needs.is_free():  # later, the run's own workers would look like another job's
        log(needs.waiting())
    with contextlib.closing(display):
        restarting(job, log, attempt)


def _trainer(spec: RunSpec, needs: Needs, callbacks: list[Any], scratch: str) -> RayTrainer:
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    resources, head = spec.job.resources, heads.unimportable(spec.job.model)
    assignment = worker.Assignment(spec, needs.device, needs.threads, head)
    # The workers go on if this process stalls, so they look at the lease themselves.
    fences = storage.fences_around(spec.job.run_dir)

    def run() -> None:
        with storage.fenced(fences):
            worker.run(assignment)

    packed = cloudpickle.dumps(run)
    least, most = resources.worker_range
    environment = {"OMP_NUM_THREADS": str(needs.threads)} | resources.env
    return RayTrainer(
        lambda: unpack_and_run(packed),
        embedded=needs.embedded,
        backend_config=SharedDevices(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=least if least == most else (least, most),
            use_gpu=needs.device == "cuda",
            resources_per_worker=needs.each,
            elastic_resize_monitor_interval_s=resources.resize_seconds,
        ),
        run_config=ray.train.RunConfig(
            name=os.path.basename(spec.job.run_dir),
            storage_path=scratch,
            callbacks=callbacks,
            worker_runtime_env={"env_vars": environment},
        ),
    )


def _cause(job: Job, error: BaseException) -> BaseException:
    """Why the workers ended. When one rank fails, its peers report only that they lost it."""
    if not isinstance(error, ray.train.TrainingFailedError | ray.exceptions.RayError):
        return error
    failures = {
        rank: original_error(failure)
        for rank, failure in sorted(getattr(error, "worker_failures", {}).items())
    }
    for failure in failures.values():
        if isinstance(failure, JobError | RunError | StoreError) and not isinstance(failure, Lost):
            return failure
    with contextlib.suppress(StoreError):
        if hung := who_hung(job):
            return Lost(hung)
    if dead := {rank: f for rank, f in failures.items() if not isinstance(f, Lost)}:
        memory = any(isinstance(cause, ray.exceptions.OutOfMemoryError) for cause in dead.values())
        ranks = ", ".join(map(str, dead))
        return Lost(f"the process of rank {ranks} was lost" + " for lack of memory" * memory)
    return Lost(str(next(iter(failures.values()), error)).strip())

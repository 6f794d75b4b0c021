"""Ray Train runs the workers. This side replaces lost ones, and passes on signals and progress."""

import contextlib
import os
import pickle
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

import ray
import ray.train
from ray import cloudpickle
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError, Stopped, StoreError
from ctrdist.launch.on_ray import worker
from ctrdist.launch.on_ray.backend import SharedDevices, unpack_and_run
from ctrdist.launch.on_ray.capacity import Needs
from ctrdist.launch.on_ray.fitting import Fitting
from ctrdist.launch.on_ray.last_output import last_output
from ctrdist.launch.restarts import Lost, restarting
from ctrdist.launch.stopping import SAVING
from ctrdist.launch.watchdog import who_hung
from ctrdist.model import heads
from ctrdist.train import runtime, status
from ctrdist.train.spec import RunSpec
from ctrdist.train.status import Display

_REMIND_SECONDS = 60
_OUT_OF_MEMORY = "running low on memory"
"""Ray's words when it kills a process to free memory."""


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
    callbacks: Sequence[ray.train.UserCallback] = (),
) -> None:
    """Returns once the run has its result, or saves and raises `Stopped` once `stop` is set.

    Restarts are made here, because Ray's own retries would also repeat a faulty job.
    """
    job = spec.job
    display = Display(job.run_dir, log, bar)

    def follow(fitting: Fitting) -> None:
        previous_start = display.facts.get("started")
        reminded_at = time.monotonic()
        asked_to_stop = False
        while True:
            ended = fitting.ends_within(status.poll_seconds(job.run_dir))
            with contextlib.suppress(StoreError):
                storage.check_fences(job.run_dir)
            display.refresh()
            on_status(display.facts)
            if ended:
                return
            workers_started = display.facts.get("started") != previous_start
            training = workers_started and "step" in display.facts
            if stop.is_set() and not training:
                raise Stopped("stopped before training went on; the same command resumes")
            if stop.is_set() and not asked_to_stop:
                log(SAVING)
                with contextlib.suppress(StoreError):
                    status.ask_to_stop(job.run_dir)
                    asked_to_stop = True
            if not workers_started and time.monotonic() - reminded_at > _REMIND_SECONDS:
                reminded_at = time.monotonic()
                if not needs.has_nodes():
                    log(needs.waiting())

    def attempt() -> None:
        attempt_id = uuid.uuid4().hex
        with tempfile.TemporaryDirectory() as scratch:  # checkpoints go straight to run_dir
            fitting = Fitting(_ray_trainer(spec, needs, callbacks, scratch, attempt_id))
            try:
                follow(fitting)
            except BaseException:
                fitting.abort()
                raise
        error = fitting.error()
        if error:
            raise _cause(job, error, attempt_id)

    status.clear(job.run_dir)
    if not needs.is_free():  # later, the run's own workers would look like another job's
        log(needs.waiting())
    with contextlib.closing(display):
        restarting(job, log, attempt)


def _ray_trainer(
    spec: RunSpec,
    needs: Needs,
    callbacks: Sequence[ray.train.UserCallback],
    scratch: str,
    attempt_id: str,
) -> DataParallelTrainer:
    resources = spec.job.resources
    name = os.path.basename(spec.job.run_dir)
    assignment = worker.Assignment(
        spec=spec,
        device=needs.device,
        threads=needs.threads,
        head=heads.unimportable(spec.job.model),
        ray_folder=os.path.join(scratch, name),
        attempt_id=attempt_id,
    )
    # The workers go on if this process stalls, so they look at the lease themselves.
    fences = storage.fences_around(spec.job.run_dir)

    def run() -> None:
        with storage.fenced(fences):
            worker.run(assignment)

    packed = cloudpickle.dumps(run)
    least, most = resources.worker_range
    environment = runtime.NCCL_ENVIRONMENT | {"OMP_NUM_THREADS": str(needs.threads)} | resources.env
    return DataParallelTrainer(
        lambda: unpack_and_run(packed),
        backend_config=SharedDevices(),
        scaling_config=ray.train.ScalingConfig(
            num_workers=least if least == most else (least, most),
            use_gpu=needs.device == "cuda",
            resources_per_worker=needs.per_worker,
            elastic_resize_monitor_interval_s=resources.resize_seconds,
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=scratch,
            callbacks=list(callbacks),
            worker_runtime_env={"env_vars": environment},
            logging_config=ray.train.LoggingConfig(log_level="WARNING"),
        ),
    )


def _cause(job: Job, error: BaseException, attempt_id: str) -> BaseException:
    """Why the workers ended. When one rank fails, its peers report only that they lost it."""
    if not isinstance(error, ray.train.TrainingFailedError | ray.exceptions.RayError):
        return error
    failures: dict[int, Exception] = {}
    if isinstance(error, ray.train.WorkerGroupError):
        failures = dict(sorted(error.worker_failures.items()))
    for failure in failures.values():
        if isinstance(failure, JobError | RunError | StoreError) and not isinstance(failure, Lost):
            return failure
    with contextlib.suppress(StoreError):
        hang = who_hung(job)
        if hang:
            return Lost(hang)
    dead_ranks = [rank for rank, failure in failures.items() if not isinstance(failure, Lost)]
    if dead_ranks:
        message = f"the process of rank {', '.join(map(str, dead_ranks))} was lost"
        if any(_OUT_OF_MEMORY in str(failures[rank]) for rank in dead_ranks):
            message += " for lack of memory"
        return Lost(f"{message}\n{last_output(attempt_id, dead_ranks)}".strip())
    first_failure = next(iter(failures.values()), error)
    return Lost(str(first_failure).strip())

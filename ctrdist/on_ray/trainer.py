"""Ray Train runs the workers. This side replaces lost ones, and passes on signals and progress."""

import contextlib
import logging
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ctrdist.errors import JobError, RunError, Stopped
from ctrdist.on_ray import worker
from ctrdist.on_ray.preflight import Needs
from ctrdist.run import status
from ctrdist.run.launch import Launch
from ctrdist.run.status import Display
from ctrdist.run.watchdog import who_hung


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its neighbours for NVLink


class _BackendConfig(BackendConfig):
    backend_cls = _Backend


def fit(
    launch: Launch,
    needs: Needs,
    tell: Callable[[str], None],
    signalled: threading.Event,
    on_status: Callable[[dict[str, Any]], None] = lambda facts: None,
    bar: bool = True,
) -> None:
    """Returns once the run has its result, or saves and raises `Stopped` once it is signalled.

    Restarts are made here, as Ray's own retries would also repeat a faulty job.
    """
    job, restarts = launch.job, 0
    status.clear(job.run_dir)
    with contextlib.closing(Display(job.run_dir, tell, bar)) as display:
        while True:
            attempt = in_background(lambda: _attempt(launch, needs))
            began, earlier, told, asked = time.monotonic(), display.facts.get("started"), "", False
            while not wait([attempt], status.poll_seconds(job.run_dir)).done:
                display.refresh()
                on_status(display.facts)
                running = display.facts.get("started") != earlier
                if signalled.is_set() and not (running and "step" in display.facts):
                    raise Stopped("stopped before training went on; the same command resumes")
                if signalled.is_set() and not asked:
                    tell("Saving at the next step. Another signal ends the run at once.")
                    status.ask_to_stop(job.run_dir)
                    asked = True
                if not running and not told and time.monotonic() - began > 30:
                    tell(told := needs.waiting())
            display.refresh()
            on_status(display.facts)
            if not (error := attempt.exception()):
                return
            loss = who_hung(job) or _loss_in(error)
            if (restarts := restarts + 1) > job.resources.max_restarts:
                raise RunError(f"{loss}; resources.max_restarts allows no more restarts")
            tell(f"Restarting ({restarts} of at most {job.resources.max_restarts}): {loss}.")


def _attempt(launch: Launch, needs: Needs) -> None:
    logging.getLogger("ray.train").setLevel(logging.ERROR)
    resources, assignment = (
        launch.job.resources,
        worker.Assignment(launch, needs.device, needs.threads),
    )
    least, most = resources.worker_range
    environment = {"OMP_NUM_THREADS": str(needs.threads)} | resources.env
    with tempfile.TemporaryDirectory() as unused:  # checkpoints go straight to run_dir
        DataParallelTrainer(
            lambda: worker.run(assignment),
            backend_config=_BackendConfig(),
            scaling_config=ray.train.ScalingConfig(
                num_workers=least if least == most else (least, most),
                use_gpu=needs.device == "cuda",
                resources_per_worker=needs.each,
                elastic_resize_monitor_interval_s=resources.resize_seconds,
            ),
            run_config=ray.train.RunConfig(
                storage_path=unused, worker_runtime_env={"env_vars": environment}
            ),
        ).fit()


def _loss_in(error: BaseException) -> str:
    """What was lost. Raises any other failure: when one rank fails, its peers only lose it."""
    if not isinstance(error, ray.train.TrainingFailedError | ray.exceptions.RayError):
        raise error
    failures = {
        rank: getattr(failure, "_base_exc", failure)
        for rank, failure in sorted(getattr(error, "worker_failures", {}).items())
    }
    for failure in failures.values():
        if isinstance(failure, JobError | RunError):
            raise failure from None
    if dead := [str(rank) for rank, f in failures.items() if not isinstance(f, worker.Lost)]:
        memory = "memory" in str(error).lower() and "OutOfMemory" in repr(list(failures.values()))
        return f"the process of rank {', '.join(dead)} was lost" + " for lack of memory" * memory
    return str(next(iter(failures.values()), error)).strip()


def in_background(function: Callable[[], None]) -> Future[None]:
    """Off the main thread, Ray Train leaves SIGINT alone. A daemon doesn't hold up the exit."""

    def run() -> None:
        try:
            function()
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)

    future: Future[None] = Future()
    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def stop_signals() -> Iterator[threading.Event]:
    """The first SIGTERM or SIGINT sets the event. One that comes later interrupts."""

    signalled, first = threading.Event(), 0.0

    def handle(number: int, frame: Any) -> None:
        nonlocal first
        if not signalled.is_set():
            first = time.monotonic()
            signalled.set()
        elif time.monotonic() - first > 1:  # `timeout` sends one to us, and one to our group
            raise KeyboardInterrupt

    main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield signalled
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)

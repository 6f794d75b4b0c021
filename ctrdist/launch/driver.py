"""The steps of `prepare`, `train` and `tune`. Ray is imported only once it is needed."""

import contextlib
import dataclasses
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.base.hardware import cores
from ctrdist.base.process import collector_paused
from ctrdist.config.job import Job, Resources
from ctrdist.daily.source import carry_side_files, check_update
from ctrdist.errors import JobError, require
from ctrdist.launch import trials
from ctrdist.launch.folder import check_not_among_the_rows
from ctrdist.launch.local import train_here
from ctrdist.launch.lock import locked
from ctrdist.launch.resolve import check_model, preparation_for, resolve_run
from ctrdist.launch.restarts import restarting
from ctrdist.launch.stopping import stop_on_signal
from ctrdist.launch.tracking import tracked
from ctrdist.prepare.engine import THREADS, Engine, in_process
from ctrdist.prepare.joining.parts import Shuffle, shuffle_here
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.shards import Prepared
from ctrdist.prepare.summary import describe
from ctrdist.resume.settings import settled
from ctrdist.train import runtime

if TYPE_CHECKING:
    from ctrdist.launch.on_ray.capacity import Needs
    from ctrdist.launch.on_ray.cluster import Cluster

IN_PROCESS_BYTES = 2**28
"""Less input than this is prepared in less time than Ray takes to start."""


class Driver:
    """Holds the connection to Ray, once there is one, with room for `runs` runs at a time."""

    def __init__(self, job: Job, log: Logger, stack: contextlib.ExitStack, runs: int) -> None:
        self.job = job
        self.log = log
        self._stack = stack
        self._runs = runs
        self._cluster: Cluster | None = None
        self.on_cluster = bool(job.resources.cluster_address) or _caller_has_a_cluster()

    def connect(self) -> "Cluster":
        """The first call connects, and the connection lasts as long as the command."""
        from ctrdist.launch.on_ray.cluster import connected

        if self._cluster is None:
            self._cluster = self._stack.enter_context(connected(self.job.resources, self._runs))
        return self._cluster

    @functools.cached_property
    def needs(self) -> "Needs":
        from ctrdist.launch.on_ray.capacity import needs_of

        return needs_of(self.job, self.connect(), self._runs, self.log)

    def prepare(self, preparation: Preparation, to_train: bool = True) -> Prepared:
        existing = preparation.existing()
        large = not existing and preparation.bytes_left() > IN_PROCESS_BYTES
        if self.on_cluster:
            self._check_cluster(preparation, to_train, large)
        elif to_train:
            runtime.check_this_machine(self.job)
        if existing:
            return existing
        # On few cores, threads are faster than Ray's processes.
        on_ray = large and (self.on_cluster or cores() > THREADS)
        with _engine(self.job.resources, on_ray) as (engine, shuffle):
            prepared = restarting(self.job, self.log, lambda: preparation.run(engine, shuffle))
        if to_train:
            self.log(describe(prepared) + "\n")
        return prepared

    def _check_cluster(self, preparation: Preparation, to_train: bool, needs_cpus: bool) -> None:
        from ctrdist.launch.on_ray import preflight

        self.connect()
        needs = self.needs if to_train else None
        if needs_cpus:
            preflight.wait_for_a_cpu(self.log)
        sample: list[str] = []
        for files in preparation.inputs.values():
            sample += [files[0].uri, files[-1].uri]
        preflight.check_nodes(self.job, sample, needs, self.log)


def prepare(job: Job, log: Logger) -> Prepared:
    with _driving(job, log) as driver:
        return driver.prepare(preparation_for(settled(job).job, log), to_train=False)


def train(
    job: Job, log: Logger, on_signals: bool = True, callbacks: Sequence[Any] = ()
) -> dict[str, Any]:
    """With `on_signals`, SIGINT and SIGTERM save and stop. `callbacks` are Ray Train's."""
    with _driving(job, log) as driver:
        alone = job.resources.worker_range == (1, 1) and not driver.on_cluster
        # Training uses torch's default process group, so it can't join a caller's.
        in_this_process = alone and not callbacks and not dist.is_initialized()
        if not in_this_process:
            with collector_paused():
                from ctrdist.launch.on_ray import trainer

            trainer.check_head_is_picklable(job)
        spec = resolve_run(job, driver.prepare, log)
        with tracked(spec.job, log):
            if spec.finished:
                log(f"The run in {job.run_dir} is already finished.")
            elif in_this_process:
                with _stop_event(on_signals) as stop:
                    train_here(spec, log, stop)
            else:
                needs = driver.needs
                with _stop_event(on_signals) as stop:
                    trainer.train_on_ray(spec, needs, log, stop, callbacks=callbacks)
    return dict(storage.read_json(job.folder.result))


def tune(job: Job, log: Logger) -> list[trials.Record]:
    """Started again, it keeps the trials that have ended, and resumes the others."""
    from ctrdist.launch.on_ray.tune import schedule

    if not job.tune:
        raise JobError("the job has no `tune` section; see docs/tuning.md")
    numbers = range(job.tune.trials)
    concurrent = job.tune.concurrent
    job = settled(job, job.folder.trial(0).uri).job  # so that all trials get the same defaults
    if "valid" not in job.data.splits:
        raise JobError("tune needs data.valid, or data.split.valid")
    for number in numbers:
        check_model(trials.trial_job(job, number))
    if len({trials.trial_job(job, number).predicts_next_items for number in numbers}) > 1:
        raise JobError("tune.space: two_tower needs other rows than sasrec and hstu; tune it alone")
    with _driving(job, log, concurrent) as driver:
        records = [trials.record(job, number) for number in numbers]
        if None in records:
            prepared = driver.prepare(preparation_for(trials.trial_job(job, 0), log))
            splits = {name: split for name, split in prepared.splits.items() if name != "test"}
            schedule(job, dataclasses.replace(prepared, splits=splits), driver.needs, log)
        best_first = trials.conclude(job)
    log(f"The best job is {job.run_dir}/best.yaml.")
    return best_first


def _stop_event(on_signals: bool) -> contextlib.AbstractContextManager[threading.Event]:
    return stop_on_signal() if on_signals else contextlib.nullcontext(threading.Event())


@contextlib.contextmanager
def _driving(job: Job, log: Logger, runs: int = 1) -> Iterator[Driver]:
    if job.log.mlflow:
        require("mlflow", "mlflow")
    check_not_among_the_rows(job)  # these come before the lock is written
    if job.train.update_from:
        check_update(job)
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(job.run_dir, log))
        if job.train.update_from:
            carry_side_files(job)
        yield Driver(job, log, stack, runs)


@contextlib.contextmanager
def _engine(resources: Resources, on_ray: bool) -> Iterator[tuple[Engine, Shuffle]]:
    """If this starts Ray, it also stops it, so that a local worker has the cores to itself."""
    if not on_ray:
        yield in_process, shuffle_here
        return
    from ctrdist.launch.on_ray.cluster import connected
    from ctrdist.launch.on_ray.shuffle import shuffle_on_ray
    from ctrdist.launch.on_ray.spread import spread

    with connected(resources):
        yield spread, shuffle_on_ray


def _caller_has_a_cluster() -> bool:
    """Whether the calling program has joined a Ray cluster that is more than this machine."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    live_nodes = [node for node in ray.nodes() if node["Alive"]]
    return len(live_nodes) > 1 or "CPU" not in ray.cluster_resources()

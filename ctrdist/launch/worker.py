"""What one worker does from start to end, once it has joined its process group."""

import contextlib
import socket
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist

from ctrdist.base.collectives import all_gathered
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.save import Saver
from ctrdist.launch.finish import finish
from ctrdist.launch.limits import set_up_seconds
from ctrdist.launch.start import start
from ctrdist.launch.watchdog import watched
from ctrdist.loading.batch import Reading
from ctrdist.loading.requests import RoutedBatch, read_routed
from ctrdist.loading.routes import RankRoutes
from ctrdist.loading.traffic import traffic_of
from ctrdist.train.callback import Callback
from ctrdist.train.health import Health
from ctrdist.train.loop import train_to_the_end
from ctrdist.train.metrics_log import MetricsLog
from ctrdist.train.monitor import Monitor
from ctrdist.train.saving import SaveSchedule, Saving
from ctrdist.train.spec import RunSpec
from ctrdist.train.status import Status
from ctrdist.train.step import Trainer
from ctrdist.train.tracing import Tracing

Stream = Callable[[Reading, RankRoutes], Iterable[RoutedBatch]]


def work(
    spec: RunSpec,
    device: torch.device,
    stream: Stream = read_routed,
    node: str = socket.gethostname(),
    gpu_bytes: int | None = None,
    status: Status | None = None,
    watchdog: bool = True,
) -> None:
    """Trains, resuming from the newest intact checkpoint if any, and writes `result.json`.

    See `Trainer` for `node` and `gpu_bytes`. On rank 0, `status` publishes the progress.
    """
    job = spec.job
    rank, world = dist.get_rank(), dist.get_world_size()
    status = status or Status(job.run_dir)
    trainer: Trainer | None = None

    def watching(seconds: float) -> contextlib.AbstractContextManager[None]:
        if not watchdog:
            return contextlib.nullcontext()
        return watched(job, rank, world, lambda: trainer.clock.laps if trainer else 0, seconds)

    with contextlib.ExitStack() as stack:
        if rank == 0:
            stack.enter_context(status.published())
        with watching(set_up_seconds(spec)):
            trainer = _trainer(spec, device, node, gpu_bytes)
            all_gathered(None)  # waits for every rank, and for GPUs that are still clearing tables
        stack.enter_context(watching(job.resources.timeout_seconds))
        status.facts["nodes"] = trainer.tables.nodes
        if job.train.compile is True and not trainer.compiled:
            status.log("Warning: train.compile needs g++, so the head runs uncompiled.")
        progress = start(spec, trainer, status.log)
        log = None
        if rank == 0:
            log = stack.enter_context(contextlib.closing(MetricsLog(job.folder, progress.step)))
        monitor = Monitor(trainer, status, log, progress.step, spec.steps)

        if not progress.finished(job, spec.origin.epoch_steps):
            reading = spec.reading(rank, world, range(progress.step, spec.steps))
            batches = stream(reading, trainer.tables.routes)
            with contextlib.closing(_saver(spec, trainer, status, log)) as saver:
                callbacks = _callbacks(spec, trainer, progress, monitor, saver)
                schedule = SaveSchedule(job, status)
                progress = train_to_the_end(spec, trainer, progress, batches, schedule, callbacks)
        finish(spec, trainer, progress, monitor.steady_work(), log, status.log)


def _trainer(spec: RunSpec, device: torch.device, node: str, gpu_bytes: int | None) -> Trainer:
    split = spec.prepared.splits["train"]
    rank, world = dist.get_rank(), dist.get_world_size()
    traffic = None
    if rank == 0 and world > 1:
        traffic = traffic_of(spec.reading(rank, world, range(spec.steps)))
    return Trainer(
        spec.job,
        spec.layout,
        device,
        label_mean=split.label_means,
        label_deviation=split.label_deviations,
        rows=spec.rows,
        node=node,
        gpu_bytes=gpu_bytes,
        traffic=traffic,
        epoch_steps=spec.origin.epoch_steps,
    )


def _saver(spec: RunSpec, trainer: Trainer, status: Status, log: MetricsLog | None) -> Saver:
    """Rank 0 also saves the encoder, and stores its log before each checkpoint counts."""
    if not log:
        return Saver(spec.origin, trainer.state_to_save, fitted={})
    return Saver(
        spec.origin,
        trainer.state_to_save,
        fitted=spec.prepared.encoder(spec.job).fitted,
        before_commit=log.store,
        on_saved=lambda uri: status.facts.update(checkpoint=uri),
    )


def _callbacks(
    spec: RunSpec, trainer: Trainer, progress: Progress, monitor: Monitor, saver: Saver
) -> list[Callback]:
    callbacks: list[Callback] = [monitor]
    if trainer.rank == 0 and spec.job.log.trace_steps:
        first, last = spec.job.log.trace_steps
        callbacks.append(Tracing(spec.job.folder, first, last, progress.step))
    # A broken model must not be saved, and a failure names the last checkpoint that was.
    callbacks.append(Health(spec, trainer, before_failing=saver.wait))
    callbacks.append(Saving(saver, trainer.clock))
    return callbacks

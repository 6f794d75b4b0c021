"""What one worker does from start to end, once it has joined its process group."""

import contextlib
import functools
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ctrdist import storage
from ctrdist.checkpoint import stored
from ctrdist.checkpoint.load import first_good
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.save import Saver
from ctrdist.errors import Stopped
from ctrdist.launch.gate import check_new_model
from ctrdist.launch.start import restore, start
from ctrdist.launch.watchdog import watched
from ctrdist.loading.batch import Batch, Reading, read_ahead
from ctrdist.stored.history import read_updates
from ctrdist.train.evidence import evidence_on
from ctrdist.train.health import CHECK_EVERY_STEPS, CHECKED_ROWS, Health
from ctrdist.train.loop import Stepped, evaluate, training_steps
from ctrdist.train.monitor import Monitor
from ctrdist.train.spec import RunSpec
from ctrdist.train.status import Status
from ctrdist.train.step import Trainer

Stream = Callable[[Reading], Iterable[Batch]]


def work(
    spec: RunSpec,
    device: torch.device,
    stream: Stream = read_ahead,
    node: str = socket.gethostname(),
    gpu_bytes: int | None = None,
    status: Status | None = None,
    watchdog: bool = True,
) -> None:
    """Trains, resuming from the newest intact checkpoint if any, and writes `result.json`.

    See `Trainer` for `node` and `gpu_bytes`. On rank 0, `status` publishes the progress.
    """
    job, split = spec.job, spec.prepared.splits["train"]
    rank, world, status = dist.get_rank(), dist.get_world_size(), status or Status(job.run_dir)
    with contextlib.ExitStack() as stack:
        rows, trainer = split.rows * job.train.epochs, None
        if rank == 0:
            stack.enter_context(status.published())
        if watchdog:
            stack.enter_context(
                watched(job, rank, world, lambda: trainer.clock.laps if trainer else 0)
            )
        trainer = Trainer(
            job,
            spec.layout,
            device,
            split.label_means,
            rows,
            node,
            gpu_bytes,
            split.label_deviations,
        )
        status.facts["nodes"] = trainer.tables.nodes
        if job.train.compile is True and not trainer.compiled:
            status.log("Warning: train.compile needs g++, so the head runs uncompiled.")
        progress, steps = (
            start(spec, trainer, status.log),
            spec.origin.epoch_steps * job.train.epochs,
        )
        monitor = Monitor(trainer, status, progress.step, steps)
        if monitor.metrics_log:
            stack.callback(monitor.metrics_log.close)
        if not progress.finished(job, spec.origin.epoch_steps):
            progress = _train(spec, monitor, progress, stream)
        _finish(spec, monitor, progress)


def _train(spec: RunSpec, monitor: Monitor, progress: Progress, stream: Stream) -> Progress:
    job, trainer, order = spec.job, monitor.trainer, spec.order
    steps = range(progress.step, order.steps * job.train.epochs)
    batches = stream(spec.reading(trainer.rank, trainer.world, steps))
    place = trainer.rank, trainer.world, job.validation.max_rows
    valid = (
        functools.partial(spec.held_out, "valid", *place) if "valid" in job.data.splits else None
    )
    fitted = spec.prepared.encoder(job).fitted if trainer.rank == 0 else {}
    store_log = monitor.metrics_log.store if monitor.metrics_log else lambda: None

    def on_saved(uri: str) -> None:
        monitor.status.facts["checkpoint"] = uri

    saver = Saver(spec.origin, trainer.state_to_save, fitted, store_log, on_saved)
    stepping = training_steps(trainer, batches, order, progress, valid)
    health = Health(spec, trainer)
    monitor.trace(progress.step)
    with contextlib.closing(saver):
        for stepped, save, stop in _with_decisions(stepping, monitor):
            monitor.observe(stepped)
            progress = stepped.progress
            if save or stop or stepped.valid or progress.step % CHECK_EVERY_STEPS == 0:
                health.check(progress, stepped.valid, before_failing=saver.wait)
            if save or stop:
                saver.save(progress)
            saver.wait() if stop or stepped.last else saver.check()
            trainer.clock.lap("saving")
            if stop and not stepped.last:
                raise Stopped(
                    f"stopped and saved at step {progress.step:,}; the same command resumes"
                )
    return progress


def _with_decisions(
    steps: Iterable[Stepped], monitor: Monitor
) -> Iterator[tuple[Stepped, bool, bool]]:
    """Yields (step, save, stop). Rank 0 decides for all, from its clock and the `stop` file.

    Rank 0 broadcasts the decision asynchronously over gloo, so the GPU never blocks on it. It
    takes effect one step later.
    """
    job, saved_at = monitor.job, time.monotonic()
    timeout = timedelta(seconds=job.resources.timeout_seconds + 60)
    group, decision, sent = dist.new_group(backend="gloo", timeout=timeout), torch.zeros(2), None
    for stepped in steps:
        if sent:
            sent.wait()
        (overdue, stop), step = map(bool, decision.tolist()), stepped.progress.step
        regular = job.checkpoint.every_steps and step % job.checkpoint.every_steps == 0
        save = bool(overdue or regular or stepped.last or step == stepped.progress.best_step)
        saved_at = time.monotonic() if save else saved_at
        decision[0] = time.monotonic() - saved_at > (job.checkpoint.every_seconds or float("inf"))
        decision[1] = monitor.status.stop_asked
        if monitor.trainer.world > 1 and not (stop or stepped.last):
            sent = dist.broadcast(decision, 0, group, async_op=True)
        yield stepped, save, stop


def _finish(spec: RunSpec, monitor: Monitor, progress: Progress) -> None:
    job, trainer = spec.job, monitor.trainer
    _, _, trained, skipped = map(int, trainer.totals.tolist())
    (health := Health(spec, trainer)).check(progress)
    result: dict[str, Any] = {"steps": progress.step, "rows_trained": trained}
    speed, chosen = monitor.speed(), stored.folder(job.run_dir, progress.step)
    if progress.best_step not in (None, progress.step):
        uris = [stored.folder(job.run_dir, progress.best_step or 0), chosen]
        on_progress = functools.partial(trainer.clock.lap, "evaluation")
        best = first_good(uris, lambda c: restore(trainer, c, on_progress), monitor.status.log)
        chosen = best.uri if best else chosen
    curves: dict[str, Any] = {}
    evidence = {}
    for split in ("valid", "test"):
        result[split] = curves[split] = None
        if split in spec.prepared.splits:
            evidence[split] = evidence_on(spec, trainer, split)
            result[split], curves[split] = evidence[split].metrics, evidence[split].curves
        health.check(progress, result[split], split)
    sample = spec.held_out("train", trainer.rank, trainer.world, CHECKED_ROWS)
    result["training_sample"] = evaluate(trainer, sample).report()
    health.check(progress, result["training_sample"], "train")
    if spec.update and "valid" in evidence:
        check_new_model(spec, evidence["valid"], monitor.status.log)
    if ((result["valid"] or {}).get("normalised_entropy") or 0) > 2:
        monitor.status.log(
            "Warning: the validation log loss is more than twice that of always predicting the "
            "click rate. Lower train.lr and tables.lr, or train for fewer epochs."
        )
    result |= {
        "rows_skipped": skipped,
        "checkpoint": chosen.rpartition("/")[2],
        "data_fingerprint": spec.origin.data,
        "best_step": progress.best_step,
        "nodes": monitor.status.facts["nodes"],
        "device": trainer.device.type,
        "precision": "bf16" if trainer.bf16 else "fp32",
        "compiled": trainer.compiled,
        **speed,
        "tables": [asdict(table) for table in trainer.tables.plan.tables],
    }
    if monitor.metrics_log:
        if spec.update:
            own = read_updates(job.run_dir)[-1]
            result |= {"before": own["before"], "ids": own["ids"]}
            result["accepted"] = own.get("findings", [])
        monitor.metrics_log.store()
        storage.remove(job.folder.failure)
        storage.write_json(job.folder.curves, curves)
        storage.write_json(job.folder.result, result)

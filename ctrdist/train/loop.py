"""The training loop: a generator that yields after each step, so the caller can log and save."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ctrdist.checkpoint.progress import Progress
from ctrdist.config.job import Job
from ctrdist.loading.batch import Batch
from ctrdist.loading.order import Order
from ctrdist.metrics.accumulator import JobMetrics
from ctrdist.train.feed import feed
from ctrdist.train.optimizers import scheduled_lr_scale
from ctrdist.train.step import Trainer


@dataclass(frozen=True)
class Stepped:
    """The outcome of one step."""

    progress: Progress
    lr_scale: float
    valid: dict[str, Any] | None
    last: bool


def training_steps(
    trainer: Trainer,
    batches: Iterable[Batch],
    order: Order,
    progress: Progress,
    validation_batches: Callable[[], Iterable[Batch]] | None,
) -> Iterator[Stepped]:
    job = trainer.job
    steps, every = order.steps * job.train.epochs, job.validation.every_steps or order.steps
    for batch in feed(batches, trainer.tables, trainer.clock):
        rows = min(order.batch_size, order.rows - progress.step % order.steps * order.batch_size)
        lr_scale = scheduled_lr_scale(job.train, progress.step, steps) * progress.plateau_lr_scale
        trainer.step(batch, progress.step, rows, lr_scale)
        progress, valid = replace(progress, step=progress.step + 1), None
        if validation_batches and not (progress.step % every and progress.step % order.steps):
            valid = evaluate(trainer, validation_batches()).report()
            progress = _after_validation(progress, valid[job.metric], job)
        yield Stepped(progress, lr_scale, valid, progress.finished(job, order.steps))
        if progress.finished(job, order.steps):
            return


def evaluate(
    trainer: Trainer, batches: Iterable[Batch], kept: list[Tensor] | None = None
) -> JobMetrics:
    """Adds to `kept` a [3, rows, tasks] for each batch: the logits, labels and weights."""
    metrics = JobMetrics(trainer.job, trainer.device)
    with trainer.clock.counting_as("evaluation"):
        for batch in feed(batches, trainer.tables, trainer.clock):
            metrics.add(logits := trainer.logits(batch), batch.labels, batch.weights)
            if kept is not None:
                weights = logits.new_ones(len(logits)) if batch.weights is None else batch.weights
                kept.append(torch.stack([logits, batch.labels, weights[:, None].expand_as(logits)]))
        metrics.join_workers()
        for _, labels, weights in kept or ():
            weights *= metrics.pending.row_factors(labels)
    return metrics


def _after_validation(progress: Progress, value: float | None, job: Job) -> Progress:
    """Records a new best value of the job's metric, or lowers the learning rates on a plateau."""
    if value is None:
        return progress
    if progress.best is None or job.deciding_metric.gain(value - progress.best) > 0:
        return replace(progress, best=value, best_step=progress.step, since_best=0)
    since_best, settings = progress.since_best + 1, job.validation
    factor = 1 if since_best % settings.plateau_patience else settings.plateau_factor
    scale = progress.plateau_lr_scale * factor
    return replace(progress, since_best=since_best, plateau_lr_scale=scale)

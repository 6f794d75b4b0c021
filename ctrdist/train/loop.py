"""The training loop: a generator of progress, which logging and saving consume."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ctrdist.config.job import Job
from ctrdist.data.batch import Batch
from ctrdist.data.order import Order
from ctrdist.train.feed import feed
from ctrdist.train.metrics import Metrics
from ctrdist.train.optimizers import rate_factor
from ctrdist.train.progress import Progress
from ctrdist.train.step import Trainer


@dataclass(frozen=True)
class Stepped:
    progress: Progress
    rate_factor: float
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
    for fed in feed(batches, trainer.tables, trainer.clock):
        rows = min(order.batch_size, order.rows - progress.step % order.steps * order.batch_size)
        factor = rate_factor(job.train, progress.step, steps) * progress.rate_cut
        trainer.step(fed, progress.step, rows, factor)
        progress, valid = replace(progress, step=progress.step + 1), None
        if validation_batches and not (progress.step % every and progress.step % order.steps):
            valid = evaluate(trainer, validation_batches()).result()
            progress = _judged(progress, valid[job.metric], job)
        yield Stepped(progress, factor, valid, progress.finished(job, order.steps))
        if progress.finished(job, order.steps):
            return


def evaluate(trainer: Trainer, batches: Iterable[Batch]) -> Metrics:
    metrics = Metrics(trainer.job.task, trainer.device)
    with trainer.clock.all_to("evaluation"):
        for fed in feed(batches, trainer.tables, trainer.clock):
            metrics.add(trainer.logits(fed), fed.labels, fed.weights)
        metrics.join_workers()
    return metrics


def _judged(progress: Progress, value: float | None, job: Job) -> Progress:
    if value is None:
        return progress
    sign = -1 if job.metric == "auc" else 1
    if progress.best is None or sign * value < sign * progress.best:
        return replace(progress, best=value, best_step=progress.step, since_best=0)
    since_best, settings = progress.since_best + 1, job.validation
    cut = 1 if since_best % settings.plateau_patience else settings.plateau_factor
    return replace(progress, since_best=since_best, rate_cut=progress.rate_cut * cut)

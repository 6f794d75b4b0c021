"""The training loop. Logging, the health checks and saving are its callbacks."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ctrdist.checkpoint.progress import Progress
from ctrdist.config.job import Job
from ctrdist.errors import Stopped
from ctrdist.loading.requests import RoutedBatch
from ctrdist.metrics.reports import Report, deciding_value
from ctrdist.train.callback import Callback, Stepped
from ctrdist.train.evidence import evaluate
from ctrdist.train.feed import feed
from ctrdist.train.saving import SaveSchedule
from ctrdist.train.schedule import scheduled_lr_scale, validates_after
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer


def train_to_the_end(
    spec: RunSpec,
    trainer: Trainer,
    progress: Progress,
    batches: Iterable[RoutedBatch],
    schedule: SaveSchedule,
    callbacks: Sequence[Callback],
) -> Progress:
    """Raises `Stopped`, once all is saved, if the run is asked to stop before its end."""
    job, order = spec.job, spec.order
    for batch in feed(batches, trainer.tables, trainer.clock):
        records_left = order.rows - progress.step % order.steps * order.batch_size
        batch_rows = min(records_left, order.batch_size) * job.train.batch_size // order.batch_size
        lr_scale = scheduled_lr_scale(job.train, progress.step, order.steps)
        lr_scale *= progress.plateau_lr_scale
        trainer.step(batch, progress.step, batch_rows, lr_scale)
        progress = replace(progress, step=progress.step + 1)

        valid = _validation_if_due(spec, trainer, progress.step)
        if valid:
            progress = _after_validation(progress, deciding_value(job, valid), job)
        is_last = progress.finished(job, order.steps)
        saves, stops = schedule.after_step(progress, is_last)
        stepped = Stepped(progress, lr_scale, valid, is_last, saves, stops)
        for callback in callbacks:
            callback.after_step(stepped)
        if is_last:
            break
        if stops:
            raise Stopped(f"stopped and saved at step {progress.step:,}; the same command resumes")
    return progress


def _validation_if_due(spec: RunSpec, trainer: Trainer, steps_taken: int) -> Report | None:
    is_due = validates_after(spec.job, steps_taken - 1, spec.origin.epoch_steps)
    if not is_due or "valid" not in spec.job.data.splits:
        return None
    return evaluate(spec, trainer, "valid", spec.job.validation.max_rows).report()


def _after_validation(progress: Progress, value: float | None, job: Job) -> Progress:
    """Records a new best value of the job's metric, or lowers the learning rates on a plateau."""
    if value is None:
        return progress
    if progress.best is None or job.deciding_metric.gain(value - progress.best) > 0:
        return replace(progress, best=value, best_step=progress.step, since_best=0)
    progress = replace(progress, since_best=progress.since_best + 1)
    if progress.since_best % job.validation.plateau_patience:
        return progress
    lr_scale = progress.plateau_lr_scale * job.validation.plateau_factor
    return replace(progress, plateau_lr_scale=lr_scale)

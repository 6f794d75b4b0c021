"""Fails a run whose model is broken, with the likely cause and the last good checkpoint."""

from collections.abc import Callable
from typing import NoReturn

import torch.distributed as dist

from ctrdist import storage
from ctrdist.checkpoint.progress import Progress, skipped_too_many
from ctrdist.errors import Diverged
from ctrdist.metrics.reports import Report, by_task
from ctrdist.train import diagnosis
from ctrdist.train.callback import Stepped
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

CHECK_EVERY_STEPS = 100
"""A check waits for the GPU, so it is made only this often, and at validations and saves."""
CHECKED_ROWS = 4096
"""The final model scores this many training rows, where overfitting can't explain a high loss."""


class Health:
    """A `Callback`, which must come before `Saving`. Its checks raise `Diverged`.

    Every rank makes the same calls. All see the same totals and metrics, and so fail together.
    """

    def __init__(
        self, spec: RunSpec, trainer: Trainer, before_failing: Callable[[], None] = lambda: None
    ) -> None:
        self._spec = spec
        self._job = spec.job
        self._trainer = trainer
        self._before_failing = before_failing

    def after_step(self, stepped: Stepped) -> None:
        if stepped.saves or stepped.valid or stepped.progress.step % CHECK_EVERY_STEPS == 0:
            self.check_skipped_rows(stepped.progress)
        if stepped.valid:
            self.check_scores(stepped.progress, stepped.valid, "valid")

    def check_skipped_rows(self, progress: Progress) -> None:
        totals = self._trainer.totals.read()
        trained, skipped = int(totals.trained_rows), int(totals.skipped_rows)
        is_finished = progress.finished(self._job, self._spec.origin.epoch_steps)
        if is_finished and not trained:
            self._fail(progress, "no batch had a finite loss", "train")
        run_rows = trained + skipped if is_finished else self._spec.rows
        if skipped_too_many(self._job, trained, skipped, run_rows):
            problem = (
                f"{skipped / (trained + skipped):.0%} of the rows were skipped, as their batch's "
                "loss or gradient was not finite (train.max_skipped_share is "
                f"{self._job.train.max_skipped_share:g})"
            )
            self._fail(progress, problem, "train")

    def check_scores(self, progress: Progress, metrics: Report, split: str) -> None:
        for task, task_metrics in enumerate(by_task(metrics)):
            if problem := self._problem_of_scores(task, task_metrics, split):
                self._fail(progress, problem, split)

    def _problem_of_scores(self, number: int, metrics: Report, split: str) -> str | None:
        task = self._job.all_tasks[number]
        which = f" for {task.name!r}" if self._job.tasks else ""
        if count := metrics.get("rows_not_finite"):
            rows = max(count, metrics["rows"])
            return f"{count:,} of {rows:,} {split} rows got a score{which} that is not finite"
        if split != "train":
            return None
        limit = task.objective.broken_past(
            self._job, lambda: diagnosis.label_deviation(self._spec, number, CHECKED_ROWS)
        )
        value = metrics[limit.metric]
        if value is not None and value > limit.most:
            title = task.objective.metric(limit.metric).title
            return f"its {title}{which} on training rows is {value:.3g}"
        return None

    def _fail(self, progress: Progress, problem: str, split: str) -> NoReturn:
        self._before_failing()
        message = [self._record_failure(progress, problem, split) if dist.get_rank() == 0 else ""]
        dist.broadcast_object_list(message)
        raise Diverged(message[0])

    def _record_failure(self, progress: Progress, problem: str, split: str) -> str:
        cause = diagnosis.likely_cause(self._spec, self._trainer.network, split)
        good = diagnosis.last_good_checkpoint(self._job, self._trainer.totals.read().trained_rows)
        way_back = (
            f"The last good checkpoint is {good}" if good else "No checkpoint is known to be good"
        )
        message = f"the model is broken at step {progress.step:,}: {problem}. {cause}. {way_back}"
        failure = {"step": progress.step, "message": message, "last_good_checkpoint": good}
        storage.write_json(self._job.folder.failure, failure)
        return message

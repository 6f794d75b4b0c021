"""Fails a run whose model is broken, with the likely cause and the last good checkpoint."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch.distributed as dist

from ctrdist import storage
from ctrdist.checkpoint.progress import Progress, skipped_too_many
from ctrdist.checkpoint.stored import committed, open_checkpoint
from ctrdist.errors import Damaged, Diverged
from ctrdist.formats.arrays import is_list
from ctrdist.loading.order import dealt
from ctrdist.metrics.reports import by_task
from ctrdist.prepare.shards import UNIT_ROWS, read_units
from ctrdist.stored.history import read_lines
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

CHECK_EVERY_STEPS = 100
"""A check waits for the GPU, so it is made only this often, and at validations and saves."""
CHECKED_ROWS = 4096
"""The final model scores this many training rows, where overfitting can't explain a high loss."""
_LARGE = 1e4
"""An input of this size can make a loss overflow."""
_SEARCHED_UNITS = 16


class Health:
    """Every rank makes the same calls. All see the same totals and metrics, and fail together."""

    def __init__(self, spec: RunSpec, trainer: Trainer) -> None:
        self._spec, self._trainer, self._job = spec, trainer, spec.job
        self._rows = spec.prepared.splits["train"].rows * spec.job.train.epochs

    def check(
        self,
        progress: Progress,
        metrics: dict[str, Any] | None = None,
        split: str = "valid",
        before_failing: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises `Diverged` if too many rows were skipped, or if `metrics` show broken scores."""
        job, (trained, skipped) = self._job, map(int, self._trainer.totals[2:].tolist())
        finished = progress.finished(job, self._spec.origin.epoch_steps)
        if finished and not trained:
            problem, split = "no batch had a finite loss", "train"
        elif skipped_too_many(job, trained, skipped, trained + skipped if finished else self._rows):
            split, share = "train", job.train.max_skipped_share
            problem = (
                f"{skipped / (trained + skipped):.0%} of the rows were skipped, as their batch's "
                f"loss or gradient was not finite (train.max_skipped_share is {share:g})"
            )
        else:
            tasks = enumerate(by_task(metrics) if metrics else ())
            problems = (self._broken_scores(task, own, split) for task, own in tasks)
            if not (problem := next(filter(None, problems), "")):
                return
        before_failing()
        self._fail(progress, problem, split)

    def _broken_scores(self, task: int, metrics: dict[str, Any], split: str) -> str:
        which = f" for {self._job.all_tasks[task].name!r}" * bool(self._job.tasks)
        if count := metrics.get("rows_not_finite"):
            rows = max(count, metrics["rows"])
            return f"{count:,} of {rows:,} {split} rows got a score{which} that is not finite"
        if split != "train":
            return ""
        objective = self._job.all_tasks[task].objective
        limit = objective.broken_past(self._job, lambda: self._label_deviation(task))
        if (value := metrics.get(limit.metric) or 0) > limit.most:
            title = objective.metric(limit.metric).title
            return f"its {title}{which} on training rows is {value:.3g}"
        return ""

    def _label_deviation(self, task: int) -> float:
        """From a sample, because older prepared data doesn't have it."""
        labels = self._sample("train", CHECKED_ROWS)[self._spec.layout.labels[task]].to_numpy()
        errors = labels.astype(float) - self._spec.prepared.splits["train"].label_means[task]
        return float(np.sqrt(np.nanmean(errors**2)))

    def _sample(self, split: str, rows: int) -> pa.Table:
        shards = self._spec.prepared.splits[split].shards
        uris, turns = list(shards), dealt(tuple(shards.values()), rows, 0, 1)
        return read_units((uris[turn.unit[0]], turn.unit[1]) for turn in turns if turn.unit)

    def _fail(self, progress: Progress, problem: str, split: str) -> NoReturn:
        message = [""]
        if dist.get_rank() == 0:
            good = self._last_good_checkpoint()
            message[0] = (
                f"the model is broken at step {progress.step:,}: {problem}. {self._cause(split)}. "
                + (
                    f"The last good checkpoint is {good}"
                    if good
                    else "No checkpoint is known to be good"
                )
            )
            failure = {"step": progress.step, "message": message[0], "last_good_checkpoint": good}
            storage.write_json(self._job.folder.failure, failure)
        dist.broadcast_object_list(message)
        raise Diverged(message[0])

    def _last_good_checkpoint(self) -> str | None:
        """The newest one whose weights went on to give a finite loss, and for clicks a sane one."""
        trained, lines = int(self._trainer.totals[2]), read_lines(self._job.run_dir)
        worst = sum(
            t.weight * t.objective.highest_sane_loss(self._job) for t in self._job.all_tasks
        )
        high = [line["step"] for line in lines if (line["loss"] or 0) > worst]
        for uri in committed(self._job.run_dir):
            with contextlib.suppress(Damaged):
                checkpoint = open_checkpoint(uri)
                before_high = checkpoint.progress.step < min(high, default=math.inf) - 1
                if before_high and checkpoint.rows_trained_and_skipped()[0] < trained:
                    return uri
        return None

    def _cause(self, split: str) -> str:
        train, tables = self._job.train, self._job.tables
        rates = f"train.lr={train.lr:g} with {train.optimizer}, "
        rates += f"tables.lr={tables.lr:g} with {tables.optimizer}"
        size, column, advice = max(self._largest_inputs(split))
        if size < _LARGE:
            return (
                f"The likely cause is too high a learning rate ({rates}); lower it in a new run_dir"
            )
        return (
            f"The likely cause is the column {column!r}, which reaches {size:.3g}; {advice}. If "
            f"not, lower the learning rates ({rates})"
        )

    def _largest_inputs(self, split: str) -> list[tuple[float, str, str]]:
        """(the largest magnitude, column, advice) for each input, in a sample of the split."""
        layout, data, objectives = self._spec.layout, self._job.data, self._job.all_tasks
        labels = dict(zip(layout.labels, objectives, strict=True))
        if self._trainer.network.label_moments is not None:  # their size can't matter
            labels = {}
        inputs = {
            **{column: (objective.label, "rescale it") for column, objective in labels.items()},
            **{f"vector{k}": (name, "rescale it") for k, name in enumerate(layout.vectors)},
            "weight": (data.weight or "", "rescale it"),
            **{
                f"x{j}": (n, "give it `scale: log` or `buckets`")
                for j, n in enumerate(layout.numbers)
            },
            **{f"value{i}": (x.field, "rescale its values") for i, x in enumerate(layout.lookups)},
        }
        rows = self._sample(split, _SEARCHED_UNITS * UNIT_ROWS)
        found = []
        for name in inputs.keys() & rows.column_names:
            values = pc.list_flatten(rows[name]) if is_list(rows[name].type) else rows[name]
            found.append((float(np.nanmax(np.abs(values), initial=0)), *inputs[name]))
        return found

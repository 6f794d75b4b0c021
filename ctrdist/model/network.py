"""The model without its embedding tables: embeddings and dense features in, logits out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.layout import CROSSES, TRAIN_ONLY, Layout
from ctrdist.model.heads import head_class, what_it_reads
from ctrdist.model.inputs import Groups, Inputs, Pooled
from ctrdist.model.positions import Positions
from ctrdist.model.usual_offset import newton_sums


class Network(nn.Module):
    def __init__(
        self,
        job: Job,
        layout: Layout,
        label_mean: float | Sequence[float] = 0.5,
        label_deviation: Sequence[float] = (),
    ) -> None:
        """`label_mean` is that of each task, or one for all. The scores start at it."""
        super().__init__()
        self.tasks = job.all_tasks
        self.objectives = [task.objective for task in self.tasks]
        self.correction = math.log(job.data.keep_negatives)
        self._is_funnel = any(task.after is not None for task in self.tasks)
        self._scores_alike = not self._is_funnel and len(set(self.objectives)) == 1
        head, task_count = head_class(job.model), len(self.tasks)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.train.seed)
            any_widths = getattr(head, "any_widths", False)
            self.inputs = Inputs(job, layout, what_it_reads(job.model), any_widths)
            self.dim = self.inputs.dim
            numeric_shape = self.inputs.shape.numeric, self.dim + self.inputs.weights
            self.numeric_rows = nn.Parameter(torch.randn(numeric_shape) * job.model.init_std)
            self.head = head(job.model, self.inputs.shape)
        self.group_widths = {CROSSES: task_count, TRAIN_ONLY: task_count} | {
            layout.lookups[i].group: dim + self.inputs.weights
            for i, dim in self.inputs.lookups.items()
        }
        self.widths = {lookup.table: self.group_widths[lookup.group] for lookup in layout.lookups}
        """The width of each table's rows."""
        means = label_mean if isinstance(label_mean, Sequence) else [label_mean] * task_count
        deviations = label_deviation or [1] * task_count
        self.label_moments = _label_moments(job, self.head, means, deviations)
        """[2, tasks]: a linear objective's logit is mean + deviation · the head's output, so that
        the label's unit changes nothing. None if no task needs that."""
        biases = [self._first_bias(task, means) for task in range(task_count)]
        self.bias = nn.Parameter(torch.tensor(biases))
        has_train_only = TRAIN_ONLY in layout.groups
        self.usual_offset = nn.Buffer(torch.zeros(task_count)) if has_train_only else None
        """What scoring adds in place of the `train_only` features. The trainer estimates it."""
        self.calibration: Tensor | None = None
        """[2, tasks]: the slope and offset of a calibrated bundle's logits."""

    def forward(
        self, dense_features: Tensor, vectors: Groups, positions: Sequence[Positions] = ()
    ) -> Tensor:
        """[batch, dense width], the looked-up groups and each history's positions → [batch, tasks]

        Outside training, logits are corrected for the down-sampling of negatives.
        """
        return self.pooled_logits(dense_features, self.inputs.pool_histories(vectors, positions))

    def pooled_logits(self, dense_features: Tensor, pooled: Pooled) -> Tensor:
        logits = self.joint(self.separate_logits(dense_features, pooled))
        if self.calibration is None:
            return logits
        slope, offset = self.calibration.unbind()
        return logits * slope + offset

    def separate_logits(self, dense_features: Tensor, pooled: Pooled) -> Tensor:
        """[batch, tasks], in which a task with `after` is still conditional on the earlier one."""
        logits = self.head(self.inputs(dense_features, pooled, self.numeric_rows)).float()
        logits = self._by_task(logits, dense_features.shape[0], "forward")
        if CROSSES in pooled.groups:
            logits = logits + self._summed_weights(pooled, CROSSES)
        if self.usual_offset is not None and self.training:
            logits = logits + self._summed_weights(pooled, TRAIN_ONLY)
        elif self.usual_offset is not None:
            logits = logits + self.usual_offset
        logits = logits + (self.bias if self.training else self.bias + self.correction)
        if self.label_moments is None:
            return logits
        mean, deviation = self.label_moments.unbind()
        return mean + deviation * logits

    def usual_offset_sums(
        self, separate_logits: Tensor, pooled: Pooled, labels: Tensor, weights: Tensor | None
    ) -> Tensor | None:
        """[2, tasks]: what a training batch says of `usual_offset`, if the model has one."""
        if self.usual_offset is None:
            return None
        counted = (~labels.isnan()).float()
        if weights is not None:
            counted = counted * weights[:, None]
        shifts = self.usual_offset - self._summed_weights(pooled, TRAIN_ONLY).detach()
        keep = math.exp(self.correction)
        logits = separate_logits.detach()
        return newton_sums(self.tasks, self.objectives, logits, shifts, counted, keep)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[batch, tasks] twice → [batch, tasks]: the head's `task_losses`, or the objectives'."""
        if task_losses := getattr(self.head, "task_losses", None):
            return self._by_task(task_losses(logits, labels), len(logits), "task_losses")
        if self.label_moments is not None:
            _, deviation = self.label_moments.unbind()
            logits, labels = logits / deviation, labels / deviation
        columns = zip(self.objectives, logits.unbind(1), labels.unbind(1), strict=True)
        return torch.stack([objective.losses(z, y) for objective, z, y in columns], 1)

    def scores(self, logits: Tensor) -> Tensor:
        """[batch, tasks] → [batch, tasks]"""
        if self._scores_alike:
            return self.objectives[0].scores(logits)
        scores: list[Tensor] = []
        for task, objective, z in zip(self.tasks, self.objectives, logits.unbind(1), strict=True):
            score = objective.scores(z)
            if task.after is not None:  # only rounding could take it past the earlier task's
                score = score.minimum(scores[task.after])
            scores.append(score)
        return torch.stack(scores, 1)

    def joint(self, logits: Tensor) -> Tensor:
        """A task with `after` gets the logit of σ(a)·σ(b), as in ESMM (Ma et al., 2018)."""
        if not self._is_funnel:
            return logits
        joint: list[Tensor] = []
        for task, b in zip(self.tasks, logits.unbind(1), strict=True):
            if task.after is None:
                joint.append(b)
            else:
                a = joint[task.after]
                joint.append(-(-torch.stack([a, b, a + b])).logsumexp(0))
        return torch.stack(joint, 1)

    def _summed_weights(self, pooled: Pooled, group: str) -> Tensor:
        """[batch, tasks]: what a group of first-order weights adds to each row's logits."""
        return pooled.groups[group][:, :, : len(self.tasks)].sum(1)

    def _first_bias(self, number: int, means: Sequence[float]) -> float:
        task, mean = self.tasks[number], means[number]
        if task.objective.is_linear and self.label_moments is not None:
            return 0.0
        if task.after is not None:
            mean /= means[task.after] or 1
        return task.objective.logit_of(mean)

    def _by_task(self, values: Tensor, rows: int, method: str) -> Tensor:
        tasks = len(self.tasks)
        if values.numel() != rows * tasks or (tasks > 1 and values.shape[-1] != tasks):
            raise JobError(
                f"model.head: its {method} gave the shape {list(values.shape)} for {rows} rows, "
                f"but must give [batch, {tasks}]: one value for each of `shape.tasks`"
            )
        return values.reshape(rows, tasks)


def _label_moments(
    job: Job, head: nn.Module, means: Sequence[float], deviations: Sequence[float]
) -> Tensor | None:
    """A head with its own loss decides for itself what its outputs mean."""
    is_linear = [task.objective.is_linear for task in job.all_tasks]
    if not any(is_linear) or hasattr(head, "task_losses") or "label_units" in job.legacy:
        return None
    moments = [
        (mean, deviation) if linear else (0, 1)
        for linear, mean, deviation in zip(is_linear, means, deviations, strict=True)
    ]
    return nn.Buffer(torch.tensor(moments, dtype=torch.float32).T.contiguous())

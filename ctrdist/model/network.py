"""The model without its embedding tables: embeddings and dense features in, logits out."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, mse_loss

from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.layout import CROSSES, TRAIN_ONLY, Layout
from ctrdist.model.heads import head_class, what_it_reads
from ctrdist.model.inputs import Groups, Inputs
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
        head, self.tasks = head_class(job.model), job.all_tasks
        reads, tasks = what_it_reads(job.model), len(self.tasks)
        self.correction = math.log(job.data.keep_negatives)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.train.seed)
            self.inputs = Inputs(job, layout, reads, getattr(head, "any_widths", False))
            self.dim, weights = self.inputs.dim, self.inputs.weights
            self.numeric_rows = nn.Parameter(
                torch.randn(self.inputs.shape.numeric, self.dim + weights) * job.model.init_std
            )
            self.head = head(job.model, self.inputs.shape)
        self.group_widths = {CROSSES: tasks, TRAIN_ONLY: tasks} | {
            layout.lookups[i].group: dim + weights for i, dim in self.inputs.lookups.items()
        }
        self.widths = {lookup.table: self.group_widths[lookup.group] for lookup in layout.lookups}
        """The width of each table's rows."""
        means = label_mean if isinstance(label_mean, Sequence) else [label_mean] * tasks
        self.label_moments = _label_moments(job, self.head, means, label_deviation or [1] * tasks)
        """[2, tasks]: a regression's score is mean + deviation · the head's output, so that the
        label's unit changes nothing. None if no task needs that."""
        self.bias = nn.Parameter(torch.tensor([self._first_bias(t, means) for t in range(tasks)]))
        self.usual_offset = nn.Buffer(torch.zeros(tasks)) if TRAIN_ONLY in layout.groups else None
        """What scoring adds in place of the `train_only` features. The trainer estimates it."""
        self.calibration: Tensor | None = None
        """[2, tasks]: the slope and offset of a calibrated bundle's logits."""

    def forward(
        self, dense_features: Tensor, vectors: Groups, positions: Sequence[Positions] = ()
    ) -> Tensor:
        """[batch, dense width] and the looked-up groups → [batch, tasks]

        Without `positions`, any histories must have been through `inputs.pool_histories`. Outside
        training, logits are corrected for the down-sampling of negatives.
        """
        vectors = self.inputs.pool_histories(vectors, positions) if positions else vectors
        logits = self.joint(self.separate_logits(dense_features, vectors))
        if self.calibration is None:
            return logits
        return logits * self.calibration[0] + self.calibration[1]

    def separate_logits(self, dense_features: Tensor, vectors: Groups) -> Tensor:
        """[batch, tasks], in which a task with `after` is still conditional on the earlier one."""
        logits = self.head(self.inputs(dense_features, vectors, self.numeric_rows)).float()
        logits = self._by_task(logits, dense_features.shape[0], "forward")
        if CROSSES in vectors:
            logits = logits + vectors[CROSSES][:, :, : len(self.bias)].sum(1)
        if self.usual_offset is not None and self.training:
            logits = logits + self._offsets(vectors)
        elif self.usual_offset is not None:
            logits = logits + self.usual_offset
        logits = logits + (self.bias if self.training else self.bias + self.correction)
        if self.label_moments is None:
            return logits
        mean, deviation = self.label_moments.unbind()
        return mean + deviation * logits

    def usual_offset_sums(
        self, separate_logits: Tensor, vectors: Groups, labels: Tensor, weights: Tensor | None
    ) -> Tensor | None:
        """[2, tasks]: what a training batch says of `usual_offset`, if the model has one."""
        if self.usual_offset is None:
            return None
        counted = (~labels.isnan()).float()
        if weights is not None:
            counted = counted * weights[:, None]
        shifts = self.usual_offset - self._offsets(vectors).detach()
        keep = math.exp(self.correction)
        return newton_sums(self.tasks, separate_logits.detach(), shifts, counted, keep)

    def losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """[batch, tasks] twice → [batch, tasks]: the head's own `task_losses`, or the usual."""
        if own := getattr(self.head, "task_losses", None):
            return self._by_task(own(logits, labels), len(logits), "task_losses")
        if self.label_moments is not None:
            _, deviation = self.label_moments.unbind()
            logits, labels = logits / deviation, labels / deviation
        kinds = (binary_cross_entropy_with_logits if o.binary else mse_loss for o in self.tasks)
        columns = zip(kinds, logits.unbind(1), labels.unbind(1), strict=True)
        return torch.stack([loss(z, y, reduction="none") for loss, z, y in columns], 1)

    def scores(self, logits: Tensor) -> Tensor:
        """[batch, tasks] → [batch, tasks]"""
        if all(objective.binary and objective.after is None for objective in self.tasks):
            return logits.sigmoid()
        scores: list[Tensor] = []
        for objective, z in zip(self.tasks, logits.unbind(1), strict=True):
            score = z.sigmoid() if objective.binary else z
            # It can't exceed the earlier task's score, except by rounding.
            scores.append(
                score if objective.after is None else score.minimum(scores[objective.after])
            )
        return torch.stack(scores, 1)

    def joint(self, logits: Tensor) -> Tensor:
        """A task with `after` gets the logit of σ(a)·σ(b), as in ESMM (Ma et al., 2018)."""
        if all(objective.after is None for objective in self.tasks):
            return logits
        joint: list[Tensor] = []
        for objective, b in zip(self.tasks, logits.unbind(1), strict=True):
            if objective.after is not None:
                terms = torch.stack([a := joint[objective.after], b, a + b])
                b = -(-terms).logsumexp(0)
            joint.append(b)
        return torch.stack(joint, 1)

    def _offsets(self, vectors: Groups) -> Tensor:
        """[batch, tasks]: what each row's `train_only` features add to its logits."""
        return vectors[TRAIN_ONLY][:, :, : len(self.bias)].sum(1)

    def _first_bias(self, task: int, means: Sequence[float]) -> float:
        objective, rate = self.tasks[task], means[task]
        if not objective.binary:
            return rate if self.label_moments is None else 0.0
        rate /= 1 if objective.after is None else means[objective.after] or 1
        rate = min(max(rate, 1e-6), 1 - 1e-6)
        return math.log(rate / (1 - rate))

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
    is_binary = [objective.binary for objective in job.all_tasks]
    if all(is_binary) or hasattr(head, "task_losses") or "label_units" in job.legacy:
        return None
    each = zip(is_binary, means, deviations, strict=True)
    moments = [(0, 1) if binary else (mean, deviation) for binary, mean, deviation in each]
    return nn.Buffer(torch.tensor(moments, dtype=torch.float32).T.contiguous())

"""The head's forward and backward pass over one rank's rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ctrdist.config.job import Job
from ctrdist.config.training import LOSSES
from ctrdist.features.layout import Layout
from ctrdist.metrics.pending import with_expected_labels
from ctrdist.model.inputs import Pooled
from ctrdist.model.network import Network
from ctrdist.model.positions import Jagged, Shared
from ctrdist.objectives.grouped import Grouping
from ctrdist.tables.exchange import Groups
from ctrdist.train import runtime
from ctrdist.train.feed import DeviceBatch
from ctrdist.train.totals import BatchSums

Passed = tuple[Tensor, Tensor | None, Sequence[Tensor]]
"""The summed loss, any `usual_offset` sums, and the gradients of the scaled loss."""


class HeadInputs(NamedTuple):
    dense_features: Tensor
    pooled: Pooled


class _Targets(NamedTuple):
    labels: Tensor
    """[rows, tasks]. A missing label is NaN."""
    weights: Tensor | None
    grouping: Grouping | None


class Gradients(NamedTuple):
    """This rank's part of the gradient of a batch's mean loss."""

    sums: BatchSums
    dense: Sequence[Tensor]
    """For each of `HeadPasses.parameters`."""
    sparse: Groups
    """For the looked-up embeddings."""
    offset_sums: Tensor | None
    """See `Network.usual_offset_sums`."""


class Passes:
    """What a ranker's passes and those of retrieval have in common."""

    def __init__(
        self, job: Job, network: nn.Module, bf16: bool, compiled: bool, epoch_steps: int
    ) -> None:
        self._batch_size = job.train.batch_size
        # In an epoch's short last batch, a row counts no more than in any other. Or else a few rows
        # would take huge steps, and fill Adagrad's sums for the rest of the run.
        self._fills_short_batches = epoch_steps > 1 and "short_batches" not in job.legacy
        self._bf16 = bf16
        self._compiled = compiled
        self.parameters = [p for p in network.parameters() if p.requires_grad]
        self._device = device = self.parameters[0].device
        self.last_inputs: HeadInputs | None = None
        self._task_weights = torch.tensor([task.weight for task in job.all_tasks], device=device)
        # Turning a Python number into a tensor on a GPU takes a kernel or a wait, so they are kept.
        self._constant = functools.cache(lambda x: torch.full((), float(x), device=device))

    def gradients(self, batch: DeviceBatch, looked_up: Groups, batch_rows: int) -> Gradients:
        """The backward pass stops at the embeddings, because a fused table is updated as soon as a
        gradient reaches it. `batch_rows` counts the rows of all ranks."""
        rows = len(batch.labels)
        embeddings = [group.requires_grad_() for group in looked_up.values()]
        wanted = [*self.parameters, *embeddings]
        offset_sums: Tensor | None
        gradients: Sequence[Tensor]
        if rows:
            if self._compiled:
                torch.compiler.cudagraph_mark_step_begin()
            counted_rows = self._batch_size if self._fills_short_batches else batch_rows
            scale = self._constant(1 / counted_rows)
            loss, offset_sums, gradients = self._run(wanted, scale, batch, looked_up, batch_rows)
        else:
            loss = self._constant(0)
            offset_sums = torch.zeros(2, len(self._task_weights), device=self._device)
            gradients = [torch.zeros_like(tensor) for tensor in wanted]
        dense = gradients[: len(self.parameters)]
        sparse = [gradient.contiguous() for gradient in gradients[len(self.parameters) :]]
        row_count = self._constant(rows)
        sums = BatchSums(
            loss=loss,
            weight=row_count if batch.weights is None else batch.weights.sum(),
            rows_if_trained=row_count,
            rows_if_skipped=row_count,
            # An embedding's gradient can be NaN while the loss and the head's gradients are finite.
            sparse_square=_squared_norm(sparse),
        )
        return Gradients(sums, dense, dict(zip(looked_up, sparse, strict=True)), offset_sums)

    def _run(
        self,
        wanted: list[Tensor],
        scale: Tensor,
        batch: DeviceBatch,
        looked_up: Groups,
        batch_rows: int,
    ) -> Passed:
        """For a batch that has rows."""
        raise NotImplementedError


class HeadPasses(Passes):
    def __init__(
        self,
        job: Job,
        layout: Layout,
        network: Network,
        bf16: bool,
        compiled: bool,
        epoch_steps: int,
    ) -> None:
        super().__init__(job, network, bf16, compiled, epoch_steps)
        self._network = network
        self._layout = layout
        self._share = math.ceil(self._batch_size / dist.get_world_size())
        is_funnel = any(task.after is not None for task in job.all_tasks)
        self._fills_pending = is_funnel and "dropped_pending" not in job.legacy
        self._group_losses = LOSSES[job.train.loss]
        self._fast_passes: Callable[..., Passed] = self._passes
        if compiled:
            self._fast_passes = runtime.compiled(self._passes, self._device, layout.is_grouped)

    def _run(
        self,
        wanted: list[Tensor],
        scale: Tensor,
        batch: DeviceBatch,
        looked_up: Groups,
        batch_rows: int,
    ) -> Passed:
        rows = len(batch.labels)
        self.last_inputs = self.inputs(batch, looked_up, self._bf16)
        # The passes are compiled for one shape: this rank's rows of a full batch, which may be
        # fewer than other ranks have. Only an epoch's short last batch runs eagerly.
        has_usual_shape = rows == self._share or batch_rows == self._batch_size
        if batch.grouping:  # the rows of so many groups vary, so any number is compiled for
            has_usual_shape = rows > 1
        passes = self._fast_passes if has_usual_shape else self._passes
        if self._layout.histories:
            passes = functools.partial(self._through_histories, passes)
        targets = _Targets(batch.labels, batch.weights, batch.grouping)
        return passes(wanted, scale, self.last_inputs, targets)

    def logits(self, batch: DeviceBatch, looked_up: Groups) -> Tensor:
        """[rows, tasks], as in scoring."""
        if not len(batch.labels):
            return torch.empty_like(batch.labels)
        inputs = self.inputs(batch, looked_up, bf16=False)
        self._network.eval()
        separate = self._network.separate_logits(*inputs)
        self._network.train()
        return self._network.joint(separate)

    def inputs(self, batch: DeviceBatch, looked_up: Groups, bf16: bool) -> HeadInputs:
        """Pools the histories. Their shapes change with every batch, so that is not compiled."""
        layout = self._layout
        if not layout.histories:
            return HeadInputs(batch.dense_features, Pooled(looked_up, {}))
        stored = [
            Jagged(lengths, len(looked_up[layout.lookups[history.lookups[0]].group]))
            for history, lengths in zip(layout.histories, batch.history_lengths, strict=True)
        ]
        sharing = zip(stored, batch.shared_histories, strict=False)
        positions = [Shared(at, *shared) for at, shared in sharing] or stored
        with torch.autocast(self._device.type, torch.bfloat16, bf16):
            pooled = self._network.inputs.pool_histories(looked_up, positions)
        return HeadInputs(batch.dense_features, pooled)

    def _through_histories(
        self,
        passes: Callable[..., Passed],
        wanted: list[Tensor],
        scale: Tensor,
        inputs: HeadInputs,
        targets: _Targets,
    ) -> Passed:
        """Runs `passes` from the pooled histories on, and then the pooling's backward pass.

        So `passes` sees no tensor whose shape changes with the batch, and is compiled only once.
        """
        cut = _detached(inputs.pooled)
        count = len(self.parameters)
        loss, offset_sums, gradients = passes(
            [*self.parameters, *_vectors_of(cut)],
            scale,
            HeadInputs(inputs.dense_features, cut),
            targets,
        )
        of_pooling = torch.autograd.grad(
            _vectors_of(inputs.pooled), wanted, gradients[count:], allow_unused=True
        )
        dense = [
            of_head if more is None else of_head + more
            for of_head, more in zip(gradients[:count], of_pooling[:count], strict=True)
        ]
        return loss, offset_sums, [*dense, *of_pooling[count:]]

    def _passes(
        self, wanted: list[Tensor], scale: Tensor, inputs: HeadInputs, targets: _Targets
    ) -> Passed:
        """The summed loss, the offset's sums, and the gradients of `scale` times that loss."""
        network = self._network
        labels, weights, grouping = targets
        with torch.autocast(self._device.type, torch.bfloat16, self._bf16):
            separate = network.separate_logits(inputs.dense_features, inputs.pooled)
        if self._fills_pending:
            labels = with_expected_labels(network.tasks, labels, separate)
        logits = network.joint(separate)
        loss = self._summed_loss(logits, labels, weights)
        if grouping:
            loss = loss + self._summed_group_loss(logits, targets, grouping)
        offset_sums = network.usual_offset_sums(separate, inputs.pooled, labels, weights)
        # Nothing is computed after `grad`: where it breaks the graph, that would be another graph.
        total = loss.detach()
        return total, offset_sums, torch.autograd.grad(loss, wanted, scale, materialize_grads=True)

    def _summed_loss(self, logits: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """[rows, tasks] twice, and [rows]. A missing label is NaN, and adds nothing."""
        is_missing = labels.isnan()
        losses = self._network.losses(logits, labels.masked_fill(is_missing, 0))
        losses = losses.masked_fill(is_missing, 0) * self._task_weights
        if weights is not None:
            losses = losses * weights[:, None]
        return losses.sum()

    def _summed_group_loss(self, logits: Tensor, targets: _Targets, grouping: Grouping) -> Tensor:
        """Of the binary tasks. A row whose label is missing or pending is in no group."""
        weights = (~targets.labels.isnan()).float()
        if targets.weights is not None:
            weights = weights * targets.weights[:, None]
        labels = targets.labels.nan_to_num()
        total = logits.new_zeros(())
        for i, task in enumerate(self._network.tasks):
            if self._network.objectives[i].is_binary:
                losses = self._group_losses(logits[:, i], labels[:, i], weights[:, i], grouping)
                total = total + task.weight * losses.sum()
        return total


def _detached(pooled: Pooled) -> Pooled:
    """The same values, at which a backward pass ends."""
    groups = {name: group.detach().requires_grad_() for name, group in pooled.groups.items()}
    sequences = {
        name: sequence._replace(vectors=sequence.vectors.detach().requires_grad_())
        for name, sequence in pooled.sequences.items()
    }
    return Pooled(groups, sequences)


def _vectors_of(pooled: Pooled) -> list[Tensor]:
    return [*pooled.groups.values(), *(sequence.vectors for sequence in pooled.sequences.values())]


def _squared_norm(tensors: Sequence[Tensor]) -> Tensor:
    """A dot product reads each contiguous tensor once, and writes no copy of it."""
    first, *others = (torch.dot(tensor.view(-1), tensor.view(-1)) for tensor in tensors)
    return sum(others, first)

"""Evaluates held-out rows, and keeps what a paired test between two models on them needs."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrdist.base.collectives import all_gathered
from ctrdist.loading.batch import Batch
from ctrdist.loading.order import turns_of
from ctrdist.loading.requests import routed
from ctrdist.metrics.accumulator import JobMetrics, TaskMetrics
from ctrdist.metrics.reports import Report
from ctrdist.train.feed import feed
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

BLOCKS = 1009
"""Row i belongs to block i mod this. A variance from that many blocks is within about 5%."""


class Evidence(NamedTuple):
    metrics: Report
    """The split's entry in `result.json`."""
    curves: Report
    """That in `curves.json`. It has each block's `influence` on the job's metric, and a `checksum`
    of the labels and weights in their order, which tells whether two runs had the same rows."""
    influences: list[dict[str, list[float]]]
    """For each task and metric, [BLOCKS]: how far each block of rows moves it."""


class _ScoredBatch(NamedTuple):
    logits: Tensor
    labels: Tensor
    """[rows, tasks] both."""
    weights: Tensor
    """[rows]"""


def evaluate(
    trainer: Trainer, batches: Iterable[Batch], kept: list[_ScoredBatch] | None = None
) -> JobMetrics:
    """The metrics over all ranks' batches. This rank's are also added to any list `kept`."""
    metrics = JobMetrics(trainer.job, trainer.device)
    requested = (routed(batch, trainer.tables.routes) for batch in batches)
    with trainer.clock.counting_as("evaluation"):
        for batch in feed(requested, trainer.tables, trainer.clock):
            logits = trainer.logits(batch)
            metrics.add(logits, batch.labels, batch.weights)
            if kept is not None:
                weights = logits.new_ones(len(logits)) if batch.weights is None else batch.weights
                # Copies, as a view would keep all the rows that were read with the batch.
                kept.append(_ScoredBatch(logits, batch.labels.clone(), weights.clone()))
        metrics.join_workers()
    return metrics


def evidence_on(spec: RunSpec, trainer: Trainer, split: str) -> Evidence:
    kept: list[_ScoredBatch] = []
    metrics = evaluate(trainer, spec.held_out(split, trainer.rank, trainer.world), kept)
    logits, labels, row_weights = map(torch.cat, zip(*kept, strict=True))
    weights = (row_weights[:, None] * metrics.pending.row_factors(labels)).float()
    numbers = _row_numbers(spec, trainer, split)

    by_block = []
    for task, task_metrics in enumerate(metrics.each):
        by_row = task_metrics.influences(logits[:, task], labels[:, task], weights[:, task])
        by_block.append(
            {name: np.bincount(numbers % BLOCKS, rows, BLOCKS) for name, rows in by_row.items()}
        )
    ranks = all_gathered(by_block)
    influences = [
        {name: np.sum([rank[task][name] for rank in ranks], 0).tolist() for name in names}
        for task, names in enumerate(by_block)
    ]

    checksum = sum(all_gathered(_checksum(labels[:, 0], weights[:, 0], numbers))) % 2**64
    curves = metrics.report(TaskMetrics.curves) | {"checksum": f"{checksum:x}"}
    if spec.job.metric in influences[0]:
        curves["influence"] = influences[0][spec.job.metric]
    return Evidence(metrics.report(), curves, influences)


def _row_numbers(spec: RunSpec, trainer: Trainer, split: str) -> np.ndarray:
    """The place of each of this rank's rows in the whole split."""
    shard_rows = tuple(spec.prepared.splits[split].shards.values())
    turns = turns_of(shard_rows, None, trainer.rank, trainer.world)
    return np.concatenate([turn.first + np.arange(turn.rows) for turn in turns])


def _checksum(labels: Tensor, weights: Tensor, row_numbers: np.ndarray) -> int:
    """A sum over the rows, so that it doesn't depend on which rank has which."""

    def bits(values: Tensor) -> np.ndarray:
        return values.nan_to_num(-1).cpu().numpy().view(np.uint32).astype(np.uint64)

    factors = (row_numbers.astype(np.uint64) + 1) ** 2
    return int(((3 * bits(labels) + bits(weights)) * factors).sum())

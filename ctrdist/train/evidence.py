"""Evaluates held-out rows, and keeps what a paired test between two models on them needs."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctrdist.base.collectives import all_gathered
from ctrdist.loading.order import turns_of
from ctrdist.loading.requests import routed
from ctrdist.metrics.accumulator import JobMetrics
from ctrdist.metrics.groups import ranked_rows
from ctrdist.metrics.reports import Report
from ctrdist.train.exact import placed_batches
from ctrdist.train.feed import DeviceBatch, feed
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

BLOCKS = 1009
"""Record i belongs to block i mod this. A variance from that many blocks is within about 5%."""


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
    starts_a_record: Tensor
    """[rows] both. Without groups, each row is a record."""


def evaluate(
    spec: RunSpec,
    trainer: Trainer,
    split: str,
    max_rows: int | None = None,
    kept: list[_ScoredBatch] | None = None,
) -> JobMetrics:
    """The metrics over all ranks' batches. This rank's are also added to any list `kept`."""
    batches = spec.held_out(split, trainer.rank, trainer.world, max_rows)
    if spec.job.retrieval:
        scored = placed_batches(trainer, spec.catalogue(split), batches)
    else:
        requested = (routed(batch, trainer.tables.routes) for batch in batches)
        scored = ((x, trainer.logits(x)) for x in feed(requested, trainer.tables, trainer.clock))
    metrics = JobMetrics(trainer.job, trainer.device, trainer.job.ranking_metrics)
    with trainer.clock.counting_as("evaluation"):
        for batch, logits in scored:
            metrics.add(logits, batch.labels, batch.weights)
            if batch.grouping:
                metrics.add_groups(logits, batch.labels, batch.weights, batch.grouping.firsts)
            if kept is not None:
                kept.append(_scored(batch, logits))
        metrics.join_workers()
    return metrics


def _scored(batch: DeviceBatch, logits: Tensor) -> _ScoredBatch:
    """Copies, as a view would keep all the rows that were read with the batch."""
    rows = torch.arange(len(logits), device=logits.device)
    weights = logits.new_ones(len(logits)) if batch.weights is None else batch.weights
    firsts = batch.grouping.firsts if batch.grouping else rows
    return _ScoredBatch(logits, batch.labels.clone(), weights.clone(), firsts == rows)


def evidence_on(spec: RunSpec, trainer: Trainer, split: str) -> Evidence:
    kept: list[_ScoredBatch] = []
    metrics = evaluate(spec, trainer, split, kept=kept)
    logits, labels, row_weights, starts_a_record = map(torch.cat, zip(*kept, strict=True))
    weights = (row_weights[:, None] * metrics.pending.row_factors(labels)).float()
    records = starts_a_record.cumsum(0) - 1
    record_numbers = _record_numbers(spec, trainer, split)
    numbers = record_numbers[records.cpu().numpy()]

    by_block = []
    for task, task_metrics in enumerate(metrics.each):
        by_row = task_metrics.influences(logits[:, task], labels[:, task], weights[:, task])
        blocks = {name: np.bincount(numbers % BLOCKS, x, BLOCKS) for name, x in by_row.items()}
        if metrics.of_groups:
            ranked = ranked_rows(logits[:, task], labels[:, task], row_weights, records)
            for name, x in metrics.of_groups[task].influences(ranked).items():
                blocks[name] = np.bincount(
                    record_numbers % BLOCKS, x[: len(record_numbers)], BLOCKS
                )
        by_block.append(blocks)
    ranks = all_gathered(by_block)
    influences = [
        {name: np.sum([rank[task][name] for rank in ranks], 0).tolist() for name in names}
        for task, names in enumerate(by_block)
    ]

    checksum = sum(all_gathered(_checksum(labels[:, 0], weights[:, 0], numbers))) % 2**64
    curves = metrics.curves() | {"checksum": f"{checksum:x}"}
    if spec.job.metric in influences[0]:
        curves["influence"] = influences[0][spec.job.metric]
    return Evidence(metrics.report(), curves, influences)


def _record_numbers(spec: RunSpec, trainer: Trainer, split: str) -> np.ndarray:
    """The place of each of this rank's records in the whole split."""
    shard_rows = tuple(spec.prepared.splits[split].shards.values())
    turns = turns_of(shard_rows, None, trainer.rank, trainer.world)
    return np.concatenate([turn.first + np.arange(turn.rows) for turn in turns])


def _checksum(labels: Tensor, weights: Tensor, row_numbers: np.ndarray) -> int:
    """A sum over the rows, so that it doesn't depend on which rank has which."""

    def bits(values: Tensor) -> np.ndarray:
        return values.nan_to_num(-1).cpu().numpy().view(np.uint32).astype(np.uint64)

    factors = (row_numbers.astype(np.uint64) + 1) ** 2
    return int(((3 * bits(labels) + bits(weights)) * factors).sum())

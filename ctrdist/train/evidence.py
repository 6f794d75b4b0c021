"""Evaluates a held-out split, and keeps what a paired test between two models on it needs."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.loading.order import dealt
from ctrdist.metrics.accumulator import TaskMetrics
from ctrdist.train.loop import evaluate
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

BLOCKS = 1009
"""Row i belongs to block i mod this. A variance from that many blocks is within about 5%."""


class Evidence(NamedTuple):
    metrics: dict[str, Any]
    """The split's entry in `result.json`."""
    curves: dict[str, Any]
    """That in `curves.json`. It has each block's `influence` on the job's metric, and a `checksum`
    of the labels and weights in their order, which tells whether two runs had the same rows."""
    influences: list[dict[str, list[float]]]
    """For each task and metric, [BLOCKS]: how far each block of rows moves it."""


def evidence_on(spec: RunSpec, trainer: Trainer, split: str) -> Evidence:
    kept, rank, world = list[Tensor](), trainer.rank, trainer.world
    metrics = evaluate(trainer, spec.held_out(split, rank, world), kept)
    outcomes = torch.cat(kept, 1).cpu()
    turns = dealt(tuple(spec.prepared.splits[split].shards.values()), None, rank, world)
    places = np.concatenate([turn.first + np.arange(turn.rows) for turn in turns])
    bits = outcomes[1:, :, 0].nan_to_num(-1).numpy().view(np.uint32).astype(np.uint64)
    checksum = int(((3 * bits[0] + bits[1]) * (places.astype(np.uint64) + 1) ** 2).sum())
    blocks = [
        {
            name: np.bincount(places % BLOCKS, influence, BLOCKS)
            for name, influence in own.influences(*outcomes[:, :, task]).items()
        }
        for task, own in enumerate(metrics.each)
    ]
    parts: list[Any] = [None] * world
    dist.all_gather_object(parts, (checksum, blocks))
    influences = [
        {name: np.sum([part[task][name] for _, part in parts], 0).tolist() for name in names}
        for task, names in enumerate(blocks)
    ]
    curves = metrics.report(TaskMetrics.curves) | {
        "checksum": f"{sum(c for c, _ in parts) % 2**64:x}"
    }
    if spec.job.metric in influences[0]:
        curves["influence"] = influences[0][spec.job.metric]
    return Evidence(metrics.report(), curves, influences)

"""Evaluates a held-out split, and keeps what `report` needs for a paired test between runs."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist.dataset.order import dealt
from ctrdist.metrics import Metrics
from ctrdist.run.launch import Launch
from ctrdist.train.loop import evaluate
from ctrdist.train.step import Trainer

BLOCKS = 1009
"""Row i belongs to block i mod this. A variance from that many blocks is within about 5%."""


def final_metrics(launch: Launch, trainer: Trainer, split: str) -> tuple[dict[str, Any], ...]:
    """The split's entries in `result.json` and in `curves.json`.

    The curves get each block's `influence` on the job's metric, and a `checksum` of the labels and
    weights in their order. It tells whether two runs had the same rows, whatever their encoders.
    """
    kept, rank, world = list[Tensor](), trainer.rank, trainer.world
    metrics = evaluate(trainer, launch.held_out(split, rank, world), kept)
    logits, labels, weights = outcomes = torch.cat(kept, 1).cpu()
    turns = dealt(tuple(launch.prepared.splits[split].shards.values()), None, rank, world)
    places = np.concatenate([turn.first + np.arange(turn.rows) for turn in turns])
    influence = metrics.each[0].influence(logits, labels, weights).get(launch.job.metric)
    bits = outcomes[1:].nan_to_num(-1).numpy().view(np.uint32).astype(np.uint64)
    checksum = int(((3 * bits[0] + bits[1]) * (places.astype(np.uint64) + 1) ** 2).sum())
    blocks = np.bincount(places % BLOCKS, influence, BLOCKS)
    parts: list[Any] = [None] * world
    dist.all_gather_object(parts, (checksum, blocks))
    curves = metrics.report(Metrics.curves) | {"checksum": f"{sum(c for c, _ in parts) % 2**64:x}"}
    if influence is not None:
        curves["influence"] = np.sum([blocks for _, blocks in parts], 0).tolist()
    return metrics.report(), curves

"""Measures the average training row, as the head gets it."""

import torch
import torch.distributed as dist

from ctrdist.features.layout import TRAIN_ONLY
from ctrdist.loading.requests import read_routed
from ctrdist.stored.baseline import Baseline
from ctrdist.train.feed import feed
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

_ROWS = 8192
_MOST_STEPS = 16


def measure_baseline(spec: RunSpec, trainer: Trainer) -> Baseline:
    """From the first batches, as those are shuffled. Every rank calls this."""
    layout, widths = spec.layout, trainer.network.group_widths
    steps = min(-(-_ROWS // spec.job.train.batch_size), _MOST_STEPS, spec.origin.epoch_steps)
    reading = spec.reading(trainer.rank, trainer.world, range(steps))
    lookups = {x.group: len(layout.groups.get(x.group, [x])) for x in layout.lookups}
    lookups.pop(TRAIN_ONLY, None)
    groups = {
        name: torch.zeros(n, widths[name], device=trainer.device) for name, n in lookups.items()
    }
    dense = torch.zeros(layout.dense_width, device=trainer.device)
    rows = torch.zeros((), device=trainer.device)
    with trainer.clock.counting_as("evaluation"):
        for batch in feed(
            read_routed(reading, trainer.tables.routes), trainer.tables, trainer.clock
        ):
            inputs = trainer.head_inputs(batch)
            if inputs:
                rows += len(batch.labels)
                dense += inputs.dense_features.sum(0)
                for name, sums in groups.items():
                    sums += inputs.pooled.groups[name][:, :, : widths[name]].sum(0)
    for sums in (rows, dense, *groups.values()):
        if sums.numel():
            dist.all_reduce(sums)
    return Baseline(
        dense=(dense / rows).nan_to_num().tolist(),
        groups={name: (sums / rows).nan_to_num().tolist() for name, sums in groups.items()},
    )

"""Measures the average training row, as the head gets it, or for retrieval some typical users."""

import torch
import torch.distributed as dist

from ctrdist.features.layout import TRAIN_ONLY
from ctrdist.loading.requests import read_routed
from ctrdist.stored.baseline import Baseline
from ctrdist.train.exact import vectors_of_rows
from ctrdist.train.feed import feed
from ctrdist.train.gradients import HeadPasses
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

_ROWS = 8192
_MOST_STEPS = 16
_TYPICAL_USERS = 512


@torch.no_grad()
def measure_baseline(spec: RunSpec, trainer: Trainer) -> Baseline:
    """From the first batches, as those are shuffled. Every rank calls this."""
    assert isinstance(trainer.passes, HeadPasses)
    layout, widths = spec.layout, trainer.network.group_widths
    reading = spec.reading(trainer.rank, trainer.world, _first_steps(spec))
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
            looked_up = trainer.look_up(batch)
            if len(batch.labels):
                inputs = trainer.passes.inputs(batch, looked_up, bf16=False)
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


def typical_users(spec: RunSpec, trainer: Trainer) -> torch.Tensor:
    """[users, dim], from this rank's first batches. An index is tuned for such vectors."""
    batches = spec.reading(trainer.rank, trainer.world, _first_steps(spec)).read(0)
    with trainer.clock.counting_as("evaluation"):
        vectors = vectors_of_rows(trainer, spec.catalogue("train"), batches)
    users = torch.cat([of_users for _, of_users, _ in vectors]).cpu()
    return users[:: 1 + len(users) // _TYPICAL_USERS].contiguous()


def _first_steps(spec: RunSpec) -> range:
    return range(min(-(-_ROWS // spec.job.train.batch_size), _MOST_STEPS, spec.origin.epoch_steps))

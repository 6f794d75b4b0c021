"""The bytes that each rank sends in a step of training."""

from collections.abc import Mapping, Sequence

import numpy as np

from ctrdist.config.job import Job
from ctrdist.loading.traffic import Traffic
from ctrdist.model.towers import network_of
from ctrdist.tables.coding import BLOCK, FP32, codings_of
from ctrdist.tables.machines import Machines
from ctrdist.tables.memory import padded
from ctrdist.tables.plan import PlacedTable, Shard

_ID_BYTES = 4


def sent_bytes(
    job: Job,
    machines: Machines,
    tables: Sequence[PlacedTable],
    shards: Mapping[str, Sequence[Shard]],
    traffic: Traffic,
) -> list[int]:
    """Assumes that every rank's batch has as many distinct ids as those that `traffic` counted."""
    world = machines.world
    codings = codings_of(job, machines)
    head = network_of(job, traffic.layout).parameters()
    head_floats = sum(parameter.numel() for parameter in head if parameter.requires_grad)
    all_reduced = head_floats / BLOCK * codings.gradients.row_bytes(BLOCK)
    sent = np.zeros(world)
    for table in tables:
        if table.kernel == "dense":
            all_reduced += table.rows * FP32.row_bytes(padded(table.width))
            continue
        for shard in shards[table.table]:
            ids = traffic.distinct(table.table, shard.row, shard.rows)
            floats = min(shard.columns, table.width)
            sent[np.arange(world) != shard.rank] += ids * (
                _ID_BYTES + codings.gradients.row_bytes(floats)
            )
            sent[shard.rank] += (world - 1) * ids * codings.vectors.row_bytes(floats)
    # In an all-reduce, a rank sends all but its own part twice: to be summed, and as a sum.
    sent += 2 * (world - 1) / world * all_reduced
    return [round(size) for size in sent]

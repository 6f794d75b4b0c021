"""`ctrdist plan`: runs the workers' sharding planner on a description of a cluster."""

import contextlib

import numpy as np

from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.layout import Layout
from ctrdist.model.network import Network
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.summary import aligned
from ctrdist.resume.settings import settled
from ctrdist.tables.machines import Machines
from ctrdist.tables.placement import Plan, plan_tables
from ctrdist.train import runtime


def plan_for(
    job: Job, nodes: int, gpus_per_node: int, gpu_memory: float, host_memory: float
) -> Plan:
    """With no GPUs, each node has one CPU worker."""
    if nodes < 1 or gpus_per_node < 0 or min(gpu_memory, host_memory) <= 0:
        raise JobError("a plan needs at least one node, and memory above 0")
    with contextlib.suppress(JobError):  # a plan may come before the rows do
        job = settled(job).job
    device, per_node = "cuda" if gpus_per_node else "cpu", max(gpus_per_node, 1)
    runtime.check_device(job, device)
    memory = int(gpu_memory * 1e9) * bool(gpus_per_node), int(host_memory * 1e9 / per_node)
    machines, layout = Machines(device, nodes * per_node, per_node, *memory), _layout(job)
    return plan_tables(job, layout, Network(job, layout).widths, machines)


def describe(plan: Plan) -> str:
    tables = [["table", "rows", "width", "sharding", "kernel", "shards", "size", "on ranks"]]
    for table in plan.tables:
        ranks = sorted({rank for rank, _ in table.shards})
        span = len(ranks) > 2 and ranks == list(range(ranks[0], ranks[-1] + 1))
        where = f"{ranks[0]}-{ranks[-1]}" if span else ",".join(map(str, ranks))
        size = _size(sum(size for _, size in table.shards))
        facts = (f"{table.rows:,}", table.width, table.sharding, table.kernel, len(table.shards))
        tables.append([table.table, *map(str, facts), size, where])
    loads = [["rank", "shards", "on its GPU", "in host memory", "of that for saving"]]
    by_rank = zip(plan.device_bytes, plan.host_bytes, plan.save_bytes, strict=True)
    for rank, sizes in enumerate(by_rank):
        shards = sum(owner == rank for table in plan.tables for owner, _ in table.shards)
        loads.append([str(rank), str(shards), *map(_size, sizes)])
    verdict = (
        "The tables fit. Sizes include the optimizer's state. Each rank's load also includes the "
        f"batch's buffers, and {_size(plan.head_bytes)} for the head."
    )
    if cached := sum("uvm" in table.kernel for table in plan.tables):
        verdict += (
            f"\n{cached} of them lie in host memory behind a cache, which is slower. To keep them "
            "on the GPUs, add GPUs, lower model.dim or set tables.dtype=fp16."
        )
    return "\n\n".join([aligned(tables), aligned(loads), verdict])


def _size(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.2f} MB"


def _layout(job: Job) -> Layout:
    """The job gives the sizes of hashed and bucketed tables. Vocabularies need prepared data."""
    fields = fields_of(job.features)
    unknown = {f.name: "hash_size" for f in fields if f.counted and not f.target}
    unknown |= {
        f.name: "length" for f in fields if f.feature.kind == "vector" and not f.feature.length
    }
    for name, key in unknown.items():
        if not (prepared := Preparation(job).existing()):
            raise JobError(
                f"the size of {name!r} is not known yet; run `ctrdist prepare` first, or give it "
                f"a {key}"
            )
        return prepared.layout(job)
    most = {f.name: f.feature.buckets for f in fields if isinstance(f.feature.buckets, int)}
    return Encoder(job, {f"bounds/{name}": np.zeros(n - 1) for name, n in most.items()}).layout

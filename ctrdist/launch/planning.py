"""`ctrdist plan`: runs the workers' sharding planner on a description of a cluster."""

import contextlib

from ctrdist.base.console import discard
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.launch.resolve import preparation_for
from ctrdist.loading.traffic import traffic_of
from ctrdist.model.towers import network_of
from ctrdist.prepare.shards import Prepared
from ctrdist.prepare.summary import aligned
from ctrdist.resume.settings import settled
from ctrdist.tables.machines import Machines
from ctrdist.tables.placement import plan_tables
from ctrdist.tables.plan import PlacedTable, Plan
from ctrdist.train import runtime
from ctrdist.train.spec import training_reading


def plan_for(
    job: Job, nodes: int, gpus_per_node: int, gpu_memory: float, host_memory: float
) -> Plan:
    """With no GPUs, each node has one CPU worker."""
    if nodes < 1 or gpus_per_node < 0 or min(gpu_memory, host_memory) <= 0:
        raise JobError("a plan needs at least one node, and memory above 0")
    with contextlib.suppress(JobError, OSError):  # the rows may not be there, or not readable here
        job = settled(job).job
    device = "cuda" if gpus_per_node else "cpu"
    runtime.check_device(job, device)
    per_node = max(gpus_per_node, 1)
    machines = Machines(
        device=device,
        world=nodes * per_node,
        per_node=per_node,
        device_bytes=int(gpu_memory * 1e9) if gpus_per_node else 0,
        host_bytes=int(host_memory * 1e9 / per_node),
    )
    prepared = _prepared(job)
    if not prepared:
        layout = Encoder(job, {}).layout
        return plan_tables(job, layout, network_of(job, layout).widths, machines, None)
    layout = prepared.layout(job)
    traffic = traffic_of(training_reading(job, prepared, layout, 0, machines.world, range(0)))
    return plan_tables(job, layout, network_of(job, layout).widths, machines, traffic)


def describe(plan: Plan) -> str:
    tables = [["table", "rows", "width", "sharding", "kernel", "shards", "size", "on ranks"]]
    tables += map(_table_row, plan.tables)
    loads = [
        ["rank", "shards", "on its GPU", "in host memory", "of that for saving", "sends a step"]
    ]
    by_rank = zip(plan.device_bytes, plan.host_bytes, plan.save_bytes, plan.sent_bytes, strict=True)
    for rank, sizes in enumerate(by_rank):
        shards = sum(shard.rank == rank for table in plan.tables for shard in table.shards)
        loads.append([str(rank), str(shards), *map(_size, sizes)])
    verdict = (
        "The tables fit. Sizes include the optimizer's state, and every copy of a replicated "
        f"table. Each rank's load also includes the batch's buffers, and {_size(plan.head_bytes)} "
        "for the head and, on a GPU, for CUDA."
    )
    if len(plan.sent_bytes) > 1:
        mean = round(sum(plan.sent_bytes) / len(plan.sent_bytes))
        verdict += (
            f"\nIn a step, a rank sends {_size(mean)} on average and {_size(max(plan.sent_bytes))} "
            "at most: ids, vectors and their gradients, and the head's gradients."
        )
    if not plan.counted_ids and len(plan.sent_bytes) > 1:
        verdict += (
            "\nThe rows are not prepared, so this plan assumes that ids seldom repeat. After "
            "`ctrdist prepare`, it is balanced by the real ones, as the run's will be."
        )
    cached = sum("uvm" in table.kernel for table in plan.tables)
    if cached:
        verdict += (
            f"\n{cached} of them lie in host memory behind a cache, which is slower. To keep them "
            "on the GPUs, add GPUs, lower model.dim or set tables.dtype=fp16."
        )
    return "\n\n".join([aligned(tables), aligned(loads), verdict])


def _table_row(table: PlacedTable) -> list[str]:
    return [
        table.table,
        f"{table.rows:,}",
        str(table.width),
        table.sharding,
        table.kernel,
        str(len(table.shards)),
        _size(sum(shard.size for shard in table.shards)),
        _ranks(table),
    ]


def _ranks(table: PlacedTable) -> str:
    ranks = sorted({shard.rank for shard in table.shards})
    are_consecutive = ranks == list(range(ranks[0], ranks[-1] + 1))
    if len(ranks) > 2 and are_consecutive:
        return f"{ranks[0]}-{ranks[-1]}"
    return ",".join(map(str, ranks))


def _size(size: int) -> str:
    return f"{size / 1e9:,.2f} GB" if size >= 1e8 else f"{size / 1e6:,.2f} MB"


def _prepared(job: Job) -> Prepared | None:
    """The job gives the sizes of hashed and bucketed tables. Vocabularies need prepared data."""
    unsized = [encoder for encoder in Encoder(job, {}).by_field.values() if encoder.sizing_key]
    if not unsized:
        with contextlib.suppress(JobError, OSError):  # as in `plan_for`
            return preparation_for(job, discard).existing()
        return None
    prepared = preparation_for(job, discard).existing()
    if not prepared:
        raise JobError(
            f"the size of {unsized[0].field.name!r} is not known yet; run `ctrdist prepare` first, "
            f"or give it a {unsized[0].sizing_key}"
        )
    return prepared

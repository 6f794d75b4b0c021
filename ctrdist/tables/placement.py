"""The sharding plan. The job sets each table's optimizer; TorchRec's planner only places it."""

import math
import traceback
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import Perf, PlannerError, ShardingOption

from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError
from ctrdist.features.layout import Layout
from ctrdist.loading.traffic import Traffic
from ctrdist.tables.machines import Machines, Worker, machines_of
from ctrdist.tables.memory import padded, reserved_bytes, shard_bytes
from ctrdist.tables.plan import PlacedShard, PlacedTable, Plan, Shard
from ctrdist.tables.sent import sent_bytes
from ctrdist.tables.too_large import too_large
from ctrdist.tables.torchrec_internals import declare_optimizer

_OPTIMIZERS = {
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
}
_WHOLE_SHARE = 0.25
"""A table stays whole up to this share of a rank's mean load, in ids served and in rows held."""
_FEW_IDS, _FEW_ROWS = 16, 100_000
"""So few distinct ids of one rank's batch, or rows of a table, are not worth a cut."""
_HOST_MEMORY_SLOWDOWN = 100
"""About a GPU's memory bandwidth over its link's to the host."""
_BUFFER_COPIES = 4
"""Of each vector that is asked for: it and its gradient, on the rank that asks and the owner."""


class _Attempt(NamedTuple):
    by_row: Collection[str]
    """The tables to cut by row, unless the job says how to shard them."""
    kernels: list[str]
    first_by: SortBy
    """Placing the busiest tables first balances best. Placing the largest first fits best."""


class _Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        # TorchRec offers row-wise sharding only on CUDA. Our exchange has it on CPU too.
        return sorted({*super().sharding_types(compute_device_type), "row_wise"})


class _Enumerator(EmbeddingEnumerator):
    """Rates a shard by its distinct ids, and adds the memory that TorchRec's estimate lacks."""

    def __init__(
        self,
        job: Job,
        topology: Topology,
        constraints: dict[str, ParameterConstraints],
        traffic: Traffic,
    ) -> None:
        # With a batch of one row, TorchRec leaves out the buffers of its own exchange.
        super().__init__(topology, 1, constraints)
        self.job = job
        self.topology = topology
        self.traffic = traffic

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        super().populate_estimates(sharding_options)
        rowwise = self.job.tables.optimizer == "rowwise_adagrad"
        for option in sharding_options:
            table = _table_of(option, self.traffic.layout)
            is_replicated = option.compute_kernel == "dense"
            in_host_memory = option.compute_kernel == "fused_uvm_caching"
            askers = 1 if is_replicated else self.topology.world_size
            for shard in option.shards:
                rows, columns = shard.size
                floats = askers * columns * self.traffic.distinct(table, shard.offset[0], rows)
                cost = (floats + 1) * (_HOST_MEMORY_SLOWDOWN if in_host_memory else 1)
                shard.perf = Perf(fwd_compute=0, fwd_comms=cost, bwd_compute=0, bwd_comms=cost)
                buffers = math.ceil(4 * floats * _BUFFER_COPIES)
                if self.topology.compute_device == "cuda":
                    shard.storage.hbm += buffers
                else:
                    shard.storage.ddr += buffers
                if not is_replicated:
                    # Its checkpoint buffer, which is a second copy for a table in host memory.
                    shard.storage.ddr += shard_bytes(self.job, len(option.tensor), rows, columns)
                if rowwise and in_host_memory:
                    shard.storage.hbm += 4 * rows  # FBGEMM keeps this state on the GPU


def _collection(
    job: Job, layout: Layout, widths: dict[str, int]
) -> torchrec.EmbeddingBagCollection:
    """The tables on the meta device. TorchRec takes no name with a dot, so they have numbers."""
    # The planner sizes optimizer state as a multiple of the table. Adagrad's stays fp32, and so is
    # twice an fp16 table, as Adam's is twice an fp32 one. RMSprop's is as large as Adagrad's.
    is_half_adagrad = job.tables.optimizer == "adagrad" and job.tables.dtype == "fp16"
    fused = "adam" if is_half_adagrad else job.tables.optimizer
    dense = "adagrad" if job.train.optimizer == "rmsprop" else job.train.optimizer
    configs = []
    for number, (table, rows) in enumerate(layout.tables.items()):
        is_half = rows > job.tables.replicate_up_to and job.tables.dtype == "fp16"
        configs.append(
            torchrec.EmbeddingBagConfig(
                name=str(number),
                num_embeddings=rows,
                embedding_dim=padded(widths[table]),
                data_type=torchrec.DataType.FP16 if is_half else torchrec.DataType.FP32,
                init_fn=lambda weight: weight,
            )
        )
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    for weight in tables.parameters():
        is_replicated = len(weight) <= job.tables.replicate_up_to
        declare_optimizer(weight, _OPTIMIZERS[dense if is_replicated else fused])
    return tables


def _table_of(option: ShardingOption, layout: Layout) -> str:
    return list(layout.tables)[int(option.name)]


def shared_plan(
    job: Job,
    layout: Layout,
    widths: dict[str, int],
    workers: Sequence[Worker],
    traffic: Traffic | None,
) -> Plan:
    """Rank 0 plans and broadcasts the result. If planning fails, every rank raises its error."""
    outcome: list[Plan | Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = plan_tables(job, layout, widths, machines_of(workers), traffic)
        except JobError as error:
            outcome[0] = error
        except Exception:  # sent as text, because not every exception can be pickled
            outcome[0] = RunError(f"planning the tables failed:\n{traceback.format_exc()}")
    dist.broadcast_object_list(outcome)
    (plan,) = outcome
    if isinstance(plan, Exception):
        raise plan
    assert plan is not None
    return plan


def plan_tables(
    job: Job, layout: Layout, widths: dict[str, int], machines: Machines, traffic: Traffic | None
) -> Plan:
    """A plan that fits, and in which all ranks serve about equally many floats a step."""
    reserved = reserved_bytes(job, layout, machines)
    tables = _collection(job, layout, widths)
    traffic = traffic or Traffic(layout, math.ceil(job.train.batch_size / machines.world))

    # Each rank's bytes, so far without its shards.
    save_bytes = [reserved.replicated_save] + [0] * (machines.world - 1)
    if machines.device == "cuda":
        device_bytes = [reserved.head] * machines.world
        host_bytes = list(save_bytes)
    else:
        device_bytes = [0] * machines.world
        host_bytes = [size + reserved.head for size in save_bytes]
    topology = Topology(machines.world, machines.device, local_world_size=machines.per_node)
    for rank, worker in enumerate(topology.devices):
        worker.storage.hbm = max(machines.device_bytes - device_bytes[rank], 0)
        worker.storage.ddr = max(machines.host_bytes - host_bytes[rank], 0)

    attempts = _attempts(job, machines, traffic)
    searches = (_search(job, tables, topology, traffic, attempt) for attempt in attempts)
    options = next(filter(None, searches), None)
    if options is None:
        raise too_large(job, tables.embedding_bag_configs(), machines, reserved)

    placed = []
    rectangles: dict[str, list[Shard]] = {}
    for table, rows in layout.tables.items():
        option = options[table]
        # Cutting a table by row may leave the last ranks none.
        shards = [shard for shard in option.shards if shard.size[0]]
        rectangles[table] = [Shard(shard.rank, *shard.offset, *shard.size) for shard in shards]
        sizes = [PlacedShard(shard.rank, shard_bytes(job, rows, *shard.size)) for shard in shards]
        for shard, (rank, size) in zip(shards, sizes, strict=True):
            device_bytes[rank] += shard.storage.hbm
            host_bytes[rank] += shard.storage.ddr
            if option.compute_kernel != "dense":
                save_bytes[rank] += size
        kind, kernel = option.sharding_type, option.compute_kernel
        placed.append(PlacedTable(table, rows, widths[table], kind, kernel, sizes))
    return Plan(
        placed,
        device_bytes,
        host_bytes,
        rectangles,
        reserved.head,
        save_bytes,
        sent_bytes(job, machines, placed, rectangles, traffic),
        counted_ids=bool(traffic.samples),
    )


def _attempts(job: Job, machines: Machines, traffic: Traffic) -> list[_Attempt]:
    """From the fastest plan to the one that needs the least memory on a device.

    Left to try every sharding of every table, the planner takes minutes for 200 tables on 64 ranks.
    """
    world = machines.world
    rows = {
        table: count
        for table, count in traffic.layout.tables.items()
        if count > job.tables.replicate_up_to and world > 1
    }
    ids = {table: traffic.distinct(table, 0, count) for table, count in rows.items()}
    most_ids = max(_WHOLE_SHARE * sum(ids.values()) / world, _FEW_IDS)
    most_rows = max(_WHOLE_SHARE * sum(rows.values()) / world, _FEW_ROWS)
    heavy = [table for table in rows if ids[table] > most_ids or rows[table] > most_rows]
    attempts = [_Attempt(heavy, ["fused"], SortBy.PERF), _Attempt(rows, ["fused"], SortBy.STORAGE)]
    if machines.device == "cuda":
        attempts.append(_Attempt(rows, ["fused", "fused_uvm_caching"], SortBy.STORAGE))
    return attempts


def _search(
    job: Job,
    tables: torchrec.EmbeddingBagCollection,
    topology: Topology,
    traffic: Traffic,
    attempt: _Attempt,
) -> dict[str, ShardingOption] | None:
    """Runs TorchRec's planner, and returns its choice for each table. None if they don't fit."""
    layout = traffic.layout
    constraints = {
        config.name: _allowed(job, table, config, topology.world_size, attempt)
        for table, config in zip(layout.tables, tables.embedding_bag_configs(), strict=True)
    }
    chosen: dict[str, ShardingOption] = {}

    def record(options: list[ShardingOption]) -> list[ShardingOption]:
        chosen.update({_table_of(option, layout): option for option in options})
        return options

    planner = EmbeddingShardingPlanner(
        topology,
        batch_size=1,
        enumerator=_Enumerator(job, topology, constraints, traffic),
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(0),  # already taken off `topology`
        # It moves the largest tables to host memory first, and stops once more only do harm.
        proposer=GreedyProposer(threshold=2),
        partitioner=GreedyPerfPartitioner(attempt.first_by),
        stats=NoopEmbeddingStats(),
        debug=False,
        callbacks=[record],
    )
    try:
        planner.plan(tables, [_Sharder()])
    except PlannerError:
        return None
    return chosen


def _allowed(
    job: Job, table: str, config: torchrec.EmbeddingBagConfig, world: int, attempt: _Attempt
) -> ParameterConstraints:
    if config.num_embeddings <= job.tables.replicate_up_to:
        return ParameterConstraints(["data_parallel"], ["dense"])
    kind = job.tables.pin.get(table, job.tables.sharding)
    if kind == "auto":
        kind = "row_wise" if table in attempt.by_row else "table_wise"
    least_columns = padded(max(config.embedding_dim // world, 1))
    return ParameterConstraints([kind], attempt.kernels, min_partition=least_columns)

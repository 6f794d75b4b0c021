"""The sharding plan. The job sets each table's optimizer; TorchRec's planner only places it."""

import math
import traceback
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError, ShardingOption
from torchrec.distributed.types import ParameterSharding

from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError
from ctrdist.features.layout import Layout
from ctrdist.tables.machines import Machines, Worker, machines_of
from ctrdist.tables.memory import Reserved, padded, reserved_bytes, shard_bytes
from ctrdist.tables.routing import Routing
from ctrdist.tables.torchrec_internals import assign_devices, declare_optimizer, set_table_lr
from ctrdist.tables.torchrec_names import table_key

_OPTIMIZERS = {
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
}


class PlacedShard(NamedTuple):
    rank: int
    size: int
    """The bytes of its weights and optimizer state."""


@dataclass(frozen=True)
class PlacedTable:
    table: str
    rows: int
    width: int
    sharding: str
    kernel: str
    shards: list[PlacedShard]


@dataclass(frozen=True)
class Plan:
    tables: list[PlacedTable]
    device_bytes: list[int]
    """Each rank's estimated GPU memory: shards or their caches, the batch, and the head."""
    host_bytes: list[int]
    """Each rank's estimated host memory, save buffers included."""
    by_name: dict[str, ParameterSharding]
    """The same plan as TorchRec takes it, by each table's `table_key`."""
    head_bytes: int
    """The bytes that each rank reserves for the head. On a GPU this includes CUDA's overhead."""
    save_bytes: list[int]
    """The part of each rank's host memory that is save buffers."""


class _Solution(NamedTuple):
    """What TorchRec's planner chose, by each table's `table_key`."""

    shardings: dict[str, ParameterSharding]
    options: dict[str, ShardingOption]
    """The estimates behind the shardings."""


class _Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        # TorchRec offers row-wise sharding only on CUDA, but it works on gloo too.
        return sorted({*super().sharding_types(compute_device_type), "row_wise"})


class _Enumerator(EmbeddingEnumerator):
    """Adds the memory that TorchRec's estimate for a shard leaves out."""

    def __init__(
        self,
        job: Job,
        topology: Topology,
        batch_size: int,
        constraints: dict[str, ParameterConstraints],
    ) -> None:
        super().__init__(topology, batch_size, constraints)
        self.job = job

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        super().populate_estimates(sharding_options)
        rowwise = self.job.tables.optimizer == "rowwise_adagrad"
        for option in sharding_options:
            if option.compute_kernel == "dense":
                continue
            for shard in option.shards:
                # The shard's checkpoint buffer, which is a second copy for a table in host memory.
                shard.storage.ddr += shard_bytes(self.job, len(option.tensor), *shard.size)
                if rowwise and option.compute_kernel == "fused_uvm_caching":
                    shard.storage.hbm += 4 * shard.size[0]  # FBGEMM keeps this state on the GPU


def collection(
    job: Job, layout: Layout, widths: dict[str, int], keys: Container[str] | None = None
) -> torchrec.EmbeddingBagCollection:
    """All tables, or those that these feature keys read, on the meta device."""
    routing = Routing(layout)
    configs = []
    lr_factors = []
    for number, (table, rows) in enumerate(layout.tables.items()):
        feature_keys = list(routing.keys_of(table))
        if keys is not None and feature_keys[0] not in keys:
            continue
        is_sharded = rows > job.tables.replicate_up_to
        is_half = is_sharded and job.tables.dtype == "fp16"
        configs.append(
            torchrec.EmbeddingBagConfig(
                name=table_key(number),
                num_embeddings=rows,
                embedding_dim=padded(widths[table]),
                feature_names=feature_keys,
                data_type=torchrec.DataType.FP16 if is_half else torchrec.DataType.FP32,
                init_fn=lambda weight: weight,
            )
        )
        lr_factors.append(lr_factor(job, widths[table]) if is_sharded else 1)
    tables = torchrec.EmbeddingBagCollection(configs, layout.valued, torch.device("meta"))
    for weight, factor in zip(tables.parameters(), lr_factors, strict=True):
        set_table_lr(weight, factor)
    return tables


def lr_factor(job: Job, width: int) -> float:
    """FBGEMM's row-wise Adagrad averages the squared gradient over a row's padding too, which makes
    its steps larger. This undoes that."""
    corrects = job.tables.optimizer == "rowwise_adagrad" and "padded_rate" not in job.legacy
    return math.sqrt(width / padded(width)) if corrects else 1.0


def has_fixed_sizes(job: Job, layout: Layout) -> bool:
    """Whether whole tables can use `FixedExchange`. Fused Adam would move its padding's row."""
    single = not any(lookup.is_bag or lookup.is_sequence for lookup in layout.lookups)
    return single and not layout.valued and job.tables.optimizer != "adam"


def shared_plan(
    job: Job, layout: Layout, widths: dict[str, int], workers: Sequence[Worker]
) -> Plan:
    """Rank 0 plans and broadcasts the result. If planning fails, every rank raises its error."""
    outcome: list[Plan | Exception | None] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = plan_tables(job, layout, widths, machines_of(workers))
        except JobError as error:
            outcome[0] = error
        except Exception:  # sent as text, because not every exception can be pickled
            outcome[0] = RunError(f"planning the tables failed:\n{traceback.format_exc()}")
    dist.broadcast_object_list(outcome)
    (plan,) = outcome
    if isinstance(plan, Exception):
        raise plan
    assert plan is not None
    assign_devices(plan.by_name, [worker.device for worker in workers])
    return plan


def plan_tables(job: Job, layout: Layout, widths: dict[str, int], machines: Machines) -> Plan:
    reserved = reserved_bytes(job, layout, machines)
    tables = collection(job, layout, widths)
    configs = dict(zip(layout.tables, tables.embedding_bag_configs(), strict=True))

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

    def search(whole: bool) -> _Solution | None:
        constraints = _constraints(job, layout, configs, machines, whole)
        return _search(job, tables, topology, constraints)

    # With one id per lookup, whole tables send the fewest bytes, so they are used if they fit.
    solution = search(whole=True) if has_fixed_sizes(job, layout) else None
    if solution is None:
        solution = search(whole=False)
    if solution is None:
        raise _too_large(job, list(configs.values()), machines, reserved)

    placed = []
    for table, config in configs.items():
        option = solution.options[config.name]
        rows = config.num_embeddings
        shards = []
        for shard in option.shards:
            size = shard_bytes(job, rows, *shard.size)
            shards.append(PlacedShard(shard.rank, size))
            device_bytes[shard.rank] += shard.storage.hbm
            host_bytes[shard.rank] += shard.storage.ddr
            if option.compute_kernel != "dense":
                save_bytes[shard.rank] += size
        placed.append(
            PlacedTable(
                table, rows, widths[table], option.sharding_type, option.compute_kernel, shards
            )
        )
    return Plan(placed, device_bytes, host_bytes, solution.shardings, reserved.head, save_bytes)


def _search(
    job: Job,
    tables: torchrec.EmbeddingBagCollection,
    topology: Topology,
    constraints: dict[str, ParameterConstraints],
) -> _Solution | None:
    """Runs TorchRec's planner. None if the tables don't fit."""
    # The planner sizes optimizer state as a multiple of the table. Adagrad's stays fp32, and so is
    # twice an fp16 table, as Adam's is twice an fp32 one. RMSprop's is as large as Adagrad's.
    is_half_adagrad = job.tables.optimizer == "adagrad" and job.tables.dtype == "fp16"
    fused = "adam" if is_half_adagrad else job.tables.optimizer
    dense = "adagrad" if job.train.optimizer == "rmsprop" else job.train.optimizer
    for weight in tables.parameters():
        replicated = len(weight) <= job.tables.replicate_up_to
        declare_optimizer(weight, _OPTIMIZERS[dense if replicated else fused])
    chosen: dict[str, ShardingOption] = {}

    def record(options: list[ShardingOption]) -> list[ShardingOption]:
        chosen.update({option.name: option for option in options})
        return options

    batch_size = math.ceil(job.train.batch_size / topology.world_size)
    planner = EmbeddingShardingPlanner(
        topology,
        batch_size,
        enumerator=_Enumerator(job, topology, batch_size, constraints),
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(0),  # already taken off `topology`
        proposer=[GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()],
        stats=NoopEmbeddingStats(),
        debug=False,
        callbacks=[record],
    )
    try:
        plan = planner.plan(tables, [_Sharder()])
    except PlannerError:
        return None
    return _Solution(dict(plan.plan[""]), chosen)  # "" is the path of the root module


def _constraints(
    job: Job,
    layout: Layout,
    configs: dict[str, torchrec.EmbeddingBagConfig],
    machines: Machines,
    whole: bool,
) -> dict[str, ParameterConstraints]:
    """With `whole`, a table that is left to the planner must fit on one device."""
    routing = Routing(layout)
    embeddings_per_row = layout.embeddings_per_row
    by_name = {}
    for table, config in configs.items():
        constraints = _allowed_shardings(job, table, config, machines, whole)
        constraints.pooling_factors = [1.0] * len(config.feature_names)
        constraints.num_poolings = [
            sum(embeddings_per_row[i] for i in lookups)
            for lookups in routing.keys_of(table).values()
        ]
        by_name[config.name] = constraints
    return by_name


def _allowed_shardings(
    job: Job, table: str, config: torchrec.EmbeddingBagConfig, machines: Machines, whole: bool
) -> ParameterConstraints:
    rows = config.num_embeddings
    if rows <= job.tables.replicate_up_to:
        return ParameterConstraints(["data_parallel"], ["dense"])
    asked = job.tables.pin.get(table, job.tables.sharding)
    if whole and asked == "auto":
        return ParameterConstraints(["table_wise"], ["fused"])
    kinds = _automatic_shardings(machines) if asked == "auto" else [asked]
    kinds = [kind for kind in kinds if not _leaves_a_rank_empty(kind, rows, machines)]
    return ParameterConstraints(
        kinds or ["table_wise"],
        ["fused", "fused_uvm_caching"] if machines.device == "cuda" else ["fused"],
        min_partition=padded(max(config.embedding_dim // machines.world, 1)),
    )


def _automatic_shardings(machines: Machines) -> list[str]:
    kinds = ["table_wise"]
    if machines.world > 1:  # on one rank, it would only add the work of bucketing the ids by rank
        kinds.append("row_wise")
    if machines.device == "cuda" and 1 < machines.per_node < machines.world:
        kinds.append("table_row_wise")
    return kinds


def _leaves_a_rank_empty(kind: str, rows: int, machines: Machines) -> bool:
    """Such a plan passes TorchRec's planner, and then crashes."""
    ranks = {"row_wise": machines.world, "table_row_wise": machines.per_node}.get(kind)
    return ranks is not None and math.ceil(rows / ranks) * (ranks - 1) >= rows


def _too_large(
    job: Job, configs: list[torchrec.EmbeddingBagConfig], machines: Machines, reserved: Reserved
) -> JobError:
    table_bytes = sum(
        shard_bytes(job, config.num_embeddings, config.num_embeddings, config.embedding_dim)
        for config in configs
    )
    cuda = machines.device == "cuda"
    memory = machines.device_bytes if cuda else machines.host_bytes
    room = f"{memory / 1e9:,.1f} GB {'on the GPU' if cuda else 'of host memory'}"
    room += f", of which the head needs {reserved.head / 1e9:,.1f} GB"
    if cuda:
        room += f", and {machines.host_bytes / 1e9:,.1f} GB of host memory"
    if table_bytes < memory / 4:
        problem = (
            f"train.batch_size={job.train.batch_size:,} doesn't fit beside the tables. They take"
        )
        advice = ["lower train.batch_size", "narrow the model", "add workers"]
    else:
        problem = "the tables don't fit: they take"
        advice = _ways_to_fit_tables(job, cuda, head_is_large=reserved.head > memory / 4)
    return JobError(
        f"{problem} {table_bytes / 1e9:,.1f} GB, and as much again in host memory "
        f"for saving. Each of {machines.world} workers has {room}; {', or '.join(advice)}"
    )


def _ways_to_fit_tables(job: Job, cuda: bool, head_is_large: bool) -> list[str]:
    tables = job.tables
    advice = ["add workers or memory", "lower model.dim or the largest hash_size"]
    if head_is_large:
        advice.append("lower train.batch_size")
        if cuda and job.train.compile:
            advice.append("set train.compile=false")
    if tables.dtype != "fp16" and not tables.l2 and tables.optimizer != "adam":
        advice.append("set tables.dtype=fp16")
    if tables.optimizer in ("adagrad", "adam"):
        advice.append("set tables.optimizer=rowwise_adagrad")
    if tables.replicate_up_to:
        advice.append("lower tables.replicate_up_to")
    if tables.kinds != {"auto"}:
        advice.append("leave the sharding to the planner")
    return advice

"""The sharding plan. The job sets each table's optimizer; TorchRec's planner only places it."""

import contextlib
import math
import traceback
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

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

from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError
from ctrdist.features.layout import Layout
from ctrdist.tables.machines import Machines, Worker, machines_of
from ctrdist.tables.memory import Reserved, padded, reserved_bytes, shard_bytes
from ctrdist.tables.routing import Routing
from ctrdist.tables.torchrec_internals import assign_devices, declare_optimizer, set_table_lr

_OPTIMIZERS = {
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
}


@dataclass(frozen=True)
class PlacedTable:
    table: str
    rows: int
    width: int
    sharding: str
    kernel: str
    shards: list[tuple[int, int]]
    """For each shard: its rank, and the bytes of its weights and optimizer state."""


@dataclass(frozen=True)
class Plan:
    tables: list[PlacedTable]
    device_bytes: list[int]
    """Each rank's estimated GPU memory: shards or their caches, the batch, and the head."""
    host_bytes: list[int]
    """Each rank's estimated host memory, save buffers included."""
    by_name: dict[str, Any]
    """The same plan as TorchRec's `ParameterSharding` of each table."""
    head_bytes: int
    """The bytes that each rank reserves for the head. On a GPU this includes CUDA's overhead."""
    save_bytes: list[int]
    """The part of each rank's host memory that is save buffers."""


class _Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        # TorchRec offers row-wise sharding only on CUDA, but it works on gloo too.
        return sorted({*super().sharding_types(compute_device_type), "row_wise"})


class _Enumerator(EmbeddingEnumerator):
    """Adds the memory that TorchRec's estimate for a shard leaves out."""

    def __init__(self, job: Job, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.job = job

    def populate_estimates(self, sharding_options: list[ShardingOption]) -> None:
        super().populate_estimates(sharding_options)
        rowwise = self.job.tables.optimizer == "rowwise_adagrad"
        for option in sharding_options:
            for shard in option.shards if option.compute_kernel != "dense" else ():
                # The shard's checkpoint buffer, which is a second copy for a table in host memory.
                shard.storage.ddr += shard_bytes(self.job, len(option.tensor), *shard.size)
                if rowwise and option.compute_kernel == "fused_uvm_caching":
                    shard.storage.hbm += 4 * shard.size[0]  # FBGEMM keeps this state on the GPU


def collection(
    job: Job, layout: Layout, widths: dict[str, int], keys: Container[str] | None = None
) -> torchrec.EmbeddingBagCollection:
    """All tables, or those of these keys, on the meta device. TorchRec knows table i as `t{i}`."""
    configs, factors, routing = [], [], Routing(layout)
    for number, (table, rows) in enumerate(layout.tables.items()):
        own = list(routing.keys_of(table))
        if keys is not None and own[0] not in keys:
            continue
        half = job.tables.dtype == "fp16" and rows > job.tables.replicate_up_to
        configs.append(
            torchrec.EmbeddingBagConfig(
                name=f"t{number}",
                num_embeddings=rows,
                embedding_dim=padded(widths[table]),
                feature_names=own,
                data_type=torchrec.DataType.FP16 if half else torchrec.DataType.FP32,
                init_fn=lambda weight: weight,
            )
        )
        factors.append(lr_factor(job, widths[table]) if rows > job.tables.replicate_up_to else 1)
    tables = torchrec.EmbeddingBagCollection(configs, layout.valued, torch.device("meta"))
    for weight, factor in zip(tables.parameters(), factors, strict=True):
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
    outcome: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = plan_tables(job, layout, widths, machines_of(workers))
        except JobError as error:
            outcome[0] = error
        except Exception:  # sent as text, because not every exception can be pickled
            outcome[0] = RunError(f"planning the tables failed:\n{traceback.format_exc()}")
    dist.broadcast_object_list(outcome)
    if isinstance(plan := outcome[0], Exception):
        raise plan
    assign_devices(plan.by_name, [worker.device for worker in workers])
    return plan


def plan_tables(job: Job, layout: Layout, widths: dict[str, int], machines: Machines) -> Plan:
    reserved, tables = reserved_bytes(job, layout, machines), collection(job, layout, widths)
    configs = dict(zip(layout.tables, tables.embedding_bag_configs(), strict=True))
    cuda = machines.device == "cuda"
    saves = [reserved.replicated_save] + [0] * (machines.world - 1)
    device = [reserved.head if cuda else 0] * machines.world
    host = [size + (0 if cuda else reserved.head) for size in saves]
    topology = Topology(machines.world, machines.device, local_world_size=machines.per_node)
    for rank, worker in enumerate(topology.devices):
        worker.storage.hbm = max(machines.device_bytes - device[rank], 0)
        worker.storage.ddr = max(machines.host_bytes - host[rank], 0)
    routing, per_row = Routing(layout), layout.embeddings_per_row
    # With one id per lookup, whole tables send the fewest bytes, so they are used if they fit.
    for whole in [True, False] if has_fixed_sizes(job, layout) else [False]:
        constraints = {c.name: _constraints(job, t, c, machines, whole) for t, c in configs.items()}
        for table, config in configs.items():
            bags = [sum(per_row[i] for i in own) for own in routing.keys_of(table).values()]
            constraints[config.name].num_poolings = bags
        with contextlib.suppress(PlannerError):
            by_name, options = _search(job, tables, topology, constraints)
            break
    else:
        raise _too_large(job, list(configs.values()), machines, reserved)
    placed = []
    for table, config in configs.items():
        option, rows, shards = options[config.name], config.num_embeddings, []
        for shard in option.shards:
            shards.append((shard.rank, size := shard_bytes(job, rows, *shard.size)))
            device[shard.rank] += shard.storage.hbm
            host[shard.rank] += shard.storage.ddr
            saves[shard.rank] += size if option.compute_kernel != "dense" else 0
        kind = option.sharding_type, option.compute_kernel
        placed.append(PlacedTable(table, rows, widths[table], *kind, shards))
    return Plan(placed, device, host, by_name, reserved.head, saves)


def _search(
    job: Job,
    tables: torchrec.EmbeddingBagCollection,
    topology: Topology,
    constraints: dict[str, ParameterConstraints],
) -> tuple[dict[str, Any], dict[str, ShardingOption]]:
    """Runs TorchRec's planner. Returns each table's sharding, and the estimates behind it."""
    # The planner sizes optimizer state as a multiple of the table. Adagrad's stays fp32, and so is
    # twice an fp16 table, as Adam's is twice an fp32 one. RMSprop's is as large as Adagrad's.
    fused = job.tables.optimizer
    fused = "adam" if (fused, job.tables.dtype) == ("adagrad", "fp16") else fused
    dense = job.train.optimizer.replace("rmsprop", "adagrad")
    for weight in tables.parameters():
        replicated = len(weight) <= job.tables.replicate_up_to
        declare_optimizer(weight, _OPTIMIZERS[dense if replicated else fused])
    chosen: dict[str, ShardingOption] = {}

    def record(options: list[ShardingOption]) -> list[ShardingOption]:
        chosen.update({option.name: option for option in options})
        return options

    batch_size = -(-job.train.batch_size // topology.world_size)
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
    return dict(planner.plan(tables, [_Sharder()]).plan[""]), chosen


def _constraints(
    job: Job, table: str, config: torchrec.EmbeddingBagConfig, machines: Machines, whole: bool
) -> ParameterConstraints:
    """With `whole`, a table that is left to the planner must fit on one device."""
    rows, settings = config.num_embeddings, job.tables
    pooling = [1.0] * len(config.feature_names)
    if rows <= settings.replicate_up_to:
        return ParameterConstraints(["data_parallel"], ["dense"], pooling_factors=pooling)
    asked = settings.pin.get(table, settings.sharding)
    if whole and asked == "auto":
        return ParameterConstraints(["table_wise"], ["fused"], pooling_factors=pooling)
    # On one rank, row-wise sharding would only add the work of bucketing the ids by rank.
    kinds = [asked] if asked != "auto" else ["table_wise", *["row_wise"] * (machines.world > 1)]
    if asked == "auto" and machines.device == "cuda" and 1 < machines.per_node < machines.world:
        kinds.append("table_row_wise")
    # A row-wise plan that leaves a rank no rows passes the planner, and then crashes.
    ranks = {"row_wise": machines.world, "table_row_wise": machines.per_node}
    kinds = [k for k in kinds if k not in ranks or -(-rows // ranks[k]) * (ranks[k] - 1) < rows]
    return ParameterConstraints(
        kinds or ["table_wise"],
        ["fused", "fused_uvm_caching"] if machines.device == "cuda" else ["fused"],
        min_partition=padded(config.embedding_dim // machines.world or 1),
        pooling_factors=pooling,
    )


def _too_large(
    job: Job, configs: list[torchrec.EmbeddingBagConfig], machines: Machines, reserved: Reserved
) -> JobError:
    need = sum(
        shard_bytes(job, c.num_embeddings, c.num_embeddings, c.embedding_dim) for c in configs
    )
    cuda = machines.device == "cuda"
    memory = machines.device_bytes if cuda else machines.host_bytes
    room = f"{memory / 1e9:,.1f} GB {'on the GPU' if cuda else 'of host memory'}"
    room += f", of which the head needs {reserved.head / 1e9:,.1f} GB"
    room += f", and {machines.host_bytes / 1e9:,.1f} GB of host memory" * cuda
    advice = {
        "add workers or memory": True,
        "lower model.dim or the largest hash_size": True,
        "lower train.batch_size": reserved.head > memory / 4,
        "set train.compile=false": cuda and reserved.head > memory / 4 and job.train.compile,
        "set tables.dtype=fp16": job.tables.dtype != "fp16"
        and not (job.tables.l2 or job.tables.optimizer == "adam"),
        "set tables.optimizer=rowwise_adagrad": job.tables.optimizer in ("adagrad", "adam"),
        "lower tables.replicate_up_to": job.tables.replicate_up_to,
        "leave the sharding to the planner": job.tables.kinds != {"auto"},
    }
    problem = "the tables don't fit: they take"
    if need < memory / 4:
        problem = (
            f"train.batch_size={job.train.batch_size:,} doesn't fit beside the tables. They take"
        )
        advice = {"lower train.batch_size": True, "narrow the model": True, "add workers": True}
    return JobError(
        f"{problem} {need / 1e9:,.1f} GB, and as much again in host memory "
        f"for saving. Each of {machines.world} workers has {room}; "
        + ", or ".join(text for text, helps in advice.items() if helps)
    )

"""Where each table goes. The job says how a table learns; TorchRec's planner only places it."""

import logging
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torchrec
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import GreedyProposer, UniformProposer
from torchrec.distributed.planner.stats import NoopEmbeddingStats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError

from ctrdist.config.job import Job
from ctrdist.data.encoder import Layout
from ctrdist.errors import JobError

RESERVED = 0.15
"""The share of a GPU's memory that is left to the head and its activations."""
_OPTIMIZERS = {
    "rowwise_adagrad": torchrec.optim.RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
}
_DENSE_STATES = {"sgd": 0, "adagrad": 1, "rmsprop": 1, "adam": 2}

# TorchRec 1.6 and 1.8 warn of their own internals, and of each replicated table.
for _logger in ("torchrec", "torch.fx._symbolic_trace"):
    logging.getLogger(_logger).setLevel(logging.ERROR)
logging.getLogger().addFilter(lambda record: "Sharding spec not found" not in str(record.msg))
warnings.filterwarnings("ignore", category=FutureWarning, module="torch(rec)?\\.")
warnings.filterwarnings("ignore", "fbgemm::dense_embedding.* an autograd kernel was not registered")


@dataclass(frozen=True)
class Machines:
    device: str
    world: int
    per_node: int
    device_bytes: int
    """Of one GPU."""
    host_bytes: int
    """One worker's share of its node's memory."""


@dataclass(frozen=True)
class Placed:
    table: str
    rows: int
    width: int
    sharding: str
    kernel: str
    shards: list[tuple[int, int]]
    """The rank of each, and the bytes of its weights and optimizer state."""


@dataclass(frozen=True)
class Plan:
    tables: list[Placed]
    device_bytes: list[int]
    """For each rank, by the planner's estimate: its shards or their caches, and their buffers."""
    host_bytes: list[int]
    by_name: dict[str, Any]
    """TorchRec's own form."""


class _Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        return sorted(
            {*super().sharding_types(compute_device_type), "row_wise"}
        )  # works on gloo too


def collection(job: Job, layout: Layout, widths: dict[str, int]) -> torchrec.EmbeddingBagCollection:
    """The tables, with no memory yet. TorchRec knows table i as `t{i}`, lookup i as `f{i}`."""
    configs = []
    for number, (table, rows) in enumerate(layout.tables.items()):
        half = job.tables.dtype == "fp16" and rows > job.tables.replicate_up_to
        configs.append(
            torchrec.EmbeddingBagConfig(
                name=f"t{number}",
                num_embeddings=rows,
                embedding_dim=_padded(widths[table]),
                feature_names=[
                    f"f{i}" for i, lookup in enumerate(layout.lookups) if lookup.table == table
                ],
                data_type=torchrec.DataType.FP16 if half else torchrec.DataType.FP32,
                init_fn=lambda weight: weight,
            )
        )
    return torchrec.EmbeddingBagCollection(configs, layout.valued, torch.device("meta"))


def plan_tables(job: Job, layout: Layout, widths: dict[str, int], machines: Machines) -> Plan:
    tables = collection(job, layout, widths)
    configs = dict(zip(layout.tables, tables.embedding_bag_configs(), strict=True))
    # The planner sizes the optimizer's state by this mark, as a multiple of the table. Adagrad's
    # stays fp32, and so is twice an fp16 table, as Adam's is twice an fp32 one.
    double = (job.tables.optimizer, job.tables.dtype) == ("adagrad", "fp16")
    for weight in tables.parameters():
        weight._optimizer_classes = [_OPTIMIZERS["adam" if double else job.tables.optimizer]]
    planner = EmbeddingShardingPlanner(
        Topology(
            machines.world,
            machines.device,
            hbm_cap=machines.device_bytes,
            ddr_cap=machines.host_bytes,
            local_world_size=machines.per_node,
        ),
        batch_size=-(-job.train.batch_size // machines.world),
        constraints={c.name: _constraints(job, table, c, machines) for table, c in configs.items()},
        storage_reservation=FixedPercentageStorageReservation(RESERVED),
        proposer=[GreedyProposer(), GreedyProposer(use_depth=False), UniformProposer()],
        stats=NoopEmbeddingStats(),
        debug=False,
    )
    try:
        by_name = dict(planner.plan(tables, [_Sharder()]).plan[""])
    except PlannerError:
        raise _too_large(job, list(configs.values()), machines) from None
    device, host, placed = [0] * machines.world, [0] * machines.world, []
    options = {option.name: option for option in planner._best_plan}
    for table, config in configs.items():
        option = options[config.name]
        for shard in option.shards:
            device[shard.rank] += shard.storage.hbm
            host[shard.rank] += shard.storage.ddr
        shards = [
            (shard.rank, _bytes(job, config.num_embeddings, *shard.size)) for shard in option.shards
        ]
        placed.append(
            Placed(
                table,
                config.num_embeddings,
                widths[table],
                option.sharding_type,
                option.compute_kernel,
                shards,
            )
        )
    return Plan(placed, device, host, by_name)


def _constraints(
    job: Job, table: str, config: torchrec.EmbeddingBagConfig, machines: Machines
) -> ParameterConstraints:
    rows, settings = config.num_embeddings, job.tables
    pooling = [1.0] * len(config.feature_names)
    if rows <= settings.replicate_up_to:
        return ParameterConstraints(["data_parallel"], ["dense"], pooling_factors=pooling)
    asked = settings.pin.get(table, settings.sharding)
    # On one rank, row-wise would only add the work of sorting the ids by their owners.
    kinds = [asked] if asked != "auto" else ["table_wise", *["row_wise"] * (machines.world > 1)]
    if asked == "auto" and machines.device == "cuda" and 1 < machines.per_node < machines.world:
        kinds.append("table_row_wise")
    # A row-wise plan that leaves a rank no rows passes the planner, and then crashes.
    ranks = {"row_wise": machines.world, "table_row_wise": machines.per_node}
    kinds = [k for k in kinds if k not in ranks or -(-rows // ranks[k]) * (ranks[k] - 1) < rows]
    # A cache would hide rows from the L2 penalty, which is applied to the table itself.
    cached = machines.device == "cuda" and not settings.l2
    return ParameterConstraints(
        kinds or ["table_wise"],
        ["fused", "fused_uvm_caching"] if cached else ["fused"],
        min_partition=_padded(config.embedding_dim // machines.world or 1),
        pooling_factors=pooling,
    )


def _padded(width: int) -> int:
    return -(-width // 4) * 4


def _bytes(job: Job, table_rows: int, rows: int, width: int) -> int:
    if table_rows <= job.tables.replicate_up_to:
        return 4 * rows * width * (1 + _DENSE_STATES[job.train.optimizer])
    state = {"rowwise_adagrad": 1, "adagrad": width, "sgd": 0, "adam": 2 * width}[
        job.tables.optimizer
    ]
    return rows * (width * (2 if job.tables.dtype == "fp16" else 4) + 4 * state)


def _too_large(
    job: Job, configs: list[torchrec.EmbeddingBagConfig], machines: Machines
) -> JobError:
    need = sum(_bytes(job, c.num_embeddings, c.num_embeddings, c.embedding_dim) for c in configs)
    room = f"{machines.host_bytes / 1e9:,.1f} GB of host memory"
    if machines.device == "cuda":
        room = f"{machines.device_bytes * (1 - RESERVED) / 1e9:,.1f} GB on the GPU and {room}"
    advice = {
        "add workers or memory": True,
        "lower model.dim or the largest hash_size": True,
        "set tables.dtype=fp16": job.tables.dtype != "fp16",
        "set tables.optimizer=rowwise_adagrad": job.tables.optimizer in ("adagrad", "adam"),
        "lower tables.replicate_up_to": job.tables.replicate_up_to,
        "leave the sharding to the planner": job.tables.kinds != {"auto"},
    }
    return JobError(
        f"the tables don't fit: they take {need / 1e9:,.1f} GB, and each of {machines.world} "
        f"workers has {room}; {', or '.join(text for text, helps in advice.items() if helps)}"
    )

"""Every private API of TorchRec, FBGEMM and torch.distributed that training relies on.

Written for TorchRec 1.6.1 and 1.8, with FBGEMM 1.6 and 1.8 and torch 2.11 and 2.13.
`tests/tables/test_torchrec_internals.py` fails when one of them moves.
"""

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection
from torchrec.distributed import comm, comm_ops, embeddingbag
from torchrec.distributed.batched_embedding_kernel import (
    BaseBatchedEmbeddingBag,
    BatchedDenseEmbeddingBag,
    BatchedFusedEmbeddingBag,
)
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ParameterSharding, QuantizedCommCodecs, ShardingEnv

from ctrdist.base import process
from ctrdist.tables.torchrec_names import lookup_of

# TorchRec warns about its own internals, and about each replicated table.
for _logger in ("torchrec", "torch.fx._symbolic_trace"):
    logging.getLogger(_logger).setLevel(logging.ERROR)
logging.getLogger().addFilter(lambda record: "Sharding spec not found" not in str(record.msg))
warnings.filterwarnings("ignore", category=FutureWarning, module="torch(rec)?\\.")
warnings.filterwarnings("ignore", "`_get_pg_default_device`|Multiple backends", module="torchrec")
warnings.filterwarnings("ignore", "fbgemm::dense_embedding.* an autograd kernel was not registered")


def declare_optimizer(weight: Tensor, optimizer: type[torch.optim.Optimizer]) -> None:
    """Tells the planner how much optimizer state to allow for a table."""
    weight._optimizer_classes = [optimizer]  # type: ignore[attr-defined]


def set_table_lr(weight: Tensor, lr: float) -> None:
    """TorchRec gives the tables of each learning rate a kernel of their own."""
    weight._optimizer_kwargs = [{"lr": lr}]  # type: ignore[attr-defined]


def assign_devices(shardings: dict[str, ParameterSharding], devices: Sequence[str]) -> None:
    """The planner assumes that rank r has GPU r mod workers per node. This sets the real ones."""
    for sharding in shardings.values():
        if not sharding.sharding_spec:  # a replicated table
            continue
        for shard in sharding.sharding_spec.shards:
            rank = shard.placement.rank()
            shard.placement = dist._remote_device(f"rank:{rank}/{devices[rank]}")


class _NoDDP(nn.Module):
    def __init__(self, module: nn.Module, **options: object) -> None:
        super().__init__()
        self.module = module
        self.forward = module.forward


def sharded_collection(
    tables: EmbeddingBagCollection,
    shardings: dict[str, ParameterSharding],
    fused_settings: dict[str, object],
    device: torch.device,
    codecs: dict[str, QuantizedCommCodecs] | None,
    per_node: int,
    timeout: timedelta,
) -> ShardedEmbeddingBagCollection:
    """A collection that doesn't average the replicated tables' gradients.

    TorchRec would wrap those tables in a static-graph DDP, where no backward pass can be skipped.
    """
    ranks = ShardingEnv.from_process_group(dist.group.WORLD)
    comm._INTRA_PG = comm._CROSS_PG = None  # drop the destroyed groups of an earlier run
    with (
        process.environment({"LOCAL_WORLD_SIZE": str(per_node)}),  # TorchRec's ranks per node
        process.attribute(embeddingbag, "DistributedDataParallel", _NoDDP),
        # It would draw weights on one thread, which `first_values` or a checkpoint then replaces.
        process.attribute(BaseBatchedEmbeddingBag, "init_parameters", lambda kernel: None),
    ):
        collection = ShardedEmbeddingBagCollection(
            tables, shardings, ranks, fused_settings, device, codecs
        )
    # Table-row-wise sharding makes these process groups, with torch's default timeout.
    for group in filter(None, (comm._INTRA_PG, comm._CROSS_PG)):
        dist.distributed_c10d._set_pg_timeout(timeout, group)
    return collection


def summing_gradients() -> contextlib.AbstractContextManager[None]:
    """By default, TorchRec's backward pass divides the gradients by the size of a process group."""
    return process.attribute(comm_ops, "GRADIENT_DIVISION", False)


def output_widths(collection: ShardedEmbeddingBagCollection) -> dict[str, int]:
    """The padded width of each feature key, in the order of the collection's output."""
    return dict(zip(collection._embedding_names, collection._embedding_dims, strict=True))


class LocalTable(NamedTuple):
    """This rank's shard of a table."""

    name: str
    """TorchRec's name for the table."""
    shape: tuple[int, int]
    """The shape of the whole table."""
    weight: Tensor
    row: int
    column: int


class FlatState(NamedTuple):
    """The state of a fused kernel on CPU, with all its tables end to end."""

    weights: Tensor
    sums: Tensor
    """Row-wise Adagrad's."""
    lookups: np.ndarray
    """A record for each: its table's `weights_start`, `sums_start`, `rows` and `width`, and its
    first `column` in the output."""


class Kernel:
    """One FBGEMM module, which looks up several tables at once."""

    def __init__(self, kernel: BatchedFusedEmbeddingBag | BatchedDenseEmbeddingBag) -> None:
        self.fused = isinstance(kernel, BatchedFusedEmbeddingBag)
        """Whether it holds sharded tables with a fused optimizer, or else replicated tables."""
        self.module = kernel.emb_module
        self.lookups = [lookup_of(key) for key in kernel.config.feature_names()]
        """The lookup that names each key, in the order of the module's input and output."""
        self.tables: list[LocalTable] = []
        weights = kernel.split_embedding_weights()
        for table, weight in zip(kernel.config.embedding_tables, weights, strict=True):
            row, column = table.local_metadata.shard_offsets if self.fused else (0, 0)
            shape = (table.num_embeddings, table.embedding_dim)
            self.tables.append(LocalTable(table.name, shape, weight, row, column))

    @property
    def lr(self) -> float:
        return self.module.get_learning_rate()

    @property
    def eps(self) -> float:
        return self.module.optimizer_args.eps

    def set_step(self, step: int) -> None:
        """FBGEMM's own `set_optimizer_step` waits for the device, and misses the host's copy."""
        self.module.iter.fill_(step)
        self.module.iter_cpu.fill_(step)

    def flat_state(self) -> FlatState:
        module = self.module
        columns = {
            "weights_start": module.weights_offsets,
            "sums_start": module.momentum1_offsets,
            "rows": module.rows_per_table,
            "width": module.D_offsets.diff(),
            "column": module.D_offsets[:-1],
        }
        record = [(name, np.int64) for name in columns]
        lookups = np.rec.fromarrays([column.numpy() for column in columns.values()], record)
        return FlatState(
            module.weights_host.detach(), module.momentum1_host.detach(), np.asarray(lookups)
        )

    def take_gradient(self) -> Tensor:
        """The flat gradient of all replicated tables. The next backward pass starts from none."""
        gradient = self.module.weights.grad
        self.module.weights.grad = None
        return gradient


def kernels_of(collection: ShardedEmbeddingBagCollection) -> Iterator[Kernel]:
    for lookup in collection._lookups:
        for module in lookup.modules():
            if isinstance(module, BatchedFusedEmbeddingBag | BatchedDenseEmbeddingBag):
                yield Kernel(module)

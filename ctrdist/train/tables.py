"""The sharded tables: TorchRec's collection, with FBGEMM's fused optimizers."""

import os
import socket
import zlib
from collections import Counter
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
import torch.distributed as dist
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor, nn
from torchrec import KeyedTensor
from torchrec.distributed import embeddingbag
from torchrec.distributed.batched_embedding_kernel import (
    BatchedDenseEmbeddingBag,
    BatchedFusedEmbeddingBag,
)
from torchrec.distributed.types import (
    CommOp,
    NoOpQuantizedCommCodec,
    QuantizedCommCodecs,
    ShardingEnv,
)

from ctrdist.config.job import Job
from ctrdist.data.encoder import Layout
from ctrdist.train.placement import Machines, Plan, collection, plan_tables
from ctrdist.train.shard import Shard, whole

_FUSED = {
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "sgd": EmbOptimType.EXACT_SGD,
    "adam": EmbOptimType.ADAM,
}
_INIT_ROWS = 2**14


class _NoDDP(nn.Module):
    """TorchRec 1.6 and 1.8 put replicated tables in a static-graph DDP, where no backward pass
    can be skipped. This stands in for it, and `Tables.update` averages their gradients."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        super().__init__()
        self.module, self.forward = module, module.forward


class _Codec(NoOpQuantizedCommCodec):
    """Sends in one type, and may hand on in another. FBGEMM's own takes more passes."""

    def __init__(self, received: torch.dtype | None) -> None:
        self.sent, self.received = torch.bfloat16, received

    def encode(self, tensor: Tensor, ctx: Any = None) -> Tensor:
        return tensor.to(self.sent)

    def decode(self, tensor: Tensor, ctx: Any = None) -> Tensor:
        return tensor.to(self.received or tensor.dtype)

    def quantized_dtype(self) -> torch.dtype:
        return self.sent


class Tables:
    def __init__(
        self, job: Job, layout: Layout, widths: dict[str, int], device: torch.device, bf16: bool
    ) -> None:
        self.job, self.layout, self.widths, self.device = job, layout, widths, device
        self.plan = _agreed_plan(job, layout, widths, device)
        self._codec = _Codec(None)  # vectors stay in bf16 until they are arranged
        codecs = QuantizedCommCodecs(self._codec, _Codec(torch.float32))
        exchanges = (CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL, CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER)
        lossy = {op.name: codecs for op in exchanges}
        fused = {"optimizer": _FUSED[job.tables.optimizer], "learning_rate": job.tables.lr}
        with mock.patch.object(embeddingbag, "DistributedDataParallel", _NoDDP):
            self.collection = embeddingbag.ShardedEmbeddingBagCollection(
                collection(job, layout, widths),
                self.plan.by_name,
                ShardingEnv.from_process_group(dist.group.WORLD),
                fused | {"eps": 1e-8},
                device,
                lossy if bf16 and dist.get_world_size() > 1 else None,
            )
        kernels = [kernel for lookup in self.collection._lookups for kernel in lookup.modules()]
        self._fused = [k for k in kernels if isinstance(k, BatchedFusedEmbeddingBag)]
        self._dense = [k for k in kernels if isinstance(k, BatchedDenseEmbeddingBag)]
        self.replicated = {
            self._name(table): nn.Parameter(weight)
            for kernel in self._dense
            for table, weight in zip(
                kernel.config.embedding_tables, kernel.split_embedding_weights(), strict=True
            )
        }
        """For the dense optimizer. They share their memory with the kernels' weights."""
        self._sharded = [
            weight for kernel in self._fused for weight in kernel.split_embedding_weights()
        ]
        self.keys = [f"f{i}" for i in range(len(layout.lookups))]
        deep = sum(not lookup.wide for lookup in layout.lookups)
        names, dims = self.collection._embedding_names, self.collection._embedding_dims
        self._permute = PermutePooledEmbeddings(dims, [names.index(k) for k in self.keys], device)
        groups = filter(None, (self.keys[:deep], self.keys[deep:]))
        self._shapes = [(len(keys), dims[names.index(keys[0])]) for keys in groups]

    def initialise(self) -> None:
        """A row's first value depends on the seed, the table's name and the row's number alone."""
        for shard in self.shards(with_optimizer=False):
            table = shard.name.removeprefix("tables/")
            (rows, columns), width = shard.tensor.shape, self.widths[table]
            for start in range(shard.row - shard.row % _INIT_ROWS, shard.row + rows, _INIT_ROWS):
                random = np.random.default_rng(
                    [self.job.train.seed, zlib.crc32(table.encode()), start]
                )
                block = torch.zeros(min(_INIT_ROWS, shard.row + rows - start), shard.shape[1])
                block[:, :width] = torch.from_numpy(
                    random.standard_normal((len(block), width), np.float32)
                )
                block = block[max(shard.row - start, 0) :, shard.column : shard.column + columns]
                shard.tensor[max(start - shard.row, 0) :][: len(block)] = (
                    block * self.job.model.init_std
                )

    def look_up(self, context: Any, ids: Any) -> Any:
        """Pools the ids that were sent here, and starts sending the vectors back: in fp32 when
        evaluating."""
        self._codec.sent = torch.bfloat16 if torch.is_grad_enabled() else torch.float32
        return self.collection.compute_and_output_dist(context, ids)

    def arranged(self, pooled: KeyedTensor) -> list[Tensor]:
        """[rows, fields, width], and the same for any crosses. TorchRec orders by the plan."""
        values = pooled.values() if pooled.keys() == self.keys else self._permute(pooled.values())
        sizes = [fields * width for fields, width in self._shapes]
        parts = values.float().split(sizes, 1) if len(sizes) > 1 else [values.float()]
        return [part.unflatten(1, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def set_rate(self, factor: float) -> None:
        """To be called before the lookup, as the kernels take their rate from it."""
        self._rate = self.job.tables.lr * factor
        for kernel in self._fused:
            kernel.emb_module.set_learning_rate(self._rate)

    def set_steps_taken(self, steps: int) -> None:
        """For Adam's bias correction. FBGEMM counts lookups, those of evaluation too."""
        for kernel in self._fused if self.job.tables.optimizer == "adam" else ():
            kernel.emb_module.iter.fill_(steps)
            kernel.emb_module.iter_cpu.fill_(steps)

    def update(self, looked_up: list[Tensor], gradients: list[Tensor], sound: Tensor) -> None:
        """Steps the sharded tables, and leaves the replicated ones their gradients."""
        for kernel in self._dense:
            kernel.emb_module.weights.grad = None
        torch.autograd.backward(looked_up, gradients)
        if self.job.tables.l2 and self._sharded:
            torch._foreach_mul_(self._sharded, 1 - sound * min(self._rate * self.job.tables.l2, 1))
        for kernel in self._dense:
            flat = kernel.emb_module.weights.grad
            dist.all_reduce(flat.div_(dist.get_world_size()))
            weights = [
                self.replicated[self._name(table)] for table in kernel.config.embedding_tables
            ]
            for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.grad = part.view_as(weight)

    def shards(self, with_optimizer: bool = True) -> list[Shard]:
        found = [whole(f"tables/{name}", weight) for name, weight in self.replicated.items()]
        for kernel in self._fused:
            kernel.flush()  # any cache goes back to its table, and is emptied: a load may follow
            kernel.purge()
            tables, weights = kernel.config.embedding_tables, kernel.split_embedding_weights()
            stateful = with_optimizer and self.job.tables.optimizer != "sgd"
            states = kernel.emb_module.split_optimizer_states() if stateful else [()] * len(tables)
            for table, weight, moments in zip(tables, weights, states, strict=True):
                name, (row, column) = (
                    f"tables/{self._name(table)}",
                    table.local_metadata.shard_offsets,
                )
                shape = (table.num_embeddings, table.embedding_dim)
                found.append(Shard(name, shape, weight, row, column))
                for number, moment in enumerate(moments, 1):
                    key = f"optimizer/{self.job.tables.optimizer}.moment{number}/{name}"
                    found.append(
                        Shard(key, shape[: moment.dim()], moment.view(len(weight), -1), row, column)
                    )
        if self.device.type == "cuda":  # kernels may still be writing to tables in host memory
            torch.cuda.synchronize(self.device)
        return found

    def _name(self, table: Any) -> str:
        return list(self.layout.tables)[int(table.name[1:])]


def _agreed_plan(job: Job, layout: Layout, widths: dict[str, int], device: torch.device) -> Plan:
    """Every worker plans for the least memory that any has, and so they all get the same plan."""
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    node = os.environ.get("CTRDIST_NODE", socket.gethostname())
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (node, str(device), memory, psutil.virtual_memory().total))
    nodes, devices, gpus, hosts = zip(*everyone, strict=True)
    workers = Counter(nodes)
    per_node = workers[node] if len(set(workers.values())) == 1 else 1
    os.environ["LOCAL_WORLD_SIZE"] = str(per_node)
    host = min(size // workers[node] for node, size in zip(nodes, hosts, strict=True))
    plan = plan_tables(
        job, layout, widths, Machines(device.type, len(nodes), per_node, min(gpus), host)
    )
    for sharding in plan.by_name.values():  # TorchRec takes rank r to be on GPU r mod per_node
        for shard in sharding.sharding_spec.shards if sharding.sharding_spec else ():
            rank = shard.placement.rank()
            shard.placement = dist._remote_device(f"rank:{rank}/{devices[rank]}")
    return plan

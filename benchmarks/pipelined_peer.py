"""TorchRec on several ranks, with all that it offers against a slow link."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.streamable import Pipelineable

from benchmarks.peers import PlainModel, Rows, Step


@dataclass
class Batch(Pipelineable):
    ids: torchrec.KeyedJaggedTensor
    numbers: Tensor
    labels: Tensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in vars(self).values()))

    def record_stream(self, stream: torch.Stream) -> None:
        for part in vars(self).values():
            part.record_stream(stream)


class Loss(nn.Module):
    """A module without tables, which the pipeline doesn't trace, and so may be compiled."""

    def __init__(self, model: PlainModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, pooled: torchrec.KeyedTensor, numbers: Tensor, labels: Tensor) -> Tensor:
        vectors = pooled.values().view(len(numbers), -1, self.model.width)
        logits = self.model.run_head(self.model, vectors, numbers)
        return binary_cross_entropy_with_logits(logits, labels)


class Trained(nn.Module):
    def __init__(self, model: PlainModel) -> None:
        super().__init__()
        self.tables = model.tables
        del model.tables
        self.loss = Loss(model)

    def forward(self, batch: Batch) -> tuple[Tensor, None]:
        return self.loss(self.tables(batch.ids), batch.numbers, batch.labels), None


def pipelined_torchrec(
    sizes: Sequence[int],
    batches: Sequence[Rows],
    device: torch.device,
    bf16: bool,
    replicate_up_to: int,
) -> Step:
    """DeepFM under `TrainPipelineSparseDist`, with a compiled head and fused optimizers.

    Vectors travel in 16 bits and their gradients in 8. The head's are all-reduced in 16, the
    fewest that TorchRec has for them, during the backward pass.
    """
    model = Trained(PlainModel("deepfm", sizes, bf16, compiled=True))
    constraints = {}
    for config, weight in zip(
        model.tables.embedding_bag_configs(), model.tables.parameters(), strict=True
    ):
        if config.num_embeddings <= replicate_up_to:
            constraints[config.name] = ParameterConstraints(["data_parallel"], ["dense"])
        else:
            constraints[config.name] = ParameterConstraints(["table_wise"], ["fused"])
            apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, [weight], {"lr": 0.01})
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.INT8), device=device)
    sharders = [EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs)]
    topology = Topology(dist.get_world_size(), device.type)
    planner = EmbeddingShardingPlanner(topology, constraints=constraints, debug=False)
    sharded = DistributedModelParallel(
        model,
        device=device,
        plan=planner.collective_plan(model, sharders),
        sharders=sharders,
        data_parallel_wrapper=DefaultDataParallelWrapper(allreduce_comm_precision="fp16"),
    )
    dense = [p for p in sharded.parameters() if not hasattr(p, "_in_backward_optimizers")]
    pipeline = TrainPipelineSparseDist(sharded, torch.optim.Adam(dense, fused=True), device)

    keys = [f"f{i}" for i in range(len(sizes))]
    lengths = torch.ones(batches[0][0].numel(), dtype=torch.int32)
    data = (
        Batch(torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths), numbers, labels)
        for ids, numbers, labels in itertools.cycle(
            [(ids.flatten().int(), numbers, labels) for ids, numbers, labels in batches]
        )
    )
    return lambda: pipeline.progress(data)

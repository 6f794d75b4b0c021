"""TorchRec's exchange, which takes bags, histories and every kind of sharding."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from torch import Tensor
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import CommOp, NoOpQuantizedCommCodec, QuantizedCommCodecs

from ctrdist.base.clock import Clock
from ctrdist.loading.batch import Batch
from ctrdist.tables import torchrec_internals
from ctrdist.tables.exchange import Copy, Groups, Ids
from ctrdist.tables.routing import Bags, Routing


class _Codec(NoOpQuantizedCommCodec):
    """Casts to bf16 for the all-to-all, and optionally back.

    FBGEMM's own codec makes more passes over the tensor.
    """

    def __init__(self, received: torch.dtype | None) -> None:
        self.sent, self.received = torch.bfloat16, received

    def encode(self, tensor: Tensor, ctx: Any = None) -> Tensor:
        return tensor.to(self.sent)

    def decode(self, tensor: Tensor, ctx: Any = None) -> Tensor:
        return tensor.to(self.received or tensor.dtype)

    def quantized_dtype(self) -> torch.dtype:
        return self.sent


def bf16_codecs() -> dict[str, QuantizedCommCodecs]:
    """Vectors stay in bf16 until they are put in groups."""
    exchanges = (CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL, CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER)
    codecs = QuantizedCommCodecs(_Codec(None), _Codec(torch.float32))
    return {op.name: codecs for op in exchanges}


class JaggedExchange:
    """An `Exchange`. Its `Ids` hold each collection's context, and then each collection's ids."""

    def __init__(
        self,
        routing: Routing,
        collections: Sequence[Any],
        codecs: dict[str, QuantizedCommCodecs] | None,
        device: torch.device,
    ) -> None:
        self._routing, self._layout, self._collections = routing, routing.layout, collections
        self._codecs, self._device = codecs or {}, device
        self._ones = functools.cache(lambda n: torch.ones(n, dtype=torch.int32, device=device))
        self._looked_up: Groups = {}
        self._gradients: Groups = {}
        if not self._layout.histories:
            groups, dims = self._layout.groups, torchrec_internals.output_widths(collections[0])
            self._by_group = [f"f{i}" for own in groups.values() for i in own]
            order = [list(dims).index(key) for key in self._by_group]
            self._permute = PermutePooledEmbeddings(list(dims.values()), order, device)
            self._shapes = {g: (len(own), dims[f"f{own[0]}"]) for g, own in groups.items()}

    def send_ids(self, batch: Batch, copy: Copy) -> Ids:
        def keyed(keys: Iterable[str], bags: Bags) -> KeyedJaggedTensor:
            lengths = self._ones(len(bags.ids)) if bags.lengths is None else copy(bags.lengths)
            return KeyedJaggedTensor(
                list(keys), copy(bags.ids), copy(bags.values), lengths, length_per_key=bags.per_key
            )

        routing, contexts = self._routing, [own.create_context() for own in self._collections]
        ids = map(keyed, routing.collections, routing.split(batch, self._common_bags(batch)))
        each = zip(self._collections, contexts, ids, strict=True)
        pending = [own.input_dist(context, keyed) for own, context, keyed in each]
        return Ids([*contexts, *pending], routing.bag_counts(batch))

    def wait_for_sizes(self, ids: Ids) -> Ids:
        count = len(self._collections)
        return Ids([*ids.parts[:count], *(p.wait() for p in ids.parts[count:])], ids.details)

    wait_for_ids = wait_for_sizes

    def look_up(self, ids: Ids, clock: Clock) -> Groups:
        for codecs in self._codecs.values():
            codecs.forward.sent = torch.bfloat16 if torch.is_grad_enabled() else torch.float32
        each = zip(self._collections, ids.parts, ids.parts[len(self._collections) :], strict=False)
        pending = [own.compute_and_output_dist(context, keyed) for own, context, keyed in each]
        clock.lap("lookup")
        outputs = [vectors.wait() for vectors in pending]
        if self._layout.histories:
            self._looked_up = self._jagged_groups(outputs, ids.details)
        else:
            self._looked_up = self._permuted_groups(*outputs)
        return {group: vectors.detach() for group, vectors in self._looked_up.items()}

    def send_gradients(self, gradients: Groups) -> None:
        """TorchRec sends them only in the backward pass, which also updates the tables."""
        self._gradients = gradients

    def apply_gradients(self, adjust: Callable[[Tensor], Tensor] | None) -> None:
        if adjust:
            gradients = [adjust(self._gradients[group]) for group in self._looked_up]
            with torchrec_internals.summing_gradients():
                torch.autograd.backward(list(self._looked_up.values()), gradients)
        self._looked_up = self._gradients = {}

    def _common_bags(self, batch: Batch) -> int:
        """With histories, each rank has its own number of bags, which TorchRec allows. But its
        row-wise backward pass then needs an uneven all-gather, which NCCL has and gloo lacks."""
        if self._device.type == "cuda" or not self._layout.histories or dist.get_world_size() == 1:
            return 0
        dist.all_reduce(most := torch.tensor(self._routing.most_bags(batch)), dist.ReduceOp.MAX)
        return int(most)

    def _jagged_groups(self, outputs: Sequence[KeyedTensor], bag_counts: Sequence[int]) -> Groups:
        looked_up: dict[int, Tensor] = {}
        for keys, output in zip(self._routing.collections, outputs, strict=True):
            columns = output.values().float().split(output.length_per_key(), 1)
            for key, bags in zip(output.keys(), columns, strict=True):
                counts = [bag_counts[i] for i in keys[key]]
                looked_up |= zip(
                    keys[key], bags.split([*counts, len(bags) - sum(counts)]), strict=False
                )
        groups = self._layout.groups.items()
        found = {group: torch.stack([looked_up[i] for i in own], 1) for group, own in groups}
        lookups = enumerate(self._layout.lookups)
        return found | {lookup.group: looked_up[i] for i, lookup in lookups if lookup.is_sequence}

    def _permuted_groups(self, pooled: KeyedTensor) -> Groups:
        """TorchRec orders the lookups by the sharding plan. Without sequences, at most one kernel
        puts them in the order of the groups."""
        in_order = pooled.keys() == self._by_group
        values = (pooled.values() if in_order else self._permute(pooled.values())).float()
        sizes = [lookups * width for lookups, width in self._shapes.values()]
        parts = values.split(sizes, 1) if len(sizes) > 1 else [values]
        pairs = zip(self._shapes.items(), parts, strict=True)
        return {group: part.unflatten(1, shape) for (group, shape), part in pairs}

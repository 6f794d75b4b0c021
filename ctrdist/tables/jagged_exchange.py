"""TorchRec's exchange, which takes bags, histories and every kind of sharding."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from torch import Tensor
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionContext,
    ShardedEmbeddingBagCollection,
)
from torchrec.distributed.types import (
    Awaitable,
    CommOp,
    NoOpQuantizedCommCodec,
    QuantizedCommCodecs,
)

from ctrdist.base.clock import Clock
from ctrdist.loading.batch import Batch
from ctrdist.tables import torchrec_internals
from ctrdist.tables.exchange import Adjust, Copy, Groups, OnDevice
from ctrdist.tables.routing import Bags, Routing
from ctrdist.tables.torchrec_names import feature_key


class _Codec(NoOpQuantizedCommCodec):
    """Casts to bf16 for the all-to-all, and optionally back.

    FBGEMM's own codec makes more passes over the tensor.
    """

    def __init__(self, received: torch.dtype | None) -> None:
        self.sent = torch.bfloat16
        self.received = received

    def encode(self, tensor: Tensor, ctx: object = None) -> Tensor:
        return tensor.to(self.sent)

    def decode(self, tensor: Tensor, ctx: object = None) -> Tensor:
        return tensor.to(self.received or tensor.dtype)

    def quantized_dtype(self) -> torch.dtype:
        return self.sent


def bf16_codecs() -> dict[str, QuantizedCommCodecs]:
    """Vectors stay in bf16 until they are put in groups."""
    exchanges = (CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL, CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER)
    codecs = QuantizedCommCodecs(_Codec(None), _Codec(torch.float32))
    return {op.name: codecs for op in exchanges}


class JaggedIds(NamedTuple):
    contexts: list[EmbeddingBagCollectionContext]
    features: list[Awaitable[Awaitable[KJTList]] | Awaitable[KJTList] | KJTList]
    """Each collection's ids. The first `wait` is for their sizes, and the second for the ids."""
    bag_counts: list[int]
    """See `Routing.bag_counts`."""

    @property
    def parts(self) -> list[OnDevice]:
        return [*self.contexts, *self.features]

    def after_wait(self) -> "JaggedIds":
        return JaggedIds(self.contexts, [ids.wait() for ids in self.features], self.bag_counts)


class _GroupShape(NamedTuple):
    lookups: int
    width: int


class JaggedExchange:
    """An `Exchange`."""

    def __init__(
        self,
        routing: Routing,
        collections: Sequence[ShardedEmbeddingBagCollection],
        codecs: dict[str, QuantizedCommCodecs] | None,
        device: torch.device,
    ) -> None:
        self._routing = routing
        self._layout = routing.layout
        self._collections = collections
        self._codecs = codecs or {}
        self._device = device
        self._ones = functools.cache(lambda n: torch.ones(n, dtype=torch.int32, device=device))
        self._looked_up: Groups = {}
        self._gradients: Groups = {}
        if not self._layout.histories:
            groups = self._layout.groups
            widths = torchrec_internals.output_widths(collections[0])
            self._keys_by_group = [feature_key(i) for lookups in groups.values() for i in lookups]
            order = [list(widths).index(key) for key in self._keys_by_group]
            self._permute = PermutePooledEmbeddings(list(widths.values()), order, device)
            self._shapes = {
                group: _GroupShape(len(lookups), widths[feature_key(lookups[0])])
                for group, lookups in groups.items()
            }

    def send_ids(self, batch: Batch, copy: Copy) -> JaggedIds:
        def on_device(keys: Iterable[str], bags: Bags) -> KeyedJaggedTensor:
            lengths = self._ones(len(bags.ids)) if bags.lengths is None else copy(bags.lengths)
            return KeyedJaggedTensor(
                list(keys), copy(bags.ids), copy(bags.values), lengths, length_per_key=bags.per_key
            )

        routing = self._routing
        all_bags = routing.split(batch, self._common_bag_count(batch))
        contexts = []
        features = []
        for collection, keys, bags in zip(
            self._collections, routing.collections, all_bags, strict=True
        ):
            context = collection.create_context()
            contexts.append(context)
            features.append(collection.input_dist(context, on_device(keys, bags)))
        return JaggedIds(contexts, features, routing.bag_counts(batch))

    def wait_for_sizes(self, ids: JaggedIds) -> JaggedIds:
        return ids.after_wait()

    def wait_for_ids(self, ids: JaggedIds) -> JaggedIds:
        return ids.after_wait()

    def look_up(self, ids: JaggedIds, clock: Clock) -> Groups:
        for codecs in self._codecs.values():
            codecs.forward.sent = torch.bfloat16 if torch.is_grad_enabled() else torch.float32
        arriving = [
            collection.compute_and_output_dist(context, features)
            for collection, context, features in zip(
                self._collections, ids.contexts, ids.features, strict=True
            )
        ]
        clock.lap("lookup")
        outputs = [vectors.wait() for vectors in arriving]
        if self._layout.histories:
            self._looked_up = self._jagged_groups(outputs, ids.bag_counts)
        else:
            (pooled,) = outputs
            self._looked_up = self._permuted_groups(pooled)
        return {group: vectors.detach() for group, vectors in self._looked_up.items()}

    def send_gradients(self, gradients: Groups) -> None:
        """TorchRec sends them only in the backward pass, which also updates the tables."""
        self._gradients = gradients

    def apply_gradients(self, adjust: Adjust | None) -> None:
        if adjust:
            gradients = [adjust(self._gradients[group]) for group in self._looked_up]
            with torchrec_internals.summing_gradients():
                torch.autograd.backward(list(self._looked_up.values()), gradients)
        self._looked_up = {}
        self._gradients = {}

    def _common_bag_count(self, batch: Batch) -> int:
        """The number of bags that every rank pads its histories to, or 0 if none need pad.

        With histories, each rank has its own number of bags, which TorchRec allows. But its
        row-wise backward pass then needs an uneven all-gather, which NCCL has and gloo lacks.
        """
        if self._device.type == "cuda" or not self._layout.histories or dist.get_world_size() == 1:
            return 0
        most_bags = torch.tensor(self._routing.most_bags(batch))
        dist.all_reduce(most_bags, dist.ReduceOp.MAX)
        return int(most_bags)

    def _jagged_groups(self, outputs: Sequence[KeyedTensor], bag_counts: Sequence[int]) -> Groups:
        by_lookup: dict[int, Tensor] = {}
        for lookups_by_key, output in zip(self._routing.collections, outputs, strict=True):
            by_key = output.values().float().split(output.length_per_key(), 1)
            for key, bags in zip(output.keys(), by_key, strict=True):
                lookups = lookups_by_key[key]
                counts = [bag_counts[i] for i in lookups]
                *vectors, _padding = bags.split([*counts, len(bags) - sum(counts)])
                by_lookup.update(zip(lookups, vectors, strict=True))
        groups = {
            group: torch.stack([by_lookup[i] for i in lookups], 1)
            for group, lookups in self._layout.groups.items()
        }
        for i, lookup in enumerate(self._layout.lookups):
            if lookup.is_sequence:
                groups[lookup.group] = by_lookup[i]
        return groups

    def _permuted_groups(self, pooled: KeyedTensor) -> Groups:
        """TorchRec orders the lookups by the sharding plan. One kernel puts them in group order."""
        values = pooled.values()
        if pooled.keys() != self._keys_by_group:
            values = self._permute(values)
        values = values.float()
        sizes = [shape.lookups * shape.width for shape in self._shapes.values()]
        parts = values.split(sizes, 1) if len(sizes) > 1 else [values]
        return {
            group: part.unflatten(1, shape)
            for (group, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

"""Embedding lookup and pooling for inference: the predictor runs it, and ONNX exports it.

In training, TorchRec does the same on sharded tables.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from ctrdist.features.layout import TRAIN_ONLY, Layout
from ctrdist.model.positions import Jagged, Padded, Positions

StoredTable = Sequence[Mapping[str, Tensor]]
"""A table's shards, all of one size except the last. Each has `weights`, and in int8 also the
`scale` and `offset` of each row."""


class LookupIds(NamedTuple):
    """One lookup's ids: [batch, length] with `values` 0 for padding, or flat with `lengths`."""

    ids: Tensor
    values: Tensor | None = None
    lengths: Tensor | None = None
    """[batch]: how many of the flat ids belong to each row."""


class Pooling(nn.Module):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout = layout

    def forward(
        self, tables: Mapping[str, StoredTable], lookups: Mapping[int, LookupIds]
    ) -> tuple[dict[str, Tensor], list[Positions]]:
        """For each group, [batch, lookups, width]: the sum of each id's row times its value.

        A sequence is not pooled: it gives [positions, width], and each history its positions.
        """
        served = self.layout.served
        groups = {}
        for name, members in self.layout.groups.items():
            if name != TRAIN_ONLY:
                each = [pooled(tables[served[i].table], *lookups[i]) for i in members]
                groups[name] = torch.cat(each, 1)
        for i, lookup in served.items():
            if lookup.is_sequence:
                groups[lookup.group] = table_rows(tables[lookup.table], lookups[i].ids.flatten())
        return groups, [positions_of(lookups[h.lookups[0]]) for h in self.layout.histories]


def positions_of(sequence: LookupIds) -> Positions:
    if sequence.lengths is not None:
        return Jagged(sequence.lengths, len(sequence.ids))
    assert sequence.values is not None
    return Padded(sequence.values != 0)


def table_rows(table: StoredTable, ids: Tensor) -> Tensor:
    """[…] → […, width], in fp32."""
    if len(table) == 1:
        return _shard_rows(table[0], ids)
    shard_rows, width = table[0]["weights"].shape
    rows, shards = torch.empty(*ids.shape, width), ids // shard_rows
    for shard in shards.unique().tolist():
        rows[shards == shard] = _shard_rows(table[shard], ids[shards == shard] % shard_rows)
    return rows


def _shard_rows(shard: Mapping[str, Tensor], ids: Tensor) -> Tensor:
    rows = embedding(ids, shard["weights"]).float()
    if "scale" in shard:
        return rows * embedding(ids, shard["scale"]) + embedding(ids, shard["offset"])
    return rows


def pooled(
    table: StoredTable, ids: Tensor, values: Tensor | None, lengths: Tensor | None
) -> Tensor:
    """[batch, 1, width]"""
    rows = table_rows(table, ids)
    if values is not None:
        rows = rows * values[..., None]
    if lengths is not None:
        owners = torch.repeat_interleave(lengths)
        return rows.new_zeros(len(lengths), rows.shape[1]).index_add_(0, owners, rows)[:, None]
    return rows if values is None else rows.sum(1, keepdim=True)  # without values there is one id

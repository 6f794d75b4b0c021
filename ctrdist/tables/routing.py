"""Which of two TorchRec collections looks up which ids.

A table that no sequence uses is in the first, where each lookup is a key with one bag a row. The
other tables are in the second, where each table is one key: its pooled lookups have a bag a row,
and its sequences a bag for each id. So a history stays jagged, it shares its target's table and
fused update, and every sharding of pooled tables works for it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ctrdist.features.layout import Layout
from ctrdist.loading.batch import Batch


class Bags(NamedTuple):
    """One collection's part of a batch. Its arrays are as in `Batch`."""

    ids: np.ndarray
    values: np.ndarray | None
    lengths: np.ndarray | None
    per_key: list[int]
    """The number of ids of each key."""


class Routing:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        jagged = {lookup.table for lookup in layout.lookups if lookup.is_sequence}
        tables = [lookup.table for lookup in layout.lookups]
        pooled = {f"f{i}": [i] for i, table in enumerate(tables) if table not in jagged}
        unpooled: dict[str, list[int]] = {}
        for i, table in enumerate(tables):
            if table in jagged:
                unpooled.setdefault(f"f{tables.index(table)}", []).append(i)
        self.collections = [keys for keys in (pooled, unpooled) if keys]
        """For each collection, the lookups of each key. A key is named by its first lookup."""

    def keys_of(self, table: str) -> dict[str, list[int]]:
        keys = (item for collection in self.collections for item in collection.items())
        return {key: own for key, own in keys if self.layout.lookups[own[0]].table == table}

    def bag_counts(self, batch: Batch) -> list[int]:
        """The number of bags of each lookup. Empty for a model without sequences."""
        if not self.layout.histories:
            return []
        pairs = zip(self.layout.lookups, self.lengths(batch), strict=True)
        return [int(own.sum()) if lookup.is_sequence else len(own) for lookup, own in pairs]

    def lengths(self, batch: Batch) -> np.ndarray:
        """[lookups, padded rows]"""
        assert batch.lengths is not None
        return batch.lengths.reshape(len(self.layout.lookups), -1)

    def most_bags(self, batch: Batch) -> int:
        """The most bags that a key of the second collection has."""
        counts = self.bag_counts(batch)
        return max(sum(counts[i] for i in own) for own in self.collections[-1].values())

    def split(self, batch: Batch, bags: int = 0) -> list[Bags]:
        """The bags for each collection. Each key of the second one gets at least `bags`."""
        if batch.lengths is None:
            lookups = len(self.layout.lookups)
            return [Bags(batch.ids, batch.values, None, [len(batch.ids) // lookups] * lookups)]
        if not self.layout.histories:
            counts = self.lengths(batch).sum(1)
            return [Bags(batch.ids, batch.values, batch.lengths, counts.tolist())]
        *pooled, unpooled = (list(keys.values()) for keys in self.collections)
        return [*(self._bags(batch, keys, 0) for keys in pooled), self._bags(batch, unpooled, bags)]

    def _bags(self, batch: Batch, keys: Sequence[list[int]], least: int) -> Bags:
        counts = self.lengths(batch).sum(1)

        def gathered(flat: np.ndarray) -> np.ndarray:
            parts = np.split(flat, counts.cumsum()[:-1])
            return np.concatenate([parts[i] for own in keys for i in own])

        by_lookup = [
            np.ones(count, np.int32) if lookup.is_sequence else lengths
            for lookup, count, lengths in zip(
                self.layout.lookups, counts, self.lengths(batch), strict=True
            )
        ]
        by_key = [np.concatenate([by_lookup[i] for i in own]) for own in keys]
        # All keys need equally many bags, so the shorter ones end in empty bags.
        lengths = np.zeros((len(keys), max(least, *map(len, by_key))), np.int32)
        for padded, own in zip(lengths, by_key, strict=True):
            padded[: len(own)] = own
        values = None if batch.values is None else gathered(batch.values)
        return Bags(gathered(batch.ids), values, lengths.ravel(), lengths.sum(1).tolist())

"""Which of two TorchRec collections looks up which ids.

A table that no sequence uses is in the first, where each lookup is a key with one bag a row. The
other tables are in the second, where each table is one key: its pooled lookups have a bag a row,
and its sequences a bag for each id. So a history stays jagged, it shares its target's table and
fused update, and every sharding of pooled tables works for it.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ctrdist.features.layout import Layout
from ctrdist.loading.batch import Batch
from ctrdist.tables.torchrec_names import feature_key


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
        tables = [lookup.table for lookup in layout.lookups]
        sequence_tables = {lookup.table for lookup in layout.lookups if lookup.is_sequence}
        pooled: dict[str, list[int]] = {}
        unpooled: dict[str, list[int]] = {}
        for i, table in enumerate(tables):
            if table in sequence_tables:
                unpooled.setdefault(feature_key(tables.index(table)), []).append(i)
            else:
                pooled[feature_key(i)] = [i]
        self.collections = [keys for keys in (pooled, unpooled) if keys]
        """For each collection, the lookups of each key. A key is named by its first lookup."""

    def keys_of(self, table: str) -> dict[str, list[int]]:
        """The keys that read a table, with the lookups of each."""
        return {
            key: lookups
            for collection in self.collections
            for key, lookups in collection.items()
            if self.layout.lookups[lookups[0]].table == table
        }

    def bag_counts(self, batch: Batch) -> list[int]:
        """The number of bags of each lookup. Empty for a model without sequences."""
        if not self.layout.histories:
            return []
        return [
            int(lengths.sum()) if lookup.is_sequence else len(lengths)
            for lookup, lengths in zip(self.layout.lookups, self.lengths(batch), strict=True)
        ]

    def lengths(self, batch: Batch) -> np.ndarray:
        """[lookups, padded rows]"""
        assert batch.lengths is not None
        return batch.lengths.reshape(len(self.layout.lookups), -1)

    def most_bags(self, batch: Batch) -> int:
        """The most bags that a key of the second collection has."""
        counts = self.bag_counts(batch)
        return max(sum(counts[i] for i in lookups) for lookups in self.collections[-1].values())

    def split(self, batch: Batch, min_bags: int = 0) -> list[Bags]:
        """The bags for each collection. Each key of the second one gets at least `min_bags`."""
        if batch.lengths is None:
            lookups = len(self.layout.lookups)
            return [Bags(batch.ids, batch.values, None, [len(batch.ids) // lookups] * lookups)]
        if not self.layout.histories:
            counts = self.lengths(batch).sum(1)
            return [Bags(batch.ids, batch.values, batch.lengths, counts.tolist())]
        pooled = [self._bags(batch, keys.values(), 0) for keys in self.collections[:-1]]
        return [*pooled, self._bags(batch, self.collections[-1].values(), min_bags)]

    def _bags(self, batch: Batch, key_lookups: Collection[list[int]], min_bags: int) -> Bags:
        row_lengths = self.lengths(batch)
        id_counts = row_lengths.sum(1)

        def in_key_order(flat: np.ndarray) -> np.ndarray:
            by_lookup = np.split(flat, id_counts.cumsum()[:-1])
            return np.concatenate([by_lookup[i] for lookups in key_lookups for i in lookups])

        def bag_lengths(lookup: int) -> np.ndarray:
            if self.layout.lookups[lookup].is_sequence:
                return np.ones(id_counts[lookup], np.int32)
            return row_lengths[lookup]

        by_key = [np.concatenate([bag_lengths(i) for i in lookups]) for lookups in key_lookups]
        # All keys need equally many bags, so the shorter ones end in empty bags.
        padded = np.zeros((len(by_key), max(min_bags, *map(len, by_key))), np.int32)
        for key, lengths in enumerate(by_key):
            padded[key, : len(lengths)] = lengths
        values = None if batch.values is None else in_key_order(batch.values)
        return Bags(in_key_order(batch.ids), values, padded.ravel(), padded.sum(1).tolist())

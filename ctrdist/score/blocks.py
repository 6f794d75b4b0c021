"""Encoded rows become the network's inputs, in blocks of bounded size."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctrdist.export.read import Bundle
from ctrdist.features.layout import TRAIN_ONLY
from ctrdist.loading.batch import dense_features
from ctrdist.model.network import Network
from ctrdist.model.pooling import LookupIds, pooled, table_rows
from ctrdist.model.positions import Jagged, Positions
from ctrdist.score.encoding import EncodedRows

BLOCK_ROWS = 2048
"""Rows that go through the head at a time, so that its activations stay in the CPU cache."""
BLOCK_IDS = 2**16
"""About the most ids of bags and histories in a block. Each becomes an embedding in memory."""


class NetworkInputs(NamedTuple):
    dense: Tensor
    groups: dict[str, Tensor]
    positions: list[Positions]


class Embedded(NamedTuple):
    """One lookup's embeddings."""

    vectors: Tensor
    """[rows, 1, width], or for a sequence [positions, width]."""
    lengths: Tensor | None = None
    """For a sequence, [rows]: the number of positions of each."""

    def repeated(self, rows: int) -> "Embedded":
        """From one row to several."""
        if self.lengths is None:
            return Embedded(self.vectors.expand(rows, -1, -1))
        return Embedded(self.vectors.repeat(rows, 1), self.lengths.repeat(rows))


class Block(NamedTuple):
    rows: slice
    embedded: dict[int, Embedded]
    """By the lookup's number."""
    dense_columns: dict[str, pa.Array]


class BlockReader:
    def __init__(self, bundle: Bundle) -> None:
        self._layout = bundle.encoder.layout
        self._tables = bundle.tables
        pads = isinstance(bundle.network, Network) and bundle.network.inputs.pads
        histories = self._layout.histories if pads else ()
        self._padded_ids = sum(history.max_length * len(history.lookups) for history in histories)
        """A head that reads whole histories gets each row's padded to its `max_length`."""

    def inputs(self, encoded: EncodedRows) -> Iterator[NetworkInputs]:
        """For rows that have all the columns of the layout."""
        layout = self._layout
        for rows, embedded, dense_columns in self.blocks(encoded):
            groups = {
                group: torch.cat([embedded[i].vectors for i in lookups], 1)
                for group, lookups in layout.groups.items()
                if group != TRAIN_ONLY
            }
            dense = dense_features(dense_columns, layout, rows.stop - rows.start)
            sequences, positions = self.histories(embedded)
            yield NetworkInputs(torch.from_numpy(dense), groups | sequences, positions)

    def blocks(self, encoded: EncodedRows) -> Iterator[Block]:
        """A shared lookup is looked up and pooled once, for all the blocks."""
        size, columns = encoded
        names = self._layout.lookup_columns
        lookups = [i for i in self._layout.served if names[i].ids in columns]
        dense = [name for name in self._layout.dense_columns if name in columns]
        shared_names = {name for name, column in columns.items() if len(column) < size}
        shared = {i: self._embedded(i, columns) for i in lookups if names[i].ids in shared_names}
        for rows in _slices(self._ids_per_row(encoded)):
            count = rows.stop - rows.start
            block = {name: columns[name][rows] for name in columns.keys() - shared_names}
            for name in shared_names.intersection(dense):
                block[name] = columns[name].take(np.zeros(count, np.int32))
            embedded = {
                i: shared[i].repeated(count) if i in shared else self._embedded(i, block)
                for i in lookups
            }
            yield Block(rows, embedded, {name: block[name] for name in dense})

    def histories(
        self, embedded: Mapping[int, Embedded]
    ) -> tuple[dict[str, Tensor], list[Positions]]:
        """The group of each sequence, and the positions of each history."""
        groups: dict[str, Tensor] = {}
        positions: list[Positions] = []
        for history in self._layout.histories:
            groups |= {self._layout.lookups[i].group: embedded[i].vectors for i in history.lookups}
            vectors, lengths = embedded[history.lookups[0]]
            assert lengths is not None
            positions.append(Jagged(lengths, len(vectors)))
        return groups, positions

    def _ids_per_row(self, encoded: EncodedRows) -> np.ndarray:
        ids = np.full(encoded.size, self._padded_ids)
        for i, lookup in self._layout.served.items():
            column = encoded.columns.get(self._layout.lookup_columns[i].ids)
            if column is None or not lookup.is_bag:
                continue
            # Each candidate attends to a shared history anew, but a shared bag is already pooled.
            if lookup.is_sequence or len(column) == encoded.size:
                ids += np.diff(column.offsets)
        return ids

    def _embedded(self, i: int, columns: Mapping[str, pa.Array]) -> Embedded:
        lookup = self._layout.lookups[i]
        table = self._tables[lookup.table]
        names = self._layout.lookup_columns[i]
        values = columns[names.values] if names.values else None
        ids = _lookup_ids(columns[names.ids], values, lookup.is_bag)
        if lookup.is_sequence:
            return Embedded(table_rows(table, ids.ids), ids.lengths)
        return Embedded(pooled(table, *ids))


def _slices(ids_per_row: np.ndarray) -> Iterator[slice]:
    """Runs of rows that keep to both limits, or else are one row."""
    ids_before = np.concatenate([[0], ids_per_row.cumsum()])
    start = 0
    while start < len(ids_per_row):
        fitting = int(ids_before.searchsorted(ids_before[start] + BLOCK_IDS, "right")) - 1
        stop = min(max(fitting, start + 1), start + BLOCK_ROWS)
        yield slice(start, stop)
        start = stop


def _lookup_ids(ids: pa.Array, values: pa.Array | None, is_bag: bool) -> LookupIds:
    def tensor(column: pa.Array) -> Tensor:
        array = column.flatten().to_numpy() if is_bag else column.to_numpy()[:, None]
        return torch.from_numpy(array.copy())  # Arrow's memory is read-only

    lengths = torch.from_numpy(np.diff(ids.offsets)) if is_bag else None
    return LookupIds(tensor(ids), None if values is None else tensor(values), lengths)

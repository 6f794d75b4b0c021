"""A retrieval bundle's vectors: of encoded rows, and of the items of its catalogue."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctrdist.export.read import Bundle
from ctrdist.loading.batch import fill_dense
from ctrdist.loading.packing import Packing, packing_of
from ctrdist.metrics.places import BLOCK_ITEMS
from ctrdist.model.towers import Towers
from ctrdist.score.blocks import BlockReader, NetworkInputs
from ctrdist.score.encoding import EncodedRows
from ctrdist.side.catalogue import encoded_catalogue


class BundleVectors:
    def __init__(self, bundle: Bundle) -> None:
        assert isinstance(bundle.network, Towers)
        self._towers = bundle.network
        self._layout = bundle.encoder.layout
        self._blocks = BlockReader(bundle)
        self.stored = next(table for table in bundle.side if table.spec.is_catalogue)
        self.catalogue = encoded_catalogue(bundle.encoder, self.stored.spec, self.stored.parts)

    @torch.inference_mode()
    def of_users(self, encoded: pa.Table) -> Tensor:
        """[rows, dim]"""
        parts = [torch.zeros(0, self._towers.dim)]
        for dense, groups, positions in self._inputs(encoded, has_history=True):
            packing = None
            if positions:
                packing = Packing(*map(torch.from_numpy, packing_of(positions[0].lengths.numpy())))
            parts.append(self._towers.users(dense, groups, packing))
        return torch.cat(parts)

    @torch.inference_mode()
    def of_items(self, numbers: np.ndarray) -> Tensor:
        """[items, dim]"""
        blocks = self._inputs(self.catalogue.encoded.take(numbers), has_history=False)
        parts = (self._towers.items(dense, groups) for dense, groups, _ in blocks)
        return torch.cat([torch.zeros(0, self._towers.dim), *parts])

    def item_blocks(self) -> Iterator[Tensor]:
        """Those of all items, in the order of their numbers."""
        count = len(self.catalogue)
        for start in range(0, count, BLOCK_ITEMS):
            yield self.of_items(np.arange(start, min(start + BLOCK_ITEMS, count)))

    def _inputs(self, encoded: pa.Table, has_history: bool) -> Iterator[NetworkInputs]:
        """From the columns of one tower."""
        layout = self._layout
        for batch in encoded.to_batches():
            columns = dict(zip(batch.column_names, batch, strict=True))
            for rows, embedded, numbers in self._blocks.blocks(EncodedRows(len(batch), columns)):
                groups = {
                    group: torch.cat([embedded[i].vectors for i in lookups], 1)
                    for group, lookups in layout.groups.items()
                    if lookups[0] in embedded
                }
                dense = np.zeros((rows.stop - rows.start, layout.dense_width), np.float32)
                fill_dense(dense, numbers, layout)
                sequences, positions = self._blocks.histories(embedded) if has_history else ({}, [])
                yield NetworkInputs(torch.from_numpy(dense), groups | sequences, positions)

"""The fast path for a small request: from dicts or lists to the network's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrdist.export.read import Bundle
from ctrdist.features import kernels
from ctrdist.features.layout import TRAIN_ONLY
from ctrdist.features.stacked import Encoded, Records, StackedEncoder, Unusual
from ctrdist.formats.columns import fold
from ctrdist.formats.frames import IN_MEMORY
from ctrdist.model.pooling import StoredTable
from ctrdist.score.blocks import Block, BlockReader, NetworkInputs
from ctrdist.score.drift import Drift
from ctrdist.score.encoding import EncodedRows, SplitEncoder, optional_columns
from ctrdist.suggest.reading import chunks_to_score

MAX_ROWS = 2048


class _Gather:
    """Looks up one id per row for all the lookups of a group, in one call per stored array."""

    def __init__(self, tables: Sequence[StoredTable]) -> None:
        self._firsts = np.cumsum([0, *map(len, tables)])
        shards = [shard for table in tables for shard in table]
        self._arrays = {
            key: (
                like.numpy(),
                kernels.array_list([s[key].numpy().view(np.uint8) for s in shards], np.uint8, 2),
            )
            for key, like in shards[0].items()
        }

    def __call__(self, ids: np.ndarray) -> Tensor:
        """[lookups, rows] → [rows, lookups, width]"""
        found = {}
        for key, (like, shards) in self._arrays.items():
            out = np.empty((*ids.shape[::-1], like.shape[1]), like.dtype)
            kernels.gathered(shards, self._firsts, ids, out.view(np.uint8))
            found[key] = torch.from_numpy(out)
        rows = found["weights"].float()
        return rows * found["scale"] + found["offset"] if "scale" in found else rows


class RequestReader:
    """Bags, sequences and vectors go through the usual encoder."""

    def __init__(self, bundle: Bundle) -> None:
        self._encoder, self._layout = bundle.encoder, bundle.encoder.layout
        self._stacked, self._blocks = StackedEncoder(bundle.encoder), BlockReader(bundle)
        self._columns = set(bundle.encoder.columns)
        self._optional = optional_columns(bundle.encoder)
        self._folded = set(map(fold, self._columns))
        self._unshared_lists = SplitEncoder(bundle.encoder, self._stacked.others, {})
        self._gathers = {
            group: (
                np.array(own),
                _Gather([bundle.tables[self._layout.lookups[i].table] for i in own]),
            )
            for group, own in self._layout.groups.items()
            if group != TRAIN_ONLY
        }

    def read(self, given: Any, shared: Mapping[str, Any], drift: Drift) -> Iterator[NetworkInputs]:
        """Raises `Unusual`, before anything is counted in `drift`, for any other kind of input."""
        rows, count, absent = self._records(given, shared)
        if absent:
            shared = {**shared, **dict.fromkeys(absent)}
        encoded = self._stacked.encode(rows, shared, count)
        lists = self._encoded_lists(rows, shared, count, drift) if self._stacked.others else None

        def example(column: str, row: int) -> str:
            if column in shared:
                return f"{str(shared[column] or '')[:60]!r} in `shared`"
            value = rows[column][row] if isinstance(rows, Mapping) else rows[row][column]
            return f"{('' if value is None else str(value))[:60]!r} in {IN_MEMORY}, row {row + 1}"

        drift.count_stacked(self._stacked.fields, encoded.missing, encoded.unseen, example)
        if lists is None:
            return iter([(torch.from_numpy(encoded.numbers), self._gathered(encoded.ids), [])])
        return (self._with_lists(encoded, block) for block in self._blocks.blocks(lists))

    def _records(self, rows: Any, shared: Mapping[str, Any]) -> tuple[Records, int, frozenset[str]]:
        """The rows, their number, and the optional columns that none of them has."""
        if type(rows) is dict and not (rows and all(type(x) is list for x in rows.values())):
            if not any(x is None or type(x) in (str, int, float) for x in rows.values()):
                raise Unusual  # such as columns of arrays
            rows = [rows]
        if type(rows) is dict:
            counts, names = set(map(len, rows.values())), set(rows)
        elif type(rows) is list and set(map(type, rows)) == {dict}:
            counts, names = {len(rows)}, set()
            if shared or self._optional:
                # A row with only the columns that it needs can't repeat a shared one.
                needed = len(self._columns - self._optional - shared.keys())
                names = names.union(*rows) if max(map(len, rows)) > needed else set(rows[0])
        else:
            raise Unusual
        if shared or self._optional:
            stray = (names | shared.keys()) - self._columns
            respelled = not self._folded.isdisjoint(fold(str(name)) for name in stray)
            if respelled or names & shared.keys() or self._columns <= shared.keys():
                raise Unusual
        if len(counts) > 1 or not 0 < max(counts) <= MAX_ROWS:
            raise Unusual
        return rows, max(counts), self._optional.difference(names, shared)

    def _encoded_lists(
        self, rows: Records, shared: Mapping[str, Any], count: int, drift: Drift
    ) -> EncodedRows:
        encoder = self._unshared_lists
        if not shared.keys().isdisjoint(encoder.row_columns):
            encoder = SplitEncoder(self._encoder, self._stacked.others, shared)
        if not encoder.row_columns:
            return encoder.encode_shared(count, drift)
        chunks = chunks_to_score(rows, self._encoder.job.data, encoder.row_columns, self._optional)
        (encoded,) = encoder.encode(chunks, drift)
        return encoded

    def _gathered(self, ids: np.ndarray) -> dict[str, Tensor]:
        return {group: gather(ids[lookups]) for group, (lookups, gather) in self._gathers.items()}

    def _with_lists(self, encoded: Encoded, block: Block) -> NetworkInputs:
        layout = self._layout
        groups = self._gathered(encoded.ids[:, block.rows])
        for i, embedded in block.embedded.items():
            if not layout.lookups[i].is_sequence:
                group = layout.lookups[i].group
                groups[group][:, layout.groups[group].index(i)] = embedded.vectors[:, 0]
        dense = [torch.from_numpy(encoded.numbers[block.rows])]
        for k, length in enumerate(layout.vectors.values()):
            floats = block.dense_columns[f"vector{k}"].flatten().to_numpy()
            dense.append(torch.tensor(floats).view(-1, length))
        sequences, positions = self._blocks.histories(block.embedded)
        return torch.cat(dense, 1), groups | sequences, positions

"""The fast path for a small request: from dicts or lists to the network's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctrdist.bundle.read import Bundle
from ctrdist.features import kernels
from ctrdist.features.layout import TRAIN_ONLY
from ctrdist.features.stacked import Records, StackedEncoder, Unusual
from ctrdist.formats.dialect import fold
from ctrdist.formats.frames import IN_MEMORY, chunks_in, chunks_with
from ctrdist.formats.parse import parse
from ctrdist.model.pooling import LookupIds, StoredTable, pooled, positions_of, table_rows
from ctrdist.model.positions import Positions
from ctrdist.serve.drift import Drift

MAX_ROWS = 2048
NetworkInputs = tuple[Tensor, dict[str, Tensor], list[Positions]]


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
    """Bags, sequences and vectors go through the usual encoder, once if they are all shared."""

    def __init__(self, bundle: Bundle) -> None:
        self._layout, self._tables = bundle.encoder.layout, bundle.tables
        self._stacked, self._data = StackedEncoder(bundle.encoder), bundle.manifest.job.data
        self._lists = bundle.encoder.only(self._stacked.others)
        self._columns = set(bundle.encoder.columns)
        self._folded = set(map(fold, self._columns))
        names = {field.name for field in self._stacked.others}
        self._listed = [i for i, lookup in self._layout.served.items() if lookup.field in names]
        self._gathers = {
            group: (
                np.array(own),
                _Gather([bundle.tables[self._layout.lookups[i].table] for i in own]),
            )
            for group, own in self._layout.groups.items()
            if group != TRAIN_ONLY
        }

    def read(self, given: Any, shared: Mapping[str, Any], drift: Drift) -> NetworkInputs:
        """Raises `Unusual`, before anything is counted in `drift`, for any other kind of input."""
        rows, count = self._records(given, shared)
        encoded = self._stacked.encode(rows, shared, count)
        groups = {group: gather(encoded.ids[own]) for group, (own, gather) in self._gathers.items()}
        dense, positions = torch.from_numpy(encoded.numbers), list[Positions]()
        if self._lists.fields:
            table = self._encoded_lists(rows, shared, count, drift)
            dense, positions = self._add_lists(table, dense, groups)

        def example(column: str, row: int) -> str:
            if column in shared:
                return f"{str(shared[column] or '')[:60]!r} in `shared`"
            value = rows[column][row] if isinstance(rows, Mapping) else rows[row][column]
            return f"{('' if value is None else str(value))[:60]!r} in {IN_MEMORY}, row {row + 1}"

        drift.count_stacked(self._stacked.fields, encoded.missing, encoded.unseen, example)
        return dense, groups, positions

    def _records(self, rows: Any, shared: Mapping[str, Any]) -> tuple[Records, int]:
        if type(rows) is dict and not (rows and all(type(x) is list for x in rows.values())):
            if not any(x is None or type(x) in (str, int, float) for x in rows.values()):
                raise Unusual  # such as columns of arrays
            rows = [rows]
        if type(rows) is dict:
            counts, names = set(map(len, rows.values())), set(rows)
        elif type(rows) is list and set(map(type, rows)) == {dict}:
            counts, names = {len(rows)}, set()
            if shared:  # a row with only the columns that it needs can't repeat a shared one
                needed = len(self._columns - shared.keys())
                names = names.union(*rows) if max(map(len, rows)) > needed else set(rows[0])
        else:
            raise Unusual
        if shared:
            stray = (names | shared.keys()) - self._columns
            respelled = not self._folded.isdisjoint(fold(str(name)) for name in stray)
            if respelled or names & shared.keys() or self._columns <= shared.keys():
                raise Unusual
        if len(counts) > 1 or not 0 < max(counts) <= MAX_ROWS:
            raise Unusual
        return rows, max(counts)

    def _encoded_lists(
        self, rows: Records, shared: Mapping[str, Any], count: int, drift: Drift
    ) -> pa.Table:
        encoder, columns = self._lists, self._lists.columns
        if shared.keys() >= set(columns):
            (chunk,) = chunks_in([shared], self._data, columns)
        else:
            (chunk,) = chunks_with(shared, rows, self._data, columns)
        values = encoder.read(raw := parse(chunk, columns, self._data.label))
        raw.refuse_bad_rows()
        drift.count(encoder, raw, values, ids := encoder.ids(values))
        table = encoder.table(values, ids, len(raw.lines))
        return table if len(table) == count else table.take(np.zeros(count, np.int32))

    def _add_lists(
        self, table: pa.Table, numbers: Tensor, groups: dict[str, Tensor]
    ) -> tuple[Tensor, list[Positions]]:
        """Puts the embeddings in `groups`. Returns the dense features, and the positions."""
        layout, ids = self._layout, {}
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        for k, i in enumerate(self._listed):
            lookup = layout.lookups[i]
            ids[i] = lookup_ids(columns[f"id{k}"], columns.get(f"value{k}"), lookup.is_bag)
            if lookup.is_sequence:
                groups[lookup.group] = table_rows(self._tables[lookup.table], ids[i].ids)
            else:
                place = layout.groups[lookup.group].index(i)
                groups[lookup.group][:, place] = pooled(self._tables[lookup.table], *ids[i])[:, 0]
        vectors = (columns[f"vector{k}"].flatten().to_numpy() for k in range(len(layout.vectors)))
        dense = torch.cat([numbers, *(torch.tensor(x).view(len(table), -1) for x in vectors)], 1)
        return dense, [positions_of(ids[history.lookups[0]]) for history in layout.histories]


def lookup_ids(ids: pa.Array, values: pa.Array | None, is_bag: bool) -> LookupIds:
    def tensor(column: pa.Array) -> Tensor:
        array = column.flatten().to_numpy() if is_bag else column.to_numpy()[:, None]
        return torch.from_numpy(array.copy())  # Arrow's memory is read-only

    lengths = torch.from_numpy(np.diff(ids.offsets)) if is_bag else None
    return LookupIds(tensor(ids), None if values is None else tensor(values), lengths)

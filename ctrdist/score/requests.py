"""The fast path for a small request: from dicts or lists to the network's inputs."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ctrdist.export.read import Bundle
from ctrdist.features import kernels
from ctrdist.features.layout import TRAIN_ONLY
from ctrdist.features.stacked import Encoded, Records, Request, StackedEncoder, Unusual
from ctrdist.formats.columns import fold
from ctrdist.formats.frames import IN_MEMORY
from ctrdist.loading.batch import fill_dense
from ctrdist.model.pooling import StoredTable
from ctrdist.score.blocks import Block, BlockReader, NetworkInputs
from ctrdist.score.drift import Drift
from ctrdist.score.encoding import EncodedRows, SplitEncoder
from ctrdist.side.filling import scoring_columns
from ctrdist.suggest.reading import chunks_to_score

MAX_ROWS = 2048


class _Gather:
    """Looks up one id per row for all the lookups of a group, in one call per stored array."""

    def __init__(self, tables: Sequence[StoredTable]) -> None:
        self._firsts = np.cumsum([0, *map(len, tables)])
        parts = [part for table in tables for part in table]
        self._examples = {key: tensor.numpy() for key, tensor in parts[0].items()}
        self._bytes = {
            key: kernels.array_list([p[key].numpy().view(np.uint8) for p in parts], np.uint8, 2)
            for key in self._examples
        }

    def __call__(self, ids: np.ndarray) -> Tensor:
        """[lookups, rows] → [rows, lookups, width]"""
        arrays = {}
        for key, example in self._examples.items():
            out = np.empty((*ids.shape[::-1], example.shape[1]), example.dtype)
            kernels.gathered(self._bytes[key], self._firsts, ids, out.view(np.uint8))
            arrays[key] = torch.from_numpy(out)
        rows = arrays["weights"].float()
        return rows * arrays["scale"] + arrays["offset"] if "scale" in arrays else rows


class RequestReader:
    """Fields that are not stacked, such as lists, go through the usual encoder."""

    def __init__(self, bundle: Bundle) -> None:
        self._encoder = bundle.encoder
        self._layout = layout = bundle.encoder.layout
        self._stacked = StackedEncoder(bundle.encoder)
        self._blocks = BlockReader(bundle)
        self._columns = set(bundle.encoder.columns)
        self._optional = scoring_columns(bundle.encoder, ()).optional
        self._folded = set(map(fold, self._columns))
        self._unshared_others = SplitEncoder(bundle.encoder, self._stacked.others, {})
        self._single_ids_of_others = [
            layout.field_lookups[field.name][0]
            for field in self._stacked.others
            if field.table and not field.feature.holds_lists
        ]
        self._gathers = {
            group: (
                np.array(lookups),
                _Gather([bundle.tables[layout.lookups[i].table] for i in lookups]),
            )
            for group, lookups in layout.groups.items()
            if group != TRAIN_ONLY
        }

    def read(self, given: Any, shared: Mapping[str, Any], drift: Drift) -> Iterator[NetworkInputs]:
        """Raises `Unusual`, before anything is counted in `drift`, for any other kind of input."""
        request = self._request(given, shared)
        encoded = self._stacked.encode(request)
        others = None
        if self._stacked.others:
            others = self._encoded_others(request, drift)
            for i in self._single_ids_of_others:  # which a cross may need
                encoded.ids[i] = others.columns[self._layout.lookup_columns[i].ids].to_numpy()
        self._stacked.add_crosses(encoded.ids)
        example = functools.partial(_shown_cell, request)
        drift.count_stacked(self._stacked.fields, encoded.missing, encoded.unseen, example)
        if others is None:
            dense = torch.from_numpy(encoded.numbers)
            return iter([NetworkInputs(dense, self._gathered(encoded.ids), [])])
        return (self._with_others(encoded, block) for block in self._blocks.blocks(others))

    def _request(self, rows: Any, shared: Mapping[str, Any]) -> Request:
        """An optional column that no row has becomes a shared, missing value."""
        if type(rows) is dict and not _is_dict_of_lists(rows):
            if not any(x is None or type(x) in (str, int, float) for x in rows.values()):
                raise Unusual  # such as columns of arrays
            rows = [rows]
        if type(rows) is dict:
            sizes = set(map(len, rows.values()))
        elif type(rows) is list and set(map(type, rows)) == {dict}:
            sizes = {len(rows)}
        else:
            raise Unusual
        size = sizes.pop()
        if sizes or not 0 < size <= MAX_ROWS:
            raise Unusual
        if not (shared or self._optional):
            return Request(rows, shared, size)
        names = self._names_in(rows, shared)
        stray = (names | shared.keys()) - self._columns
        in_other_letters = not self._folded.isdisjoint(fold(str(name)) for name in stray)
        if in_other_letters or names & shared.keys() or self._columns <= shared.keys():
            raise Unusual
        absent = self._optional.difference(names, shared)
        return Request(rows, {**shared, **dict.fromkeys(absent)}, size)

    def _names_in(self, rows: Records, shared: Mapping[str, Any]) -> set[str]:
        if isinstance(rows, Mapping):
            return set(rows)
        # A row with only the columns that it needs can't repeat a shared one.
        needed = len(self._columns - self._optional - shared.keys())
        return set[str]().union(*rows) if max(map(len, rows)) > needed else set(rows[0])

    def _encoded_others(self, request: Request, drift: Drift) -> EncodedRows:
        encoder = self._unshared_others
        if not request.shared.keys().isdisjoint(encoder.row_columns):
            encoder = SplitEncoder(self._encoder, self._stacked.others, request.shared)
        if not encoder.row_columns:
            return encoder.encode_shared(request.size, drift)
        data = self._encoder.job.data
        chunks = chunks_to_score(request.rows, data, encoder.row_columns, self._optional)
        (encoded,) = encoder.encode(chunks, drift)
        return encoded

    def _gathered(self, ids: np.ndarray) -> dict[str, Tensor]:
        return {group: gather(ids[lookups]) for group, (lookups, gather) in self._gathers.items()}

    def _with_others(self, encoded: Encoded, block: Block) -> NetworkInputs:
        layout = self._layout
        groups = self._gathered(encoded.ids[:, block.rows])
        for i, embedded in block.embedded.items():
            if not layout.lookups[i].is_sequence:
                group = layout.lookups[i].group
                groups[group][:, layout.groups[group].index(i)] = embedded.vectors[:, 0]
        size = block.rows.stop - block.rows.start
        dense = np.empty((size, layout.dense_width), np.float32)
        dense[:, self._stacked.number_places] = encoded.numbers[block.rows]
        fill_dense(dense, block.dense_columns, layout)
        sequences, positions = self._blocks.histories(block.embedded)
        return NetworkInputs(torch.from_numpy(dense), groups | sequences, positions)


def _is_dict_of_lists(rows: dict[str, Any]) -> bool:
    return bool(rows) and all(type(column) is list for column in rows.values())


def _shown_cell(request: Request, column: str, row: int) -> str:
    rows, shared, _ = request
    if column in shared:
        value, place = shared[column], "`shared`"
    else:
        value = rows[column][row] if isinstance(rows, Mapping) else rows[row][column]
        place = f"{IN_MEMORY}, row {row + 1}"
    text = "" if value is None else str(value)
    return f"{text[:60]!r} in {place}"

"""Scores from a bundle, for raw rows."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ctrdist import storage
from ctrdist.data.dialect import positions
from ctrdist.data.encoder import Encoder
from ctrdist.data.files import Chunk
from ctrdist.data.parse import parse
from ctrdist.export import bundle as stored
from ctrdist.model.network import Network

BLOCK_ROWS = 2048
"""Rows that go through the head at a time, so that its activations stay in the cache."""
_ORIGIN = "the input"


class _OneDNN(TorchFunctionMode):
    """torch gives fp32 linear layers to MKL, which on AMD's CPUs takes twice as long as oneDNN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = func is linear and len(args) == 3 and args[0].dtype == torch.float32
        if plain and args[0].dim() == args[1].dim() == 2 and torch.backends.mkldnn.is_available():
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


class Predictor:
    """Holds the head in memory, and maps the tables from disk. Threads may share one."""

    def __init__(self, bundle: str | os.PathLike[str], verify: bool = True) -> None:
        """Without `verify` the files' sizes are checked, but they are not read through."""
        folder = uri = storage.absolute(bundle)
        self.manifest = stored.read_manifest(uri)
        if not storage.is_local(uri):
            self._download = tempfile.TemporaryDirectory()
            storage.copy(uri, folder := self._download.name)
        stored.check_files(folder, self.manifest, uri, verify)
        self.job = self.manifest.job
        self.encoder = Encoder(self.job, stored.mapped_arrays(f"{folder}/{stored.ENCODER}"))
        self.network = Network(self.job, self.encoder.layout).eval()
        self.network.load_state_dict(stored.mapped(f"{folder}/{stored.HEAD}"))
        self.shards = {
            name: [
                stored.mapped_arrays(f"{folder}/{stored.shard_file(number, shard)}")
                for shard in range(len(table.starts))
            ]
            for number, (name, table) in enumerate(self.manifest.tables.items())
        }

    def predict(self, rows: Any) -> np.ndarray:
        """A score for each row of an Arrow table, a DataFrame, a dict of columns or of one row's
        values, or a list of such dicts."""
        return self.network.scores(self.logits(self.encode(rows))).numpy()

    def encode(self, rows: Any) -> pa.Table:
        table = _as_table(rows, self.encoder.columns)
        raw = parse(Chunk(_ORIGIN, table), self.encoder.columns, self.job.data.label)
        encoded = self.encoder.encode(raw)
        raw.refuse_bad_rows()
        return encoded

    @torch.no_grad()
    def logits(self, encoded: pa.Table) -> Tensor:
        blocks = [self._logits(block) for block in encoded.to_batches(BLOCK_ROWS) if len(block)]
        return torch.cat(blocks) if blocks else torch.zeros(0)

    def table_rows(self, table: str, ids: np.ndarray) -> np.ndarray:
        """[ids] → [ids, width]"""
        shards, facts = self.shards[table], self.manifest.tables[table]
        if len(shards) == 1:
            return stored.unpacked(shards[0], ids)
        found = np.empty((len(ids), facts.width), np.float32)
        numbers, places = np.divmod(ids, facts.shard_rows)
        for number in np.unique(numbers):
            found[numbers == number] = stored.unpacked(shards[number], places[numbers == number])
        return found

    def _logits(self, block: pa.RecordBatch) -> Tensor:
        layout, columns = self.encoder.layout, dict(zip(block.column_names, block, strict=True))
        deep = sum(not lookup.wide for lookup in layout.lookups)
        rows = np.empty((len(block), deep, self.network.width), np.float32)
        crosses = np.empty((len(block), len(layout.lookups) - deep, 1), np.float32)
        places = [*rows.swapaxes(0, 1), *crosses.swapaxes(0, 1)]
        for i, (lookup, place) in enumerate(zip(layout.lookups, places, strict=True)):
            place[:] = self._pooled(lookup.table, columns[f"id{i}"], columns.get(f"value{i}"))
        numbers = np.empty((len(block), len(layout.numbers)), np.float32)
        for j in range(len(layout.numbers)):
            numbers[:, j] = columns[f"x{j}"].to_numpy()
        inputs = (numbers, rows, crosses) if crosses.size else (numbers, rows)
        with _OneDNN():
            return self.network(*map(torch.from_numpy, inputs))

    def _pooled(self, table: str, ids: pa.Array, values: pa.Array | None) -> np.ndarray:
        bag = pa.types.is_list(ids.type)
        vectors = self.table_rows(table, (ids.flatten() if bag else ids).to_numpy())
        if values is not None:
            vectors = vectors * (values.flatten() if bag else values).to_numpy()[:, None]
        if not bag:
            return vectors
        owners = torch.arange(len(ids)).repeat_interleave(torch.tensor(np.diff(ids.offsets)))
        pooled = torch.zeros(len(ids), vectors.shape[1])
        return pooled.index_add_(0, owners, torch.from_numpy(vectors).float()).numpy()


def _as_table(rows: Any, wanted: Sequence[str]) -> pa.Table:
    """Only the wanted columns are converted, so the others may hold anything."""
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return pa.table(rows)
    if isinstance(rows, Mapping) and any(v is None or np.isscalar(v) for v in rows.values()):
        rows = [rows]
    if isinstance(rows, Sequence):
        keys = dict.fromkeys(key for row in rows for key in row) if rows else wanted
        rows = {key: [row.get(key) for row in rows] for key in keys}
    names = list(rows.keys())
    found = positions(_ORIGIN, wanted, [str(name) for name in names])
    return pa.table({name: _as_array(rows[names[i]]) for name, i in found.items()})


def _as_array(values: Any) -> pa.Array:
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # numbers among text, or huge ids
        return pa.array([_as_text(value) for value in values])


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return [_as_text(item) for item in value]
    return None if value is None or value != value else str(value)

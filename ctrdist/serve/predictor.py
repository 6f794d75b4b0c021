"""Scores from a bundle, for raw rows."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ctrdist import storage
from ctrdist.bundle.read import Bundle, open_bundle
from ctrdist.dataset.batch import dense_features
from ctrdist.errors import JobError, suggestion
from ctrdist.features import cells
from ctrdist.features.encoder import Values
from ctrdist.features.stacked import Unusual
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import IN_MEMORY, Rows, as_array, chunks_with
from ctrdist.formats.parse import Raw, parse
from ctrdist.model.pooling import Pooling, table_rows
from ctrdist.serve.drift import Drift
from ctrdist.serve.requests import RequestReader, lookup_ids

BLOCK_ROWS = 2048
"""Rows that go through the head at a time, so that its activations stay in the CPU cache."""
_ONEDNN_ROWS = 64
"""oneDNN repacks the weights in each call, which costs more than it gains on fewer rows."""
Scores: TypeAlias = Any
"""A NumPy array. For a job with `tasks`, a dict of them by task."""


class _OneDNN(TorchFunctionMode):
    """Runs fp32 linear layers on oneDNN. torch's default, MKL, takes twice as long on AMD CPUs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = func is linear and len(args) == 3 and args[0].dtype == torch.float32
        if plain and args[0].dim() == args[1].dim() == 2 and torch.backends.mkldnn.is_available():
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


class Predictor:
    """Holds the head in memory, and maps the tables from disk. Threads may share one."""

    def __init__(self, bundle: str | os.PathLike[str] | Bundle, verify: bool = True) -> None:
        """Without `verify`, the files' sizes are checked but not their checksums."""
        if not isinstance(bundle, Bundle):
            bundle = open_bundle(storage.absolute(bundle), verify)
        self.manifest, self.job = bundle.manifest, bundle.manifest.job
        self.encoder, self.network, self.shards = bundle.encoder, bundle.network, bundle.tables
        self._bundle, self._pooling = bundle, Pooling(self.encoder.layout)
        self.drift = Drift(self.manifest.shares)
        """Counts the missing and unseen values in all rows that this predictor has encoded."""

    def predict(
        self, rows: Rows, shared: Mapping[str, Any] | None = None, drift: Drift | None = None
    ) -> Scores:
        """A score for each row, in their order.

        `shared` has the values that all rows have in common, such as the user's when the rows are
        candidates. With `drift`, missing and unseen values are counted there instead.
        """
        if not isinstance(shared := {} if shared is None else shared, Mapping):
            raise JobError(f"`shared` must be a dict, but is of the type {type(shared).__name__}")
        drift = drift or self.drift
        if isinstance(rows, dict | list):
            with contextlib.suppress(Unusual), torch.inference_mode():
                return self._scores(self._forward(*self._requests.read(rows, shared, drift)))
        parts = [self.task_logits(encoded) for encoded in self._encoded(rows, drift, shared)]
        return self._scores(torch.cat(parts or [torch.zeros(0, len(self.network.objectives))]))

    def vectors(self, field: str, values: Iterable[Any]) -> np.ndarray:
        """[values, dim]: the embedding of each value of a field, at the feature's own `dim`.

        For a field that holds lists, each value is one id.
        """
        fields = {f.name: f for f in self.encoder.fields if f.feature.kind != "cross"}
        if not (found := fields.get(field)):
            raise JobError(f"the model has no field {field!r}; {suggestion(field, fields)}")
        if found.feature.train_only or found.feature.kind == "vector":
            raise JobError(f"{field!r} is a vector or `train_only`, so it has no embedding table")
        if found.is_number and found.feature.added:
            raise JobError(f"the number {field!r} was added by an update, so it has no embedding")
        if not self.network.dim:
            raise JobError("this model has first-order weights only, and no vectors")
        table = pa.table({field: as_array([values] if np.isscalar(values) else values, field)})
        column = cells.cells(raw := parse(Chunk(IN_MEMORY, table), [field], ""), field)
        missing, numeric = self.job.data.missing, found.feature.kind == "numeric"
        held = (
            cells.numbers(column, missing)
            if numeric
            else cells.keys(column, missing, found.counted)
        )
        raw.refuse_bad_rows()
        if isinstance(held, np.ndarray) and not found.table:
            row = self.network.numeric_rows[self.encoder.layout.numbers.index(field)]
            rows = np.outer(self.encoder.scaled(found, held), row.detach().numpy())
        else:
            rows = self.table_rows(str(found.table), self.encoder.field_ids(found, held))
        return rows[:, : (found.target or found).feature.dim or self.network.dim]

    def encode(self, rows: Rows) -> pa.Table:
        return pa.concat_tables(self._encoded(rows, self.drift, {}))

    def encoded(self, raw: Raw, values: Values, drift: Drift) -> pa.Table:
        """Encodes parsed rows, and counts their missing and unseen values in `drift`."""
        drift.count(self.encoder, raw, values, ids := self.encoder.ids(values))
        return self.encoder.table(values, ids, len(raw.lines))

    def scores(self, encoded: pa.Table) -> Scores:
        return self._scores(self.task_logits(encoded))

    def logits(self, encoded: pa.Table) -> Tensor:
        """[rows]: those of the first task."""
        return self.task_logits(encoded)[:, 0]

    @torch.no_grad()
    def task_logits(self, encoded: pa.Table) -> Tensor:
        """[rows, tasks]"""
        blocks = [self._logits(block) for block in encoded.to_batches(BLOCK_ROWS) if len(block)]
        return torch.cat(blocks or [torch.zeros(0, len(self.network.objectives))])

    def table_rows(self, table: str, ids: np.ndarray) -> np.ndarray:
        """[ids] → [ids, width]"""
        return table_rows(self.shards[table], torch.tensor(ids)).numpy()

    def _encoded(self, rows: Rows, drift: Drift, shared: Mapping[str, Any]) -> Iterator[pa.Table]:
        for chunk in chunks_with(shared, rows, self.job.data, self.encoder.columns):
            raw = parse(chunk, self.encoder.columns, self.job.data.label)
            values = self.encoder.read(raw)
            raw.refuse_bad_rows()
            yield self.encoded(raw, values, drift)

    def _scores(self, logits: Tensor) -> Scores:
        scores = np.ascontiguousarray(self.network.scores(logits).numpy().T)
        return dict(zip(self.job.tasks, scores, strict=True)) if self.job.tasks else scores[0]

    def _logits(self, block: pa.RecordBatch) -> Tensor:
        layout, columns = self.encoder.layout, dict(zip(block.column_names, block, strict=True))
        lookups = {
            i: lookup_ids(columns[f"id{i}"], columns.get(f"value{i}"), lookup.is_bag)
            for i, lookup in layout.served.items()
        }
        dense = torch.from_numpy(dense_features(columns, layout, len(block)))
        return self._forward(dense, *self._pooling(self.shards, lookups))

    def _forward(self, dense: Tensor, *looked_up: Any) -> Tensor:
        with _OneDNN() if dense.shape[0] >= _ONEDNN_ROWS else contextlib.nullcontext():
            return self.network(dense, *looked_up)

    @functools.cached_property
    def _requests(self) -> RequestReader:
        return RequestReader(self._bundle)

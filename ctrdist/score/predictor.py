"""Scores from a bundle, for raw rows."""

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from ctrdist.config.features import Field
from ctrdist.errors import JobError, suggestion
from ctrdist.export.read import Bundle
from ctrdist.features import cells
from ctrdist.features.stacked import Unusual
from ctrdist.formats.columns import fold
from ctrdist.formats.files import Chunk
from ctrdist.formats.frames import IN_MEMORY, Rows, as_array, column_names, paths_in
from ctrdist.formats.parse import Raw, parse
from ctrdist.formats.records import cells_of
from ctrdist.model.network import Network
from ctrdist.model.pooling import table_rows
from ctrdist.model.positions import Positions
from ctrdist.score.blocks import BlockReader, NetworkInputs
from ctrdist.score.drift import Drift
from ctrdist.score.encoding import EncodedRows, SplitEncoder
from ctrdist.score.explaining import Explainer, Explanation
from ctrdist.score.reader import BundleReader, opened
from ctrdist.score.requests import RequestReader
from ctrdist.suggest.reading import chunks_to_score

ONLY_RECOMMENDS = "this is a retrieval model, which scores no given rows; use `recommend`"
_ONEDNN_ROWS = 64
"""oneDNN repacks the weights in each call, which costs more than it gains on fewer rows."""
Scores: TypeAlias = Any
"""A NumPy array. For a job with `tasks`, a dict of them by task."""


def _numbered(row: int) -> str:
    return f"row {row + 1}"


class _OneDNN(TorchFunctionMode):
    """Runs fp32 linear layers on oneDNN. torch's default, MKL, takes twice as long on AMD CPUs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = func is linear and len(args) == 3 and args[0].dtype == torch.float32
        if plain and args[0].dim() == args[1].dim() == 2 and torch.backends.mkldnn.is_available():
            return torch.ops.mkldnn._linear_pointwise(*args, "none", [], "")
        return func(*args, **kwargs or {})


class Predictor(BundleReader):
    """Holds the head in memory, and maps the tables from disk. Threads may share one."""

    def __init__(self, bundle: str | os.PathLike[str] | Bundle, verify: bool = True) -> None:
        """Without `verify`, the files' sizes are checked but not their checksums."""
        bundle = opened(bundle, verify)
        if not isinstance(bundle.network, Network):
            raise JobError(ONLY_RECOMMENDS)
        super().__init__(bundle)
        self.network = bundle.network
        self.shards = bundle.tables
        self._blocks = BlockReader(bundle)

    def predict(
        self, rows: Rows, shared: Mapping[str, Any] | None = None, drift: Drift | None = None
    ) -> Scores:
        """A score for each row, in their order.

        `shared` has the values that all rows have in common, such as the user's when the rows are
        candidates. With `drift`, missing and unseen values are counted there instead.
        """
        return self.joined_scores(self.block_logits(rows, shared, drift))

    def block_logits(
        self, rows: Rows, shared: Mapping[str, Any] | None = None, drift: Drift | None = None
    ) -> Iterator[Tensor]:
        """`predict`'s work, as [rows, tasks] for each block of rows. A caller may stop early."""
        for inputs in self._inputs(rows, shared, drift or self.drift):
            yield self._forward(*inputs)

    def explain(
        self, rows: Rows, shared: Mapping[str, Any] | None = None, drift: Drift | None = None
    ) -> Explanation:
        """Each field's part of each row's logit, and the `(baseline)` that they add to.

        It is a dict of arrays, and with `tasks` a dict of such dicts.
        """
        return self._explainer.explain(self._inputs(rows, shared, drift or self.drift))

    def explain_encoded(self, encoded: pa.Table) -> Explanation:
        return self._explainer.explain(self._table_inputs(encoded))

    def joined_scores(self, block_logits: Iterable[Tensor]) -> Scores:
        return self._scores(self._joined(block_logits), _numbered)

    def vectors(self, field: str, values: Iterable[Any]) -> np.ndarray:
        """[values, dim]: the embedding of each value of a field, at the feature's own `dim`.

        For a field that holds lists, each value is one id.
        """
        encoders = {name: e for name, e in self.encoder.by_field.items() if not e.field.crosses}
        if field not in encoders:
            raise JobError(f"the model has no field {field!r}; {suggestion(field, encoders)}")
        encoder = encoders[field]
        self._check_has_embedding(encoder.field)
        table = pa.table({field: as_array([values] if np.isscalar(values) else values, field)})
        raw = parse(Chunk(IN_MEMORY, table), [field], "")
        parsed = encoder.read_cells(cells.cells(raw, field))
        raw.refuse_bad_rows()
        if encoder.field.table:
            rows = self.table_rows(encoder.field.table, encoder.ids(parsed))
        else:
            row = self.network.numeric_rows[self.encoder.layout.numbers.index(field)]
            rows = np.outer(encoder.dense(parsed), row.detach().numpy())
        dim = (encoder.field.target or encoder.field).feature.dim
        return rows[:, : dim or self.network.dim]

    def encode(self, rows: Rows) -> pa.Table:
        return pa.concat_tables(self._encoded(self._python_rows.written(rows), self.drift))

    def scores(self, encoded: pa.Table, place: Callable[[int], str] = _numbered) -> Scores:
        """`place` names a row in a message."""
        return self._scores(self.task_logits(encoded), place)

    def logits(self, encoded: pa.Table) -> Tensor:
        """[rows]: those of the first task."""
        return self.task_logits(encoded)[:, 0]

    def task_logits(self, encoded: pa.Table) -> Tensor:
        """[rows, tasks]"""
        return self._joined(self._forward(*inputs) for inputs in self._table_inputs(encoded))

    def table_rows(self, table: str, ids: np.ndarray) -> np.ndarray:
        """[ids] → [ids, width]"""
        return table_rows(self.shards[table], torch.tensor(ids)).numpy()

    def _check_has_embedding(self, field: Field) -> None:
        name = field.name
        if field.feature.train_only or field.is_vector:
            raise JobError(f"{name!r} is a vector or `train_only`, so it has no embedding table")
        if field.is_number and field.feature.added:
            raise JobError(f"the number {name!r} was added by an update, so it has no embedding")
        if not self.network.dim:
            raise JobError("this model has first-order weights only, and no vectors")

    def _inputs(
        self, rows: Rows, shared: Mapping[str, Any] | None, drift: Drift
    ) -> Iterator[NetworkInputs]:
        if shared is None:
            shared = {}
        if not isinstance(shared, Mapping):
            raise JobError(f"`shared` must be a dict, but is of the type {type(shared).__name__}")
        rows, shared = self._python_rows.written(rows), self._python_rows.written(shared)
        if isinstance(rows, dict | list) and not self.filler.tables:
            with contextlib.suppress(Unusual):
                return self._requests.read(rows, shared, drift)
        if shared:
            parts = map(self._blocks.inputs, self._encoded_with(shared, rows, drift))
        else:
            parts = map(self._table_inputs, self._encoded(rows, drift))
        return itertools.chain.from_iterable(parts)

    def _table_inputs(self, encoded: pa.Table) -> Iterator[NetworkInputs]:
        for batch in encoded.to_batches():
            columns = dict(zip(batch.column_names, batch, strict=True))
            yield from self._blocks.inputs(EncodedRows(len(batch), columns))

    def _encoded_with(
        self, shared: Mapping[str, Any], rows: Rows, drift: Drift
    ) -> Iterator[EncodedRows]:
        if paths_in(rows):
            raise JobError("`shared` goes with rows in memory, not with files")
        columns, optional = self.columns
        shared = cells_of(shared, columns, optional=set(columns), place="`shared`")
        in_rows = set(map(fold, column_names(rows)))
        twice = [name for name in shared if fold(name) in in_rows]
        if twice:
            raise JobError(f"the column {twice[0]!r} is both in `shared` and in the rows")
        shared_row = None
        if shared and self.filler.tables:
            (chunk,) = chunks_to_score([shared], self.job.data, list(shared))
            shared_row = parse(dataclasses.replace(chunk, uri="`shared`"), list(shared), "")
            row_columns = [name for name in columns if fold(name) in in_rows]
            shared = {**shared, **self.filler.shared_values(shared_row, row_columns)}
        encoder = SplitEncoder(self.encoder, self.encoder.served_fields, shared)
        if not encoder.row_columns:
            raise JobError("`shared` has every column that the model reads; leave one to the rows")
        wanted = [name for name in columns if name not in shared]
        chunks = chunks_to_score(rows, self.job.data, wanted, optional)
        if self.filler.tables:
            chunks = (self._filled(chunk, wanted, shared_row) for chunk in chunks)
        return encoder.encode(chunks, drift)

    def _filled(self, chunk: Chunk, wanted: list[str], shared_row: Raw | None) -> Chunk:
        raw = parse(chunk, wanted, "")
        self.filler.fill(raw, shared_row)
        raw.refuse_bad_rows()
        return dataclasses.replace(chunk, content=pa.table(raw.columns))

    def _encoded(self, rows: Rows, drift: Drift) -> Iterator[pa.Table]:
        for chunk in chunks_to_score(rows, self.job.data, *self.columns):
            yield self.encode_raw(parse(chunk, self.columns.wanted, self.job.data.label), drift)

    def _scores(self, logits: Tensor, place: Callable[[int], str]) -> Scores:
        scores = np.ascontiguousarray(self.network.scores(logits).numpy().T)
        is_finite = np.isfinite(scores)
        if not is_finite.all():
            row = int(is_finite.all(0).argmin())
            raise JobError(f"{place(row)} has numbers so large that its score is not finite")
        return dict(zip(self.job.tasks, scores, strict=True)) if self.job.tasks else scores[0]

    def _joined(self, blocks: Iterable[Tensor]) -> Tensor:
        parts = list(blocks) or [torch.zeros(0, len(self.network.tasks))]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _forward(
        self, dense: Tensor, groups: dict[str, Tensor], positions: list[Positions]
    ) -> Tensor:
        linear_mode = _OneDNN() if dense.shape[0] >= _ONEDNN_ROWS else contextlib.nullcontext()
        with torch.inference_mode(), linear_mode:
            return self.network(dense, groups, positions)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._bundle)

    @functools.cached_property
    def _requests(self) -> RequestReader:
        return RequestReader(self._bundle)

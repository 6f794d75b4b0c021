"""Files of raw rows become a file of scores, in the same order."""

import contextlib
import functools
import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv, feather

from ctrdist import storage
from ctrdist.base.threads import ahead
from ctrdist.errors import JobError
from ctrdist.export.format import read_manifest
from ctrdist.export.read import open_bundle
from ctrdist.features import cells
from ctrdist.features.encoder import Encoder
from ctrdist.formats.arrays import plain, printable
from ctrdist.formats.files import Chunk, Piece, Span, find_files, format_of, group_files
from ctrdist.formats.parse import Raw, parse
from ctrdist.prepare.engine import Engine
from ctrdist.score.drift import Drift
from ctrdist.score.predictor import Predictor
from ctrdist.side.filling import scoring_columns
from ctrdist.storage import outputs
from ctrdist.suggest.reading import check_columns, chunks_of, pieces


class Scoring:
    def __init__(self, bundle: str, patterns: Sequence[str], out: str, keep: Sequence[str]) -> None:
        if not out.endswith((".csv", ".parquet")):
            raise JobError(f"{out}: the output's name must end in .csv or .parquet")
        self.bundle = bundle
        self.manifest = read_manifest(bundle)
        taken = [name for name in keep if name in self.manifest.job.score_names]
        if taken:
            raise JobError(f"--keep: the output has a column {taken[0]!r} of its own")
        self.files = find_files(patterns)
        self.out = out
        self.keep = list(dict.fromkeys(keep))
        outputs.check_file(out, self.files, "a file of scores", _holds_scores)
        self.data = self.manifest.job.data.for_scoring()
        columns = scoring_columns(Encoder(self.manifest.job, {}), self.manifest.side)
        self.wanted = list(dict.fromkeys([*columns.wanted, *keep]))
        optional = columns.optional.difference(keep)
        check_columns(self.files, self.data, [name for name in self.wanted if name not in optional])
        self.drift = Drift(self.manifest.shares)

    def run(self, engine: Engine | None = None) -> int:
        """Scores on `engine`, or else streams through this process. Returns the number of rows."""
        tables = self._spread(engine) if engine else self._here()
        scores = dict.fromkeys(self.manifest.job.score_names, pa.float32())
        empty = pa.schema(dict.fromkeys(self.keep, pa.string()) | scores)
        with storage.writing(self.out) as file:
            return _write(file, tables, empty, self.out.endswith(".csv"))

    def _here(self) -> Iterator[pa.Table]:
        predictor = Predictor(self.bundle)
        spans = (Span(number, file) for number, file in enumerate(self.files))
        read = chunks_of(spans, self.data, self.wanted)
        for raw, encoded in ahead(functools.partial(self._encode, predictor, self.drift), read):
            yield self._scored(predictor, raw, encoded)

    def _spread(self, engine: Engine) -> Iterator[pa.Table]:
        """Scored pieces arrive in any order, so they are buffered on disk and then sorted."""
        groups = list(enumerate(group_files(self.files)))
        with tempfile.TemporaryDirectory() as scratch:
            for name, tables, drift in engine(groups, self._pieces, self._score_piece):
                self.drift.add(drift)
                for number, table in enumerate(tables):
                    feather.write_feather(table, f"{scratch}/{name}-{number}")
            yield from (feather.read_table(file.uri) for file in storage.find(scratch))

    def _pieces(self, group: tuple[int, list[Span]]) -> Iterator[Piece]:
        return pieces(str(group[0]), group[1], self.data, self.wanted)

    def _score_piece(self, piece: Piece) -> tuple[str, list[pa.Table], Drift]:
        predictor = _shared_predictor(self.bundle, repr(self.manifest.files))
        drift = Drift({})
        encoded = (self._encode(predictor, drift, chunk) for chunk in piece.chunks)
        return piece.name, [self._scored(predictor, *part) for part in encoded], drift

    def _encode(self, predictor: Predictor, drift: Drift, chunk: Chunk) -> tuple[Raw, pa.Table]:
        raw = parse(chunk, self.wanted, self.data.label)
        as_given = {name: raw.columns[name] for name in self.keep}
        encoded = predictor.encode_raw(raw, drift)
        raw.columns |= as_given
        return raw, encoded

    def _scored(self, predictor: Predictor, raw: Raw, encoded: pa.Table) -> pa.Table:
        scores = predictor.scores(encoded, raw.place)
        columns = scores.values() if predictor.job.tasks else [scores]
        kept = {name: _decoded(raw.columns[name]) for name in self.keep}
        return pa.table(kept | dict(zip(predictor.job.score_names, columns, strict=True)))


def _decoded(column: pa.Array) -> pa.Array:
    """Keeps the type, unless it is an encoding or null, which may differ from file to file."""
    if pa.types.is_dictionary(column.type) or pa.types.is_null(column.type):
        return plain(column)
    return column


def _holds_scores(source: storage.Source) -> bool:
    if format_of(source) == "parquet":
        schema = source.parquet().schema_arrow
        if schema.metadata or not schema.names:  # pandas and Spark leave metadata
            return False
        is_score = re.fullmatch(r"score(_[\w-]+)?", schema.names[-1])
        return bool(is_score) and schema.types[-1] == pa.float32()
    return bool(re.match(rb'("(?:[^"]|"")*",)*"score(_[^"]+)?"\n', source.read_at(2**20, 0)))


@functools.lru_cache(maxsize=1)
def _shared_predictor(bundle: str, contents: str) -> Predictor:
    """One predictor per process. `contents` is in the cache key, so a replaced bundle reloads."""
    return Predictor(open_bundle(bundle, shared=True))


def _write(file: BinaryIO, tables: Iterable[pa.Table], empty: pa.Schema, as_csv: bool) -> int:
    """The file has the first table's schema, or if there is none the `empty` one."""
    tables = iter(tables)
    first = next(tables, empty.empty_table())
    writer_class = csv.CSVWriter if as_csv else pq.ParquetWriter
    rows = 0
    schema = None
    with contextlib.ExitStack() as stack:
        for table in itertools.chain([first], tables):
            if as_csv:
                table = _escape_formulas(table)
            try:
                if schema is None:
                    schema = table.schema
                    writer = stack.enter_context(writer_class(file, schema))
                writer.write_table(table.cast(schema))
            except pa.ArrowException as error:
                raise JobError(f"--keep: the output can't hold these columns: {error}") from None
            rows += len(table)
    return rows


def _escape_formulas(table: pa.Table) -> pa.Table:
    """Puts an apostrophe before text that a spreadsheet would otherwise run as a formula."""

    def guarded(texts: pa.Array) -> pa.Array:
        formula = pc.match_substring_regex(texts, r"^\s*[=+\-@]")
        number = pc.match_substring_regex(texts, cells.NUMBER)
        quoted = pc.binary_join_element_wise("'", texts, "")
        return pc.if_else(pc.and_not(formula, number), quoted, texts)

    columns = [plain(column.combine_chunks()) for column in table.columns]
    columns = [
        guarded(printable(c)) if c.type in (pa.string(), pa.binary()) else c for c in columns
    ]
    return pa.table(columns, guarded(pa.array(table.column_names)).to_pylist())

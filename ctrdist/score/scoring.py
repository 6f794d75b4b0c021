"""Files of raw rows become a file of scores, in the same order."""

import functools
import tempfile
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyarrow import feather

from ctrdist import storage
from ctrdist.base.threads import ahead
from ctrdist.errors import JobError
from ctrdist.export.format import read_manifest
from ctrdist.export.read import open_bundle
from ctrdist.features.encoder import Encoder
from ctrdist.formats.files import Chunk, Piece, Span, find_files, group_files
from ctrdist.formats.parse import Raw, parse
from ctrdist.prepare.engine import Engine
from ctrdist.score.drift import Drift
from ctrdist.score.output import check_output, kept_column, write_tables
from ctrdist.score.predictor import ONLY_RECOMMENDS, Predictor
from ctrdist.side.filling import scoring_columns
from ctrdist.suggest.reading import check_columns, chunks_of, pieces


class Scoring:
    def __init__(self, bundle: str, patterns: Sequence[str], out: str, keep: Sequence[str]) -> None:
        self.bundle = bundle
        self.manifest = read_manifest(bundle)
        if self.manifest.job.retrieval:
            raise JobError(ONLY_RECOMMENDS)
        self.files = find_files(patterns)
        self.out = out
        self.keep = list(dict.fromkeys(keep))
        check_output(out, self.files, keep, self.manifest.job.score_names)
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
            return write_tables(file, tables, empty, self.out.endswith(".csv"))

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
        kept = {name: kept_column(raw.columns[name]) for name in self.keep}
        return pa.table(kept | dict(zip(predictor.job.score_names, columns, strict=True)))


@functools.lru_cache(maxsize=1)
def _shared_predictor(bundle: str, contents: str) -> Predictor:
    """One predictor per process. `contents` is in the cache key, so a replaced bundle reloads."""
    return Predictor(open_bundle(bundle, shared=True))

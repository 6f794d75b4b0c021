"""The best items for raw rows, from a retrieval bundle."""

import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from torch import Tensor

from ctrdist.config.features import fields_of
from ctrdist.errors import JobError
from ctrdist.export.read import Bundle
from ctrdist.features import cells
from ctrdist.features.encoder import Values
from ctrdist.features.events import ITEM_KEY, SEEN, SEEN_KEYS, item_keys, seen_keys
from ctrdist.formats.arrays import flattened, printable
from ctrdist.formats.frames import Rows
from ctrdist.formats.parse import Raw, parse
from ctrdist.metrics.places import PlaceCounter
from ctrdist.score.drift import Drift
from ctrdist.score.index import NO_PAIRS, ExactSearch, Found, IndexSearch
from ctrdist.score.predictor import ONLY_RECOMMENDS, Predictor
from ctrdist.score.reader import BundleReader, opened
from ctrdist.score.reranking import CANDIDATES, Reranking
from ctrdist.score.vectors import BundleVectors
from ctrdist.side.columns import NO_KEY
from ctrdist.side.filling import ScoringColumns
from ctrdist.suggest.reading import chunks_to_score, names_in

MOST_TOP = 1000
_ONLY_SCORES = "this model is a ranker, which has no items to recommend; see docs/retrieval.md"
_ROWS_AT_ONCE = 512


class Recommendations(NamedTuple):
    items: list[list[str]]
    """For each row, the ids of its best items, as text."""
    scores: list[list[float]]
    unknown_users: int
    """How many rows got the most popular items."""


class Listed(NamedTuple):
    """The recommendations for some rows, one after another."""

    given: dict[str, pa.Array]
    """The rows' own columns."""
    lengths: np.ndarray
    items: pa.Array
    scores: np.ndarray
    unknown_users: int


class Recommender(BundleReader):
    """Holds the items' vectors in memory once it has recommended. Threads may share one."""

    def __init__(self, bundle: str | os.PathLike[str] | Bundle, verify: bool = True) -> None:
        bundle = opened(bundle, verify)
        settings = bundle.manifest.job.retrieval
        if not settings:
            raise JobError(_ONLY_SCORES)
        of_item = bundle.encoder.layout.item_fields
        super().__init__(bundle, [f for f in bundle.encoder.fields if f.name not in of_item])
        shares = self.manifest.shares
        built = {field.name for field in self.encoder.fields if field.built}
        # Of a window's training rows, only the last has a history, so they are no yardstick.
        self.drift = Drift({name: shares[name] for name in shares.keys() - built})
        self._vectors = BundleVectors(bundle)
        self._catalogue = self._vectors.catalogue
        self._item = settings.item
        self._seen = next(table for table in bundle.side if table.spec.columns == [SEEN])
        tables = (self._seen, *self.filler.tables)
        self._of_users = [table for table in tables if table.spec.key == settings.user]
        self._histories = [
            field.column
            for field in fields_of(self.job.features)
            if field.built and field.built.by == settings.user and not field.beside
            if field.target and field.target.column == settings.item
        ]
        required = {settings.user} | (set(self.columns.wanted) - self.columns.optional)
        times = filter(None, [self.job.data.time])
        wanted = list(dict.fromkeys([*self.columns.wanted, settings.user, SEEN, *times]))
        self.columns = ScoringColumns(wanted, frozenset(wanted) - required)

    def recommend(
        self,
        rows: Rows,
        top: int = 10,
        seen: bool = False,
        ranker: Predictor | None = None,
        drift: Drift | None = None,
    ) -> Recommendations:
        """Items that a row's user has had are left out, unless `seen`."""
        items, scores, unknown_users = [], [], 0
        for listed in self.listed(rows, top, seen, ranker, drift=drift):
            ids, values = listed.items.to_pylist(), listed.scores.tolist()
            for start, stop in itertools.pairwise([0, *listed.lengths.cumsum()]):
                items.append(ids[start:stop])
                scores.append(values[start:stop])
            unknown_users += listed.unknown_users
        return Recommendations(items, scores, unknown_users)

    def listed(
        self,
        rows: Rows,
        top: int,
        seen: bool,
        ranker: Predictor | None,
        keep: Sequence[str] = (),
        drift: Drift | None = None,
    ) -> Iterator[Listed]:
        """`recommend`'s work, a few hundred rows at a time. It also reads the columns `keep`."""
        if not (isinstance(top, int | np.integer) and 0 < top <= MOST_TOP):
            raise JobError(f"`top` must be a whole number from 1 to {MOST_TOP:,}, but is {top!r}")
        needs = [self.columns, ScoringColumns(list(keep), frozenset())]
        reranking = self.reranking(ranker) if ranker else None
        if reranking:
            names = names_in(rows, self.job.data, reranking.columns.wanted)
            if names:  # a column that this model needs too is refused as the rows are read
                reranking.check_request([*names, *set(self.columns.wanted) - self.columns.optional])
            needs.append(reranking.columns)
        wanted = list(dict.fromkeys(name for columns in needs for name in columns.wanted))
        required = {name for names, optional in needs for name in set(names) - optional}
        rows = self._python_rows.written(rows)
        for chunk in chunks_to_score(rows, self.job.data, wanted, set(wanted) - required):
            raw = parse(chunk, wanted, "")
            for _, some in raw.slices(1 + len(raw.lines) // _ROWS_AT_ONCE):
                yield self._listed(some, int(top), seen, reranking, drift or self.drift)

    def reranking(self, ranker: Predictor) -> Reranking:
        """Refuses a ranker that can't order this model's items."""
        return Reranking(ranker, self._vectors.stored)

    def encoded(self, raw: Raw, values: Values, drift: Drift) -> pa.Table:
        """With the items that each row's user has had, and its own item if it has one."""
        own_seen = cells.cells(raw, SEEN).array
        keys, times = self.filler.keys_and_times(self._seen.spec, raw, None)
        has_own = own_seen.is_valid().to_numpy(False)
        if own_seen.type == pa.string():
            has_own = cells.blanks_as_nulls(own_seen).is_valid().to_numpy(False)
        stored = self._seen.cells([SEEN], np.where(has_own, NO_KEY, keys), times)[SEEN]
        seen = seen_keys(raw, self.job, [SEEN, *self._histories], stored)
        if not self.job.data.max_bad_share:
            raw.refuse_bad_rows()
        encoded = super().encoded(raw, values, drift).append_column(SEEN_KEYS, [seen])
        if self._item in raw.columns:
            own = item_keys(cells.cells(raw, self._item), self.job)
            encoded = encoded.append_column(ITEM_KEY, [own])
        return encoded

    def task_logits(self, encoded: pa.Table) -> Tensor:
        """Exact, whether or not the bundle has an index."""
        seen = encoded[SEEN_KEYS].combine_chunks()
        own = self._catalogue.findable(encoded[ITEM_KEY].to_numpy(), seen)
        left_out = self._catalogue.pairs(seen, own)
        users = self._vectors.of_users(encoded)
        counter = PlaceCounter(users, self._vectors.of_items(own.clip(0)), left_out)
        for block in self._vectors.item_blocks():
            counter.add(block)
        return counter.logits(self._catalogue.popular_places(own, left_out))

    @functools.cached_property
    def _search(self) -> ExactSearch | IndexSearch:
        blocks, index = self._vectors.item_blocks(), self._bundle.index
        return IndexSearch(blocks, index) if index else ExactSearch(blocks)

    def _listed(
        self, raw: Raw, top: int, seen: bool, reranking: Reranking | None, drift: Drift
    ) -> Listed:
        given = dict(raw.columns)
        raw.columns = {name: given[name] for name in self.columns.wanted}
        encoded = self.encode_raw(raw, drift)
        raw.refuse_bad_rows()
        had = encoded[SEEN_KEYS].combine_chunks()
        users = self._vectors.of_users(encoded)
        if not users.isfinite().all():
            row = int(users.isfinite().all(1).byte().argmin())
            raise JobError(f"{raw.place(row)} has numbers so large that its scores are not finite")
        count = min(max(top, CANDIDATES) if reranking else top, len(self._catalogue))
        found = self._search.search(users, NO_PAIRS if seen else self._catalogue.pairs(had), count)
        is_unknown = (flattened(had)[0] == 0) & ~self._is_stored(raw)
        if is_unknown.any():
            popular = self._catalogue.most_popular[:count]
            found.numbers[is_unknown] = popular
            found.scores[is_unknown] = self._catalogue.popularity_shares[popular]
        if reranking:
            found = reranking.ranked(given, self._catalogue.keys, found).best(top)
        return self._with_ids(given, found, int(is_unknown.sum()))

    def _is_stored(self, raw: Raw) -> np.ndarray:
        """Whether the bundle has an event of each row's user, or a row in a side table."""
        each = (t.has(*self.filler.keys_and_times(t.spec, raw, None)) for t in self._of_users)
        return np.any(list(each), 0)

    def _with_ids(self, given: dict[str, pa.Array], found: Found, unknown_users: int) -> Listed:
        is_item = np.isfinite(found.scores)
        keys = self._catalogue.keys[found.numbers[is_item]]
        ids = printable(self._vectors.stored.cells([self._item], keys)[self._item])
        return Listed(given, is_item.sum(1), ids, found.scores[is_item], unknown_users)


def reader_of(bundle: Bundle) -> Predictor | Recommender:
    return Recommender(bundle) if bundle.manifest.job.retrieval else Predictor(bundle)


def as_predictor(reader: BundleReader) -> Predictor:
    if not isinstance(reader, Predictor):
        raise JobError(ONLY_RECOMMENDS)
    return reader


def as_ranker(reader: BundleReader) -> Predictor:
    if not isinstance(reader, Predictor):
        raise JobError("the `ranker` must be a ranking model, but is a retrieval model")
    return reader


def as_recommender(reader: BundleReader) -> Recommender:
    if not isinstance(reader, Recommender):
        raise JobError(_ONLY_SCORES)
    return reader

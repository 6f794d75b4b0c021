"""The items that retrieval chooses from. An item's *number* is its place in the order of the keys.

It is stored as a side table, with each item's id and its newest attributes, its number of training
`events` in this run, and its `popularity`, which also counts earlier runs' events.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from ctrdist.features.encoder import Encoder
from ctrdist.features.events import Pairs
from ctrdist.features.hashing import vocabulary_places
from ctrdist.formats.arrays import flattened
from ctrdist.side.columns import raw_of
from ctrdist.side.table import SideSpec

_OWN_COLUMNS = ("key", "events", "popularity")


@dataclass(frozen=True)
class Catalogue:
    encoded: pa.Table
    """Its own columns, and the encoded ones of the item's tower. Each is one array."""

    def __len__(self) -> int:
        return len(self.encoded)

    @functools.cached_property
    def keys(self) -> np.ndarray:
        return self.encoded["key"].to_numpy()

    @functools.cached_property
    def event_shares(self) -> np.ndarray:
        events = self.encoded["events"].to_numpy()
        return events / events.sum()

    @functools.cached_property
    def with_events(self) -> np.ndarray:
        """The numbers of the items that have any."""
        return np.flatnonzero(self.event_shares)

    @functools.cached_property
    def popularity(self) -> np.ndarray:
        return self.encoded["popularity"].to_numpy()

    @functools.cached_property
    def popularity_shares(self) -> np.ndarray:
        return self.popularity / self.popularity.sum()

    @functools.cached_property
    def most_popular(self) -> np.ndarray:
        """All numbers, by falling popularity."""
        return np.argsort(-self.popularity, kind="stable")

    def numbers(self, keys: np.ndarray) -> np.ndarray:
        """−1 for an item that it lacks."""
        return vocabulary_places(keys, self.keys).astype(np.int64)

    def pairs(self, key_lists: pa.Array, own: np.ndarray | None = None) -> Pairs:
        """Of each row with the items in its list, and with the number that it has in `own`."""
        lengths, keys = flattened(key_lists)
        rows = np.arange(len(lengths)).repeat(lengths)
        items = self.numbers(keys.to_numpy())
        if own is not None:
            rows, items = np.append(rows, np.arange(len(own))), np.append(items, own)
        return Pairs(*np.divmod(np.unique((rows * len(self) + items)[items >= 0]), len(self)))

    def findable(self, keys: np.ndarray, seen: pa.Array) -> np.ndarray:
        """Like `numbers`, but also −1 for an item that the row's user has had."""
        lengths, seen_keys = flattened(seen)
        rows = np.arange(len(keys)).repeat(lengths)
        numbers = self.numbers(keys)
        numbers[rows[seen_keys.to_numpy() == keys[rows]]] = -1
        return numbers

    def popular_places(self, own: np.ndarray, left_out: Pairs) -> np.ndarray:
        """As a `PlaceCounter` gives them, if popularity is the score. NaN for the number −1."""
        falling = -self.popularity[self.most_popular]
        scores = self.popularity[own]
        among_all = (falling.searchsorted(-scores) + falling.searchsorted(-scores, "right")) / 2
        ahead = (np.sign(self.popularity[left_out.items] - scores[left_out.rows]) + 1) / 2
        return np.where(own < 0, np.nan, among_all - np.bincount(left_out.rows, ahead, len(own)))


def encoded_catalogue(encoder: Encoder, spec: SideSpec, parts: Iterable[pa.Table]) -> Catalogue:
    """From the parts of its side table."""
    tower = encoder.only([f for f in encoder.fields if f.name in encoder.layout.item_fields])
    tables = []
    for part in parts:
        cells = {name: part[f"c{i}"].combine_chunks() for i, name in enumerate(spec.columns)}
        encoded = tower.encode(raw_of(cells))
        for name in _OWN_COLUMNS:
            encoded = encoded.append_column(name, part[name])
        tables.append(encoded)
    return Catalogue(pa.concat_tables(tables).combine_chunks())

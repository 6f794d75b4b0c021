"""The changes between two versions of a part of a side table or history, for a delta.

One new key shifts all rows after it. So a delta holds the rows that are new, and runs of places in
the old rows and then the new ones, from which the part is put together.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from ctrdist.formats.arrays import equal_cells
from ctrdist.side.files import Buffers, buffers_of, file_names, table_of
from ctrdist.side.table import SideSpec, SideTable, overlapping, within

_RUNS = "runs"
"""[runs, 2]: each one's first place and its length."""


class SideChanges:
    def __init__(self, old: Sequence[SideTable], new: Sequence[SideSpec]) -> None:
        self._old = old
        self.files = {
            name: (spec, part)
            for spec, names in zip(new, file_names(new), strict=True)
            for part, name in enumerate(names)
        }

    def changes(self, file: str, buffers: Buffers) -> Buffers:
        new = table_of(buffers)
        old = self._old_rows(file, new.schema)
        places = _places_in(old, new)
        is_new = places < 0
        places[is_new] = len(old) + np.arange(is_new.sum())
        starts = np.flatnonzero(np.diff(places, prepend=-2) != 1)
        runs = np.stack([places[starts], np.diff(starts, append=len(places))], 1)
        return buffers_of(new.filter(is_new)) | {_RUNS: runs.astype(np.int32)}

    def patched(self, file: str, changes: Buffers) -> Buffers:
        firsts, lengths = changes[_RUNS].T
        added = table_of({name: array for name, array in changes.items() if name != _RUNS})
        places = np.arange(lengths.sum()) + (firsts + lengths - lengths.cumsum()).repeat(lengths)
        return buffers_of(
            pa.concat_tables([self._old_rows(file, added.schema), added]).take(places)
        )

    def _old_rows(self, file: str, schema: pa.Schema) -> pa.Table:
        """None of them if the table is new, or has other columns now."""
        spec, part = self.files[file]
        count = len(spec.checksums)
        for old in self._old:
            if old.spec.is_like(spec) and old.parts[0].schema == schema:
                parts = [old.parts[i] for i in overlapping(part, count, len(old.parts))]
                return within(parts, part, count)
        return schema.empty_table()


def _places_in(old: pa.Table, new: pa.Table) -> np.ndarray:
    """For each new row, that of an equal old one, or −1."""
    pairs = _identities(new, "new").join(
        _identities(old, "old"), ["key", "time", "repeat"], join_type="inner", use_threads=False
    )
    new_rows, old_rows = pairs["new"].to_numpy(), pairs["old"].to_numpy()
    is_equal = np.ones(len(pairs), bool)
    for name in new.column_names:
        cells = new[name].take(new_rows), old[name].take(old_rows)
        is_equal &= equal_cells(*(column.combine_chunks() for column in cells))
    places = np.full(len(new), -1)
    places[new_rows[is_equal]] = old_rows[is_equal]
    return places


def _identities(rows: pa.Table, name: str) -> pa.Table:
    """The key and time of each row, how many before it have the same, and its place as `name`."""
    keys, times = rows["key"].to_numpy(), rows["time"].to_numpy().view(np.int64)
    places = np.arange(len(rows))
    differs = (keys != np.roll(keys, 1)) | (times != np.roll(times, 1))
    repeats = places - np.maximum.accumulate(places * differs)
    return pa.table({"key": keys, "time": times, "repeat": repeats, name: places})

"""Builds vocabularies in bounded memory, by merging files of counts one key range at a time."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.prepare.engine import Engine

FAN_IN = 64
MAX_ENTRIES = 2**22
"""About how many counts one merge holds."""
_PENDING_KEYS = 2**19


class Counts(NamedTuple):
    """A file of (table, key, count, seen), sorted by key, with keys from `low` to `high`.

    `seen` is the number of the last update whose rows had the key.
    """

    uri: str
    entries: int
    low: int = -(2**63)
    high: int = 2**63 - 1


class Entries(NamedTuple):
    """One table's part of a file of `Counts`. One number stands for that of every key."""

    keys: np.ndarray
    counts: np.ndarray | int
    seen: np.ndarray | int


class Admission(NamedTuple):
    """Which keys a table's vocabulary holds."""

    min_count: int
    seen_since: int = 0


class Counted(NamedTuple):
    keys: dict[str, np.ndarray]
    """For each table, the sorted keys of its vocabulary."""
    counts: dict[str, np.ndarray]
    seen: dict[str, np.ndarray]
    rare: list[Counts]
    """The counts of the keys that have not reached `min_count` yet."""


class _Merge(NamedTuple):
    inputs: Sequence[Counts]
    output: Counts
    last: bool


class _Merged(NamedTuple):
    counts: Counts
    rare: Counts | None
    """The keys that are too rare, if this was the last merge of its range."""


class KeyCounts:
    """Counts one table's keys. Memory grows with the distinct keys, and not with all of them."""

    def __init__(self) -> None:
        self._counted = pa.table({"key": np.zeros(0, np.int64), "count": np.zeros(0, np.int64)})
        self._pending: list[np.ndarray] = []
        self.total = 0

    def add(self, keys: np.ndarray) -> None:
        self._pending.append(keys[keys != 0])
        self.total += len(self._pending[-1])
        if sum(map(len, self._pending)) > max(_PENDING_KEYS, 4 * len(self._counted)):
            self.counted()

    def counted(self) -> pa.Table:
        """The columns `key` and `count`."""
        new = pc.value_counts(pa.chunked_array(self._pending, pa.int64()))
        self._pending = []
        table = pa.table({"key": new.field("values"), "count": new.field("counts")})
        self._counted = _summed([self._counted, table]) if self._counted else table
        return self._counted


def write_counts(uri: str, counts: Iterable[KeyCounts], update: int = 0) -> int:
    """Writes the counts of each table, and returns the number of entries."""
    tables = (keys.counted() for keys in counts)
    entries = (Entries(t["key"].to_numpy(), t["count"].to_numpy(), update) for t in tables)
    return write_entries(uri, entries)


def write_entries(uri: str, by_table: Iterable[Entries]) -> int:
    tables = []
    for number, (keys, counts, seen) in enumerate(by_table):
        columns = {"table": np.int32(number), "count": counts, "seen": np.asarray(seen, np.int32)}
        filled = {name: np.broadcast_to(x, len(keys)) for name, x in columns.items()}
        tables.append(pa.table({"key": keys, **filled}))
    return _write(uri, pa.concat_tables(tables))


def vocabularies(
    files: Sequence[Counts], tables: Mapping[str, Admission], uri: str, engine: Engine
) -> Counted:
    """Merges in `uri/work`, and leaves the counts of the rare keys in `uri/counts`."""
    work = functools.partial(_merge, np.array(list(tables.values())), f"{uri}/counts")
    ranges = [sorted(files)]
    finished: list[Counts] = []
    rare: list[Counts] = []
    level = 0
    while ranges:
        level += 1
        name = f"{uri}/work/merging/{level}"
        merges = [m for i, files in enumerate(ranges) for m in _plan(files, f"{name}-{i}")]
        unfinished: dict[int, list[Counts]] = {}
        for merged in engine(merges, lambda merge: [merge], work):
            if merged.rare is None:
                unfinished.setdefault(merged.counts.low, []).append(merged.counts)
                continue
            finished.append(merged.counts)
            if merged.rare.entries:
                rare.append(merged.rare)
        ranges = [sorted(files) for _, files in sorted(unfinished.items())]
    kept = _read(sorted(finished, key=lambda counts: counts.low), -(2**63), 2**63 - 1)
    numbers = kept["table"].to_numpy()
    places = {table: np.flatnonzero(numbers == number) for number, table in enumerate(tables)}

    def by_table(column: str) -> dict[str, np.ndarray]:
        values = kept[column].to_numpy()
        return {table: values[places[table]] for table in tables}

    return Counted(by_table("key"), by_table("count"), by_table("seen"), sorted(rare))


def _plan(files: Sequence[Counts], name: str) -> list[_Merge]:
    """Plans one level of merges. Keys are hashes, so equal ranges hold about equally many keys."""
    groups = [files[i : i + FAN_IN] for i in range(0, len(files), FAN_IN)]
    parts = 1 + max(sum(file.entries for file in group) for group in groups) // MAX_ENTRIES
    low = files[0].low
    width = files[0].high + 1 - low
    edges = [low + width * part // parts for part in range(parts + 1)]
    return [
        _Merge(
            group,
            Counts(f"{name}-{i}-{part}.parquet", 0, edges[part], edges[part + 1] - 1),
            len(groups) == 1,
        )
        for i, group in enumerate(groups)
        for part in range(parts)
    ]


def _merge(admissions: np.ndarray, rare_dir: str, merge: _Merge) -> _Merged:
    output = merge.output
    groups = _read(merge.inputs, output.low, output.high).group_by(["table", "key"], False)
    table = groups.aggregate([("count", "sum"), ("seen", "max")])
    table = table.rename_columns({"count_sum": "count", "seen_max": "seen"})
    if not merge.last:
        return _Merged(output._replace(entries=_write(output.uri, table)), None)
    min_count, seen_since = admissions[table["table"].to_numpy()].T
    often = table["count"].to_numpy() >= min_count
    recent = table["seen"].to_numpy() >= seen_since
    admitted = output._replace(entries=_write(output.uri, table.filter(often & recent)))
    rare = table.filter(~often & recent)
    rare_uri = f"{rare_dir}/{output.uri.rpartition('/')[2]}"
    return _Merged(admitted, Counts(rare_uri, _write(rare_uri, rare) if len(rare) else 0))


def _summed(tables: list[pa.Table]) -> pa.Table:
    groups = pa.concat_tables(tables).group_by("key", use_threads=False)
    return groups.aggregate([("count", "sum")]).rename_columns({"count_sum": "count"})


def _read(files: Sequence[Counts], low: int, high: int) -> pa.Table:
    """The entries with keys from `low` to `high`."""

    def read(file: Counts) -> pa.Table:
        with storage.Source(file.uri) as source:
            parquet = source.parquet()
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            ranges = (group.column(1).statistics for group in groups)
            wanted = [i for i, r in enumerate(ranges) if r and r.max >= low and r.min <= high]
            source.fetch(parquet, wanted)
            table = parquet.read_row_groups(wanted, use_threads=False)
        keys = table["key"].to_numpy()
        return table.filter((keys >= low) & (keys <= high))

    return pa.concat_tables(ahead(read, files, REQUESTS))


def _write(uri: str, table: pa.Table) -> int:
    table = table.select(["table", "key", "count", "seen"]).sort_by("key")
    with storage.writing(uri) as file:
        pq.write_table(table, file, row_group_size=2**15, use_dictionary=False)
    return len(table)

"""Prepared data: Parquet shards of encoded rows, the encoder, and a manifest written last."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.layout import Layout
from ctrdist.features.shares import Shares
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.manifest import FieldSummary, PreparedManifest

BEFORE = "before"
"""The split that holds an update's new rows as the earlier run's encoder gives them."""
BEFORE_VALID = "before_valid"
"""The same for its validation rows, in the order of the split `valid`."""
AS_BEFORE = (BEFORE, BEFORE_VALID)
ROW_GROUP_ROWS = 2**14
"""The most rows in a row group, which is the least that a reader decodes."""
_Rows = TypeVar("_Rows", int, np.ndarray)


@dataclass(frozen=True)
class PreparedSplit:
    shards: dict[str, int]
    """Each shard's number of records, which are rows or groups: by URI, in the input's order."""
    rows: int
    label_means: tuple[float, ...]
    """That of each task. None for a task with no label in a held-out split."""
    label_deviations: tuple[float, ...]

    @property
    def label_mean(self) -> float:
        """That of the first task."""
        return self.label_means[0]

    def records_of(self, rows: int) -> int:
        """How many records hold so many rows, on average."""
        return max(round(rows * sum(self.shards.values()) / self.rows), 1)


@dataclass(frozen=True)
class Prepared:
    uri: str
    fingerprint: str
    """A hash of the encoded rows, which doesn't depend on where their files are."""
    task: str
    """The kind of the first task."""
    tasks: dict[str, str]
    """The kind of each task. Empty for a job without `tasks`."""
    splits: dict[str, PreparedSplit]
    fields: dict[str, FieldSummary]
    bad_rows: int
    base: str
    """The folder with the encoder and the training rows. Jobs with other test files share it."""
    training_fingerprint: str | None
    """The fingerprint without the rows of `data.test`, if the manifest has one."""
    rows_read: int | None
    """The number of raw rows, including bad ones, if the manifest has it."""
    absent: dict[str, str]
    """For each column that some raw files lack, one of those files."""
    unmatched: dict[str, int]
    shares: dict[str, Shares]
    """Each field's missing and unseen values in the validation split, or else in the new rows."""
    training_shares: dict[str, Shares]

    def encoder(self, job: Job) -> Encoder:
        return Encoder(job, load_fitted(self.base))

    def manifest(self) -> PreparedManifest:
        """Read anew, as its profiles are too large to send to every worker."""
        manifest = read_manifest(self.uri)
        if not manifest:
            raise JobError(f"{self.uri} was deleted while in use; run this again to prepare it")
        return manifest

    def layout(self, job: Job) -> Layout:
        """The encoder's layout, with room for twice each history's mean length."""
        layout = self.encoder(job).layout
        histories = []
        for history in layout.histories:
            field = layout.lookups[history.lookups[0]].field
            length = min(2 * self.fields[field]["mean_length"] + 1, history.max_length)
            histories.append(history._replace(planned_length=length))
        return replace(layout, histories=tuple(histories))


def read_manifest(uri: str) -> PreparedManifest | None:
    return PreparedManifest.read(PreparedFolder(uri).manifest)


def open_prepared(uri: str) -> Prepared | None:
    """None if it, or the base folder that it needs, is not there or not finished."""
    manifest = read_manifest(uri)
    if not manifest:
        return None
    base = PreparedFolder(uri)
    if manifest.base:
        base = base.sibling(manifest.base)
        if not storage.exists(base.manifest):
            return None
    splits = {}
    for name, entry in manifest.splits.items():
        folder = base.uri if entry.in_base else uri
        splits[name] = PreparedSplit(
            shards={f"{folder}/{shard}": rows for shard, rows in entry.shards.items()},
            rows=entry.rows,
            label_means=cast(tuple[float, ...], tuple(entry.label_means)),
            label_deviations=tuple(entry.label_deviations),
        )
    most_like_new_rows = next(split for split in ("valid", BEFORE, "train") if split in splits)
    return Prepared(
        uri=uri,
        fingerprint=manifest.fingerprint,
        task=manifest.task,
        tasks=manifest.tasks,
        splits=splits,
        fields=manifest.fields,
        bad_rows=manifest.bad_rows,
        base=base.uri,
        training_fingerprint=manifest.training_fingerprint,
        rows_read=manifest.rows_read,
        absent=manifest.absent,
        unmatched=manifest.unmatched,
        shares=manifest.shares_in(most_like_new_rows),
        training_shares=manifest.shares_in("train"),
    )


def save_fitted(uri: str, fitted: Mapping[str, np.ndarray]) -> None:
    storage.write(PreparedFolder(uri).encoder, safetensors.numpy.save(dict(fitted)))
    load_fitted.cache_clear()


@functools.lru_cache(maxsize=1)
def load_fitted(uri: str) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(storage.read(PreparedFolder(uri).encoder))


def row_group_size(rows: _Rows) -> _Rows:
    """The size of each row group but the last, in a shard of `rows` rows. Saves a footer read."""
    count = (rows + ROW_GROUP_ROWS - 1) // ROW_GROUP_ROWS
    return (rows + count - 1) // count


def write_shard(uri: str, table: pa.Table) -> None:
    # No value is null. Saying so spares Parquet's definition levels, a fifth of the time to write.
    schema = pa.schema(field.with_nullable(False) for field in table.schema)
    # In memory first, because Arrow would take the GIL for each page that it writes to our file.
    content = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(table.columns, schema=schema),
        content,
        row_group_size=row_group_size(len(table)),
        # LZ4 files are 1.5 times as large as zstd's, but 3 times as fast to write and read.
        compression="lz4",
        use_byte_stream_split=True,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
        write_batch_size=ROW_GROUP_ROWS,
    )
    storage.write(uri, content.getvalue())


def read_row_groups(
    row_groups: Iterable[tuple[str, int]], columns: list[str] | None = None
) -> pa.Table:
    """Reads these (shard URI, row group) pairs, and concatenates them in order."""
    row_groups = list(row_groups)
    by_shard: dict[str, list[int]] = {}
    for uri, group in row_groups:
        by_shard.setdefault(uri, []).append(group)
    fetched: Iterable[tuple[contextlib.ExitStack, pq.ParquetFile]]
    if all(map(storage.is_local, by_shard)):
        fetched = map(_fetch, by_shard.items())
    else:
        # Threads only download. Decoding in them too is slower, as they contend for the GIL.
        fetched = ahead(_fetch, by_shard.items(), depth=2 * REQUESTS)
    tables: dict[tuple[str, int], pa.Table] = {}
    for (uri, groups), (opened, shard) in zip(by_shard.items(), fetched, strict=True):
        with opened:
            for group in groups:
                tables[uri, group] = shard.read_row_group(group, columns, use_threads=False)
    # The columns of older shards are nullable.
    return pa.concat_tables((tables[place] for place in row_groups), promote_options="default")


def _fetch(wanted: tuple[str, list[int]]) -> tuple[contextlib.ExitStack, pq.ParquetFile]:
    """Opens a shard and downloads these row groups. Decode them within the returned context."""
    uri, groups = wanted

    def damaged(cause: Exception) -> JobError:
        return JobError(
            f"the prepared shard {uri} is lost or damaged ({cause}); delete "
            f"{uri.rsplit('/', 2)[0]} to prepare it again"
        )

    with contextlib.ExitStack() as opened:
        source = opened.enter_context(storage.decoding(uri, damaged, unchanging=True))
        shard = source.parquet(page_checksum_verification=True)
        source.fetch(shard, groups)
        return opened.pop_all(), shard

"""Prepared data: Parquet shards of encoded rows, the encoder, and a manifest written last."""

import contextlib
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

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
from ctrdist.stored.formats import PREPARED

BEFORE = "before"
"""The split that holds an update's new rows as the earlier run's encoder gives them."""
BEFORE_VALID = "before_valid"
"""The same for its validation rows, in the order of the split `valid`."""
AS_BEFORE = (BEFORE, BEFORE_VALID)
UNIT_ROWS = 2**14
"""The most rows in a *unit*: one Parquet row group, the least that a reader decodes."""


@dataclass(frozen=True)
class PreparedSplit:
    shards: dict[str, int]
    """The row count of each shard, by URI, in the order of the input."""
    rows: int
    label_mean: float
    label_means: tuple[float, ...]
    """That of each task. None for a task with no label in a held-out split."""
    label_deviations: tuple[float, ...]


@dataclass(frozen=True)
class Prepared:
    uri: str
    fingerprint: str
    """A hash of the encoded rows, which doesn't depend on where their files are."""
    task: str
    tasks: dict[str, str]
    """The kind of each task. Empty for a job without `tasks`."""
    splits: dict[str, PreparedSplit]
    fields: dict[str, dict[str, Any]]
    bad_rows: int
    base: str
    """The folder with the encoder and the training rows. Jobs with other test files share it."""
    training_fingerprint: str | None
    """The fingerprint without the rows of `data.test`, if the manifest has one."""
    rows_read: int | None
    """The number of raw rows, including bad ones, if the manifest has it."""
    absent: dict[str, str]
    """For each column that some raw files lack, one of those files."""
    shares: dict[str, Shares]
    """Each field's missing and unseen values in the validation split, or else in the new rows."""
    training_shares: dict[str, Shares]

    def encoder(self, job: Job) -> Encoder:
        return Encoder(job, load_fitted(self.base))

    def manifest(self) -> dict[str, Any]:
        return dict(read_manifest(self.uri) or {})

    def layout(self, job: Job) -> Layout:
        """The encoder's layout, with room for twice each history's mean length."""
        layout, histories = self.encoder(job).layout, []
        for history in layout.histories:
            mean = self.fields[layout.lookups[history.lookups[0]].field]["mean_length"]
            histories.append(history._replace(planned_length=min(2 * mean + 1, history.max_length)))
        return replace(layout, histories=tuple(histories))


def read_manifest(uri: str) -> dict[str, Any] | None:
    return PREPARED.read(f"{uri}/prepared.json")


def open_prepared(uri: str) -> Prepared | None:
    """None if it, or the base folder that it needs, is not there or not finished."""
    if not (manifest := read_manifest(uri)):
        return None
    base = f"{uri.rpartition('/')[0]}/{manifest['base']}" if manifest["base"] else uri
    if base != uri and not storage.exists(f"{base}/prepared.json"):
        return None
    splits = {}
    for name, split in manifest["splits"].items():
        folder = base if split.get("in_base") else uri
        shards = {f"{folder}/{shard}": rows for shard, rows in split["shards"].items()}
        means, deviations = tuple(split["label_means"]), tuple(split["label_deviations"])
        splits[name] = PreparedSplit(shards, split["rows"], means[0], means, deviations)
    keys = "fingerprint", "training_fingerprint", "task", "tasks", "fields", "absent"
    facts = {key: manifest[key] for key in (*keys, "bad_rows", "rows_read")}
    watched = next(split for split in ("valid", BEFORE, "train") if split in splits)
    facts |= {
        "shares": shares_in(manifest, watched),
        "training_shares": shares_in(manifest, "train"),
    }
    return Prepared(uri=uri, splits=splits, base=base, **facts)


def shares_in(manifest: Mapping[str, Any], split: str) -> dict[str, Shares]:
    rows, counts = manifest["splits"][split]["rows"], manifest["tally"]["counts"]
    fields = {name: facts for name, facts in manifest["fields"].items() if "missing" in facts}
    shares = {}
    for name, facts in fields.items():
        missing, unseen, ids = (
            counts.get(f"{split}/{n}/{name}", 0) for n in ("missing", "unseen", "ids")
        )
        shares[name] = Shares(
            rows, missing / rows, unseen / max(ids, 1) if "unseen" in facts else None
        )
    return shares


def save_fitted(uri: str, fitted: Mapping[str, np.ndarray]) -> None:
    storage.write(f"{uri}/encoder.safetensors", safetensors.numpy.save(dict(fitted)))
    load_fitted.cache_clear()


@functools.lru_cache(maxsize=1)
def load_fitted(uri: str) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(storage.read(f"{uri}/encoder.safetensors"))


def unit_size(rows: Any) -> Any:
    """The size of each row group but the last, in a shard of `rows` rows. Saves a footer read."""
    return -(-rows // -(-rows // UNIT_ROWS))


def write_shard(uri: str, table: pa.Table) -> None:
    # No value is null. Saying so spares Parquet's definition levels, a fifth of the time to write.
    schema = pa.schema(field.with_nullable(False) for field in table.schema)
    # In memory first, because Arrow would take the GIL for each page that it writes to our file.
    pq.write_table(
        pa.Table.from_arrays(table.columns, schema=schema),
        content := pa.BufferOutputStream(),
        row_group_size=unit_size(len(table)),
        # LZ4 files are 1.5 times as large as zstd's, but 3 times as fast to write and read.
        compression="lz4",
        use_byte_stream_split=True,
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
        write_batch_size=UNIT_ROWS,
    )
    storage.write(uri, content.getvalue())


def read_units(units: Iterable[tuple[str, int]]) -> pa.Table:
    """Reads these (shard URI, row group) pairs, and concatenates them in order."""
    units, by_shard = list(units), dict[str, list[int]]()
    for uri, group in units:
        by_shard.setdefault(uri, []).append(group)
    remote, tables = not storage.is_local(units[0][0]), dict[tuple[str, int], pa.Table]()
    # Threads only download. Decoding in them too is slower, as they contend for the GIL.
    fetched = (functools.partial(ahead, depth=2 * REQUESTS) if remote else map)(
        _fetch, by_shard.items()
    )
    for (uri, groups), (opened, shard) in zip(by_shard.items(), fetched, strict=True):
        with opened:
            tables |= {
                (uri, group): shard.read_row_group(group, use_threads=False) for group in groups
            }
    # The columns of older shards are nullable.
    return pa.concat_tables((tables[unit] for unit in units), promote_options="default")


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

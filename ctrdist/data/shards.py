"""Prepared data: Parquet shards of encoded rows, the encoder, and a manifest written last."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.data.encoder import Encoder
from ctrdist.errors import JobError, check_version

VERSION = 1
UNIT_ROWS = 2**14
"""The most rows in a row group, which is the unit of reading."""


@dataclass(frozen=True)
class Split:
    shards: dict[str, int]
    """The rows of each, by URI, in the order of the input."""
    rows: int
    label_mean: float


@dataclass(frozen=True)
class Prepared:
    uri: str
    fingerprint: str
    """Equal for the same encoded rows, wherever their files lay."""
    task: str
    splits: dict[str, Split]
    fields: dict[str, dict[str, Any]]
    bad_rows: int

    def encoder(self, job: Job) -> Encoder:
        return Encoder(job, load_fitted(self.uri))


def open_prepared(uri: str) -> Prepared | None:
    if (manifest := storage.read_json(f"{uri}/prepared.json")) is None:
        return None
    check_version(f"the prepared data in {uri}", manifest.get("version"), VERSION)
    splits = {
        name: Split(
            **split | {"shards": {f"{uri}/{s}": rows for s, rows in split["shards"].items()}}
        )
        for name, split in manifest["splits"].items()
    }
    facts = {key: manifest[key] for key in ("fingerprint", "task", "fields", "bad_rows")}
    return Prepared(uri=uri, splits=splits, **facts)


def save_fitted(uri: str, fitted: Mapping[str, np.ndarray]) -> None:
    storage.write(f"{uri}/encoder.safetensors", safetensors.numpy.save(dict(fitted)))
    load_fitted.cache_clear()


@functools.lru_cache(maxsize=1)
def load_fitted(uri: str) -> dict[str, np.ndarray]:
    return safetensors.numpy.load(storage.read(f"{uri}/encoder.safetensors"))


def unit_size(rows: Any) -> Any:
    """A shard's row groups are all this large, but for the last; so no footer need be read."""
    return -(-rows // -(-rows // UNIT_ROWS))


def write_shard(uri: str, table: pa.Table) -> None:
    with storage.writing(uri) as file:
        pq.write_table(
            table,
            file,
            row_group_size=unit_size(len(table)),
            # Half as large again as zstd, and three times as fast to write and to read.
            compression="lz4",
            use_byte_stream_split=True,
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
            write_batch_size=UNIT_ROWS,
        )


def read_units(units: Iterable[tuple[str, int]]) -> pa.Table:
    """These row groups of these shards, one after another."""
    tables = []
    for uri, groups in itertools.groupby(units, key=lambda unit: unit[0]):
        try:
            with storage.open_file(uri) as file:
                remote = not storage.is_local(uri)
                shard = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=remote)
                tables += [shard.read_row_group(group, use_threads=False) for _, group in groups]
        except (OSError, pa.ArrowInvalid) as error:
            if "AWS Error" in str(error):
                raise
            raise JobError(
                f"the prepared shard {uri} is lost or damaged ({error}); delete "
                f"{uri.rsplit('/', 2)[0]} to prepare it again"
            ) from None
    return pa.concat_tables(tables)

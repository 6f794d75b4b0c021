"""Table formats whose log says which of a folder's Parquet files count."""

import os
import re
import urllib.parse
from collections.abc import Sequence

import pyarrow as pa

from ctrdist import storage
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.errors import JobError, StoreError
from ctrdist.formats.columns import fold
from ctrdist.formats.partitions import LoggedFile, Partition, folder_values
from ctrdist.storage.listing import would_find

_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*$")
_RANDOM_PREFIX = re.compile(r"/[0-9A-Za-z]{2}$")
"""Delta may put each file in such a folder, in place of one that is named by its partition."""
_ADVICE = "write its current rows to plain Parquet files, and name those"

Log = dict[str, Partition]
"""A table's current files, by their URIs."""


def current_files(pattern: str, listed: Sequence[storage.File]) -> list[storage.File]:
    """The files listed under a folder or glob, without those that a Delta table has replaced."""
    files = list(listed)
    roots = _possible_roots(pattern, listed)
    for root, log in zip(roots, ahead(_log_in, roots, REQUESTS), strict=True):
        if log is None:
            continue
        absent = log.keys() - {file.uri for file in files}
        lost = [uri for uri in absent if would_find(pattern, uri)]
        if lost:
            raise JobError(f"the Delta table {root} lists {min(lost)}, which is not in its folder")
        files = [
            _with_partition(file, log[file.uri]) if file.uri in log else file
            for file in files
            if file.uri in log or not file.uri.startswith(f"{root}/")
        ]
    return files


def _possible_roots(pattern: str, listed: Sequence[storage.File]) -> list[str]:
    parts = [file.uri for file in listed if file.uri.endswith(".parquet") and file.uri != pattern]
    if not parts:
        return []
    roots = {_PARTITIONS.sub("", uri) for uri in parts}
    roots |= {root.removesuffix("/data") for root in roots}  # Iceberg's layout
    named = re.split(r"/[^/]*[*?[]", pattern)[0]
    roots |= {_RANDOM_PREFIX.sub("", root) for root in roots if root.startswith(f"{named}/")}
    return sorted({*roots, named})


def _with_partition(file: storage.File, partition: Partition) -> storage.File:
    return file if partition == folder_values(file.uri) else LoggedFile(file, partition)


def _log_in(root: str) -> Log | None:
    """None if `root` is a plain folder."""
    marks = [f"{root}/{name}" for name in ("_delta_log", ".hoodie", "metadata")]
    is_delta, is_hudi, has_metadata = ahead(storage.is_folder, marks, len(marks))
    if is_delta:
        return _delta_log(root)
    is_iceberg = has_metadata and any(
        ".metadata.json" in name for name in storage.children(f"{root}/metadata")
    )
    if is_hudi or is_iceberg:
        kind = "a Hudi" if is_hudi else "an Iceberg"
        raise JobError(f"{root} is {kind} table, whose folder also holds replaced rows; {_ADVICE}")
    return None


def _delta_log(root: str) -> Log:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise JobError(f"{root} is a Delta table; run: pip install 'ctrdist[delta]'") from None
    plain_http = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    try:
        table = DeltaTable(root, storage_options={"allow_http": "true"} if plain_http else None)
        metadata = table.metadata()
        features = table.protocol().reader_features or ()
        if metadata.configuration.get("delta.columnMapping.mode", "none") != "none":
            raise _unsupported(root, "column mapping")
        if "deletionVectors" in features and len(pa.table(table.deletion_vectors())):
            raise _unsupported(root, "deletion vectors")
        actions = pa.table(table.get_add_actions(flatten=True))
    except DeltaError as error:
        raise JobError(f"can't read the Delta table {root}: {error}") from None
    except OSError as error:
        raise StoreError(f"can't read the Delta table {root}: {error}") from None
    log: Log = {}
    for number, path in enumerate(actions["path"].to_pylist()):
        uri = f"{root}/{urllib.parse.unquote(path)}"
        partition = folder_values(uri)
        for column in metadata.partition_columns:
            logged = actions[f"partition.{column}"][number]
            partition[fold(column)] = _spelled(logged, partition.get(fold(column)))
        log[uri] = partition
    return log


def _spelled(logged: pa.Scalar, in_folder_name: str | None) -> str:
    """Where the folder's name has the log's value, its spelling stays: a hashed id rests on it."""
    if not logged.is_valid:
        return ""
    if pa.types.is_timestamp(logged.type):
        logged = logged.cast(pa.timestamp("us"))  # a folder's name has no zone
    if in_folder_name is not None and _means(in_folder_name, logged):
        return in_folder_name
    return str(logged.cast(pa.string()))


def _means(text: str, value: pa.Scalar) -> bool:
    try:
        return bool(pa.scalar(text).cast(value.type).equals(value))
    except pa.ArrowInvalid:
        return False


def _unsupported(root: str, feature: str) -> JobError:
    return JobError(f"the Delta table {root} uses {feature}, which can't be read; {_ADVICE}")

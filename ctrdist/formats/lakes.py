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
from ctrdist.formats.dialect import partition_values

_PARTITIONS = re.compile(r"(/[^/=]+=[^/]*)*/[^/]*$")
_ADVICE = "write its current rows to plain Parquet files, and name those"


def current_files(pattern: str, found: Sequence[storage.File]) -> list[storage.File]:
    """The files found under a folder or glob, without those that a Delta table has replaced."""
    parts = [file.uri for file in found if file.uri.endswith(".parquet") and file.uri != pattern]
    roots = {_PARTITIONS.sub("", uri) for uri in parts}
    roots |= {root.removesuffix("/data") for root in roots}  # Iceberg's layout
    roots |= {re.split(r"/[^/]*[*?[]", pattern)[0]} if parts else set()
    files = list(found)
    for root, current in zip(roots, ahead(_logged_files, roots, REQUESTS), strict=True):
        if current is None:
            continue
        if root == pattern and (gone := current - {file.uri for file in files}):
            raise JobError(f"the Delta table {root} lists {min(gone)}, which is not in its folder")
        files = [f for f in files if f.uri in current or not f.uri.startswith(f"{root}/")]
    return files


def _logged_files(root: str) -> set[str] | None:
    """The URIs of a table's current files, or None if `root` is a plain folder."""
    marks = [f"{root}/{name}" for name in ("_delta_log", ".hoodie", "metadata")]
    delta, hudi, metadata = ahead(storage.is_folder, marks, len(marks))
    if delta:
        return _delta_files(root)
    if hudi or (metadata and any(".metadata.json" in n for n in storage.children(marks[-1]))):
        raise JobError(
            f"{root} is {'a Hudi' if hudi else 'an Iceberg'} table, whose folder also holds "
            f"replaced rows; {_ADVICE}"
        )
    return None


def _delta_files(root: str) -> set[str]:
    try:
        from deltalake import DeltaTable
        from deltalake.exceptions import DeltaError
    except ImportError:
        raise JobError(f"{root} is a Delta table; run: pip install 'ctrdist[delta]'") from None
    plain_http = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    try:
        table = DeltaTable(root, storage_options={"allow_http": "true"} if plain_http else None)
        metadata, features = table.metadata(), table.protocol().reader_features or ()
        paths = pa.table(table.get_add_actions())["path"].to_pylist()
        deletes = "deletionVectors" in features and len(pa.table(table.deletion_vectors()))
    except DeltaError as error:
        raise JobError(f"can't read the Delta table {root}: {error}") from None
    except OSError as error:
        raise StoreError(f"can't read the Delta table {root}: {error}") from None
    paths = [urllib.parse.unquote(path) for path in paths]
    partitions = set(map(fold, metadata.partition_columns))
    unsupported = {
        "deletion vectors": deletes,
        "column mapping": metadata.configuration.get("delta.columnMapping.mode", "none") != "none",
        "folders that aren't named by partition": any(
            partitions - set(partition_values(path)) for path in paths
        ),
    }
    for what, used in unsupported.items():
        if used:
            raise JobError(f"the Delta table {root} uses {what}, which can't be read; {_ADVICE}")
    return {f"{root}/{path}" for path in paths}

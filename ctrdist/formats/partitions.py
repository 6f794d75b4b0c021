"""Columns that have one value for a whole file, and are stored outside it."""

import re
import urllib.parse
from collections.abc import Mapping

from ctrdist import storage
from ctrdist.formats.columns import fold

Partition = Mapping[str, str]
"""Each value, by its column's folded name. A missing value is empty."""


class LoggedFile(storage.File):
    """A file whose partition only its table's log gives.

    `partition` is no field of the dataclass, as fingerprints and run folders hold a file's fields.
    """

    def __init__(self, file: storage.File, partition: Partition) -> None:
        super().__init__(file.uri, file.size, file.modified)
        self.partition = partition


def partition_of(file: storage.File) -> Partition:
    return file.partition if isinstance(file, LoggedFile) else folder_values(file.uri)


def folder_values(uri: str) -> dict[str, str]:
    """The Hive partition columns in a path: the folder `day=3/` gives the column `day`."""
    pairs = re.findall(r"([^/=]+)=([^/]*)(?=/)", uri.replace("__HIVE_DEFAULT_PARTITION__", ""))
    return {fold(key): urllib.parse.unquote(value) for key, value in pairs}

"""Rows in memory, for the commands that work on files."""

import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ctrdist import storage
from ctrdist.api.arguments import Column
from ctrdist.base.console import log
from ctrdist.errors import JobError, RunError
from ctrdist.formats.columns import positions
from ctrdist.formats.frames import IN_MEMORY, Rows, as_files, column_names, columns_among
from ctrdist.resume import inputs
from ctrdist.side.filling import ScoringColumns
from ctrdist.stored.run_folder import RunFolder

_STEM = "input"


@dataclass(frozen=True)
class RowFolder:
    """Holds rows that were given in memory. The caller knows none of its files, so messages that
    pass through here name the input in their place."""

    uri: str

    def files_of(self, rows: Rows, columns: Sequence[str] | None = None) -> list[str]:
        """Paths stay as they are. Other rows are written, with all columns by default."""
        return as_files(rows, f"{self.uri}/{_STEM}", columns)

    def side_files_of(self, join: Mapping[Column, Rows]) -> dict[str, list[str]]:
        """The value of `data.join` for these side tables."""
        if not isinstance(join, Mapping):
            raise JobError("`join` is a dict of side tables by their key columns")
        stems = {key: re.sub(r"\W", "_", f"join_{key}") for key in join}
        return {str(key): as_files(join[key], f"{self.uri}/{stems[key]}") for key in join}

    def reworded(self, message: str) -> str:
        def input_name(file: re.Match[str]) -> str:
            name = IN_MEMORY if file["stem"] == _STEM else f"the {file['stem']} input"
            part = int(file["part"]) + 1
            return name if part == 1 else f"part {part} of {name}"

        files = re.escape(self.uri) + r"/(?P<stem>\w+)-(?P<part>\d+)-[0-9a-f]{16}\.parquet"
        return re.sub(files, input_name, message)

    def log(self, message: str) -> None:
        log(self.reworded(message))

    @contextlib.contextmanager
    def rewording_errors(self) -> Iterator[None]:
        try:
            yield
        except (JobError, RunError) as error:
            error.args = (self.reworded(str(error)),)
            raise


@contextlib.contextmanager
def temporary_folder(beside: str | None = None) -> Iterator[RowFolder]:
    """For rows that only this call reads. By default it is in the system's temporary folder."""
    parent = os.path.dirname(beside) if beside else tempfile.gettempdir()
    folder = RowFolder(f"{parent}/.ctrdist-rows-{uuid.uuid4().hex}")
    if storage.is_local(parent):
        os.makedirs(folder.uri, mode=0o700)
    try:
        with folder.rewording_errors():
            yield folder
    finally:
        storage.remove(folder.uri)


@contextlib.contextmanager
def folder_in(run: RunFolder) -> Iterator[RowFolder]:
    """For rows that a run trains on. If the job is refused before the run has begun with them,
    they are deleted again."""
    folder = RowFolder(run.rows)
    earlier_names = storage.children(folder.uri)
    new_folders = _absent_folders(folder.uri)
    try:
        with folder.rewording_errors():
            yield folder
    except JobError:
        for name in storage.children(folder.uri):
            if name not in earlier_names and not _began_with(run, f"{folder.uri}/{name}"):
                storage.remove(f"{folder.uri}/{name}")
        for path in new_folders:
            with contextlib.suppress(OSError):  # one that isn't empty stays
                os.rmdir(path)
        raise


def _began_with(run: RunFolder, uri: str) -> bool:
    try:
        recorded = inputs.recorded(run.uri)
    except JobError:  # an `inputs.json` that is damaged, or the user's own
        return False
    return any(file.uri == uri for files in recorded.values() for file in files)


def _absent_folders(uri: str) -> list[str]:
    """The folders on a disk that writing below `uri` would make, the deepest first."""
    absent = []
    while storage.is_local(uri) and not os.path.lexists(uri):
        absent.append(uri)
        uri = os.path.dirname(uri)
    return absent


def check_named(labels: Sequence[str], rows: Rows) -> None:
    """In rows in memory, a label is a column's name. `suggest` would also take it for a position,
    as it must for a file without a header."""
    if not (isinstance(rows, Mapping | Sequence) or hasattr(type(rows), "columns")):
        return  # no rows at all, which reading them will say
    names = sorted(column_names(rows))
    if names:
        positions(IN_MEMORY, labels, names)


def columns_to_score(
    model: ScoringColumns, rows: Rows, required: Sequence[str], optional: str | None = None
) -> list[str]:
    """The columns to write of rows in memory: the `required` ones, and those that the model reads.
    Those that the rows may lack, and do, are left out. The other columns may hold anything."""
    present = columns_among(rows, [*model.wanted, *filter(None, [optional])])
    needed = [name for name in model.wanted if name not in model.optional]
    return list(dict.fromkeys([*required, *needed, *present]))

"""Which columns come from where, and what the steps call them.

SQL never sees a user's name for a column. The staged log has:

    c0, c1, …    the columns that the job reads
    k0, k1, …    the keys of the columns that it joins by
    w0, w1, …    whether the row is an event of each built history
    source       its number in `SOURCES`
    row          its place in the log
    first        that of its group's first row
    time, split, draw, hash, grouping    see `RowNotes` and `group_keys`
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctrdist import storage
from ctrdist.config.data import Data
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import (
    CARRIED,
    BuiltHistory,
    built_histories,
    joining_columns,
    wanted_columns,
)
from ctrdist.formats.columns import fold
from ctrdist.prepare.passes import Files
from ctrdist.prepare.row_notes import TRAIN
from ctrdist.side.columns import ColumnReader
from ctrdist.suggest.reading import check_columns, columns_of

SOURCES = (CARRIED, "train", "valid", "test")
IS_TRAINING = f"(source <= {SOURCES.index('train')} AND split = {TRAIN})"
"""In SQL."""


def side_key(column: str) -> str:
    """The key of `data` that names the side table with this key column."""
    return f"join.{column}"


@dataclass(frozen=True)
class SideSource:
    key: str
    files: Sequence[storage.File]
    data: Data
    """How its text is read. The job's other keys are about the log."""
    columns: list[str]
    """Those that the job reads."""
    time: str | None


@dataclass(frozen=True)
class JoinPlan:
    job: Job
    sides: list[SideSource]

    @functools.cached_property
    def reader(self) -> ColumnReader:
        return ColumnReader(Encoder(self.job, {}, counting=True))

    @functools.cached_property
    def histories(self) -> list[BuiltHistory]:
        return built_histories(self.job)

    @functools.cached_property
    def columns(self) -> dict[str, str]:
        """By the user's names."""
        wanted = wanted_columns(self.reader.encoder, "train")
        return {name: f"c{number}" for number, name in enumerate(wanted)}

    @functools.cached_property
    def keys(self) -> dict[str, str]:
        """By the user's names."""
        names = [*(side.key for side in self.sides), *(history.by for history in self.histories)]
        if self.job.retrieval:
            names.append(self.job.retrieval.item)
        distinct = dict.fromkeys(filter(None, [*names, self.job.data.split.last_of]))
        return {name: f"k{number}" for number, name in enumerate(distinct)}

    def log_columns(self, source: str) -> list[str]:
        """Those that the files of this source must have themselves."""
        encoder = self.reader.encoder
        given = {name for side in self.sides for name in side.columns if name != side.key}
        given |= {field.column for history in self.histories for field in history.fields}
        return [name for name in wanted_columns(encoder, source) if name not in given]


def plan_of(job: Job, files: Files, side_files: Mapping[str, Sequence[storage.File]]) -> JoinPlan:
    """Reads the files' column names, and refuses those that can't be joined."""
    sides = [_side_source(job, key, side_files[side_key(key)]) for key in job.data.join or ()]
    owners: dict[str, SideSource] = {}
    for side in sides:
        for name in side.columns:
            if owners.setdefault(name, side) is not side:
                raise JobError(
                    f"data.join: both {owners[name].files[0].uri} and {side.files[0].uri} have the "
                    f"column {name!r}; rename one"
                )
    plan = JoinPlan(job, [side for side in sides if side.columns])
    for source in files.keys() - {CARRIED}:  # carried rows lack the columns of added features
        check_columns(files[source], job.data, joining_columns(job, source))
        try:
            check_columns(files[source], job.data, plan.log_columns(source))
        except JobError as error:
            raise JobError(f"{error}. No side table has it either") if sides else error from None
    log = files["train"][0].uri
    own_columns = set(map(fold, columns_of(log, job.data, plan.log_columns("train"))))
    for field in (field for history in plan.histories for field in history.fields):
        if fold(field.column) in own_columns:
            raise JobError(
                f"features: {field.name!r} is built, but {log} has a column {field.column!r}; give "
                "the feature another name, or drop `built` to read that column"
            )
    return plan


def _side_source(job: Job, key: str, files: Sequence[storage.File]) -> SideSource:
    data = Data(encoding=job.data.encoding)
    check_columns(files, data, [key])
    ends = (files[0], files[-1])
    present = {fold(name) for file in ends for name in columns_of(file.uri, data, [key])}
    encoder = Encoder(job, {})
    of_the_log = {*joining_columns(job), *(field.column for field in encoder.fields if field.built)}
    columns = [c for c in encoder.training_columns if fold(c) in present and c not in of_the_log]
    if job.retrieval and key == job.retrieval.item:  # the catalogue names items without an event
        columns.append(key)
    time = job.data.time
    return SideSource(key, files, data, columns, time if time and fold(time) in present else None)

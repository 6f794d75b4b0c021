"""The SQL that runs on one part: for side tables, `data.split.last_of` and groups."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa
from pydantic import BaseModel

from ctrdist.errors import JobError
from ctrdist.features.sources import CARRIED
from ctrdist.formats.arrays import printable
from ctrdist.prepare.joining.database import database
from ctrdist.prepare.joining.parts import RowFile, Workspace
from ctrdist.prepare.joining.plan import SOURCES, JoinPlan
from ctrdist.prepare.row_notes import TEST, TRAIN, VALID
from ctrdist.side.columns import NO_KEY, raw_of
from ctrdist.side.files import SideFolder
from ctrdist.side.table import SideSpec

MAX_GROUP_ROWS = 10_000
FILE_ROWS = 2**17
_COUNTED = "is_counted"
"""A column that a step's query adds, for the rows that its result is to count."""


class PartResult(BaseModel):
    files: list[RowFile] = []
    counted: int = 0
    checksum: str = ""
    """That of the part of a `SideTable` that the step wrote."""


class PartTask(NamedTuple):
    space: Workspace
    folder: str
    """Where its output goes."""
    part: int
    parts: int
    files: list[RowFile]
    example: RowFile
    """Of any part, for the columns of one that has no rows."""

    def tables(self) -> Iterator[pa.Table]:
        """At least one, even if the part has no rows."""
        if not self.files:
            yield self.space.read(self.example)[:0]
        yield from map(self.space.read, self.files)

    def written(self, tables: Iterable[pa.Table]) -> PartResult:
        result = PartResult()
        for number, rows in enumerate(tables):
            if _COUNTED in rows.column_names:
                result.counted += rows[_COUNTED].combine_chunks().true_count
                rows = rows.drop_columns(_COUNTED)
            name = f"{self.folder}/{self.part}-{number}"
            result.files.append(self.space.write_log(name, rows, self.part))
        return result


def sort_side(plan: JoinPlan, folder: SideFolder, number: int, task: PartTask) -> PartResult:
    """Writes a part of a side table, from its staged rows."""
    side = plan.sides[number]
    with database() as sql:
        sql.load("side", task.tables())
        repeated = sql.table(
            """
            SELECT min(name) AS name FROM side GROUP BY key, time HAVING count(*) > 1
            ORDER BY name LIMIT 3
            """
        )
        if len(repeated):
            names = ", ".join(map(repr, printable(repeated["name"].chunk(0)).to_pylist()))
            if side.time:
                problem = f"with one {side.time!r} for the {side.key!r} {names}; keep one"
            else:
                problem = (
                    f"for the {side.key!r} {names}; keep one, or give it the column of data.time"
                )
            raise JobError(f"data.join: {side.files[0].uri} has several rows {problem}")
        rows = sql.table("SELECT * EXCLUDE (name) FROM side ORDER BY key, time")
    return PartResult(checksum=folder.write_part(number, task.part, rows))


def join_side(
    plan: JoinPlan, folder: SideFolder, number: int, spec: SideSpec, task: PartTask
) -> PartResult:
    """Counts the new events that get no row. A side table of one part fits rows in any parts."""
    part, parts = (task.part, task.parts) if len(spec.checksums) > 1 else (0, 1)
    filled = ", ".join(
        f"coalesce(log.{plan.columns[name]}, side.c{i}) AS {plan.columns[name]}"
        for i, name in enumerate(spec.columns)
    )
    query = f"""
        SELECT log.* REPLACE ({filled}),
            side.key IS NULL AND source <> {SOURCES.index(CARRIED)} AS {_COUNTED}
        FROM log ASOF LEFT JOIN side
            ON log.{plan.keys[spec.key]} = side.key AND log.time > side.time
        ORDER BY log.row
    """
    with database() as sql:
        sql.load("log", task.tables())
        sql.load("side", [folder.rows(number, spec, part, parts)])
        return task.written(sql.tables(query, FILE_ROWS))


def hold_out_newest(plan: JoinPlan, task: PartTask) -> PartResult:
    """Of equal times, the later row is the newer. With groups, whole groups are counted."""
    data = plan.job.data
    key = plan.keys[str(data.split.last_of)]
    unit = "row" if data.group in (None, data.split.last_of) else "grouping"

    def count_of(size: float) -> str:
        return str(int(size)) if size >= 1 else f"round({size} * units)"

    test, valid = count_of(data.split.test), count_of(data.split.valid)
    query = f"""
        WITH timed AS (
            SELECT *, max(time) OVER unit AS unit_time, max(row) OVER unit AS unit_row
            FROM log WINDOW unit AS (PARTITION BY source, {key}, {unit})
        ), aged AS (
            SELECT *, dense_rank() OVER (
                PARTITION BY source, {key} ORDER BY unit_time DESC, unit_row DESC
            ) AS age FROM timed
        ), counted AS (SELECT *, max(age) OVER (PARTITION BY source, {key}) AS units FROM aged)
        SELECT * EXCLUDE (unit_time, unit_row, age, units) REPLACE (
            CASE
                WHEN source <> {SOURCES.index("train")} OR {key} = {NO_KEY} THEN {TRAIN}
                WHEN age <= {test} THEN {TEST}
                WHEN age <= {test} + {valid} THEN {VALID}
                ELSE {TRAIN}
            END::TINYINT AS split
        ) FROM counted ORDER BY row
    """
    with database() as sql:
        sql.load("log", task.tables())
        return task.written(sql.tables(query, FILE_ROWS))


def gather_groups(plan: JoinPlan, task: PartTask) -> PartResult:
    """A group goes to the latest split of any of its rows. Counts the rows that this moves.

    If the split takes each group's own newest rows, a group is its rows within one split.
    """
    data = plan.job.data
    group = "source, grouping" + (", split" if data.group == data.split.last_of else "")
    name = plan.columns[str(data.group)]
    with database() as sql:
        sql.load("log", task.tables())
        too_large = sql.table(
            f"""
            SELECT min({name}) AS name, count(*) AS size FROM log GROUP BY {group}
            HAVING size > {MAX_GROUP_ROWS} ORDER BY size DESC LIMIT 1
            """
        )
        if len(too_large):
            value = raw_of({"name": too_large["name"].chunk(0)}).shown("name", 0)
            raise JobError(
                f"data.group: {too_large['size'][0].as_py():,} rows have the {data.group!r} "
                f"{value!r}; the limit is {MAX_GROUP_ROWS:,}. Name the column of a request"
            )
        query = f"""
            SELECT * REPLACE (min(row) OVER same AS first, max(split) OVER same AS split),
                log.split < max(log.split) OVER same AS {_COUNTED}
            FROM log WINDOW same AS (PARTITION BY {group}) ORDER BY row
        """
        return task.written(sql.tables(query, FILE_ROWS))

"""Builds a history for the rows of one part, and keeps each key's newest events for later."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.features.sources import BuiltHistory
from ctrdist.prepare.joining.database import database
from ctrdist.prepare.joining.plan import IS_TRAINING, SOURCES, JoinPlan
from ctrdist.prepare.joining.steps import FILE_ROWS, PartResult, PartTask
from ctrdist.side.columns import NO_KEY
from ctrdist.side.files import SideFolder, StoredSide
from ctrdist.side.table import windows

_KEPT_LENGTHS = 2
"""So a row that comes late, by up to `max_length` events, still gets its whole history."""
_FILE_IDS = 2**21


def build_history(
    plan: JoinPlan,
    folder: SideFolder,
    number: int,
    carried: StoredSide | None,
    task: PartTask,
) -> PartResult:
    """The rows' lists are made in Arrow, from each one's place among the sorted events. DuckDB
    would sort and spill them, which are `max_length` times as large as the events."""
    history = plan.histories[number]
    key = plan.keys[history.by]
    ids = ", ".join(f"e{i}" for i in range(len(history.fields)))
    with database() as sql:
        sql.load("log", (_with_event_ids(plan, history, rows) for rows in task.tables()))
        sql.load("carried", [_carried_events(history, carried, task)])
        # The events of `data.valid` and `data.test` may come again, in the rows of an update.
        sql.run(
            f"""
            CREATE TABLE events AS
            WITH new AS (
                SELECT {key} AS key, time, row, source = {SOURCES.index("train")} AS trained, {ids}
                FROM log WHERE w{number} AND {key} <> {NO_KEY} AND e0 IS NOT NULL
            ), old AS (
                FROM carried ANTI JOIN new ON NOT carried.trained AND carried.key = new.key
                    AND carried.time = new.time AND carried.e0 = new.e0
            )
            SELECT *,
                row_number() OVER (ORDER BY key, time, row) AS stop,
                row_number() OVER (PARTITION BY key ORDER BY time, row) AS length
            FROM (FROM new UNION ALL BY NAME FROM old)
            """
        )
        checksum = folder.write_part(len(plan.sides) + number, task.part, sql.table(_kept(history)))
        events = sql.table(f"SELECT {ids} FROM events ORDER BY stop")
        sql.run(f"CREATE TABLE placed AS {_for_its_rows(history, key, _placed(plan, key, ids))}")
        mean = sql.table(f"SELECT avg(least(length, {history.max_length})) AS mean FROM placed")
        row_ids = (1 + int(mean["mean"][0].as_py() or 0)) * len(history.fields)
        joined = sql.tables(
            "FROM placed ORDER BY first, row", min(_FILE_IDS // row_ids + 1, FILE_ROWS)
        )
        result = task.written(_with_lists(plan, history, rows, events) for rows in joined)
    return result.model_copy(update={"checksum": checksum})


def _placed(plan: JoinPlan, key: str, ids: str) -> str:
    """The query for the rows, each with the `stop` and `length` of the newest event before it."""
    newest = "SELECT key, time, max(stop) AS stop, max(length) AS length FROM events GROUP BY ALL"
    is_earlier = "log.time > newest.time"
    if plan.job.retrieval:  # equal times are in the order of the files
        newest = "FROM events"
        is_earlier = "(log.time, log.row) > (newest.time, newest.row)"
    return f"""
        SELECT log.* EXCLUDE ({ids}), coalesce(stop, 0) AS stop, coalesce(length, 0) AS length
        FROM log ASOF LEFT JOIN ({newest}) AS newest ON log.{key} = newest.key AND {is_earlier}
    """


def _for_its_rows(history: BuiltHistory, key: str, placed: str) -> str:
    """The same query, with the `length` 0 for the rows that are not to get the history.

    A window becomes a group, in the order of its events. It is cut from the newest event back, and
    ends at a held-out one.
    """
    if history.rows == "all":
        return placed
    if history.rows == "held out":
        return f"SELECT * REPLACE (if({IS_TRAINING}, 0, length) AS length) FROM ({placed})"
    of_user = f"PARTITION BY {key}, is_shared"
    return f"""
        WITH marked AS (
            SELECT *, {IS_TRAINING} AND source = {SOURCES.index("train")} AND {key} <> {NO_KEY}
                AS is_shared
            FROM ({placed})
        ), runs AS (
            SELECT *,
                if(is_shared, length - row_number() OVER ({of_user} ORDER BY length), row) AS run
            FROM marked
        ), aged AS (
            SELECT *, row_number() OVER ({of_user}, run ORDER BY length DESC) - 1 AS age FROM runs
        )
        SELECT * EXCLUDE (is_shared, run, age) REPLACE (
            min(row) OVER ({of_user}, run, age // {history.max_length}) AS first,
            -age AS row,
            if(age % {history.max_length} = 0, length, 0) AS length
        ) FROM aged
    """


def _with_event_ids(plan: JoinPlan, history: BuiltHistory, rows: pa.Table) -> pa.Table:
    targets = {field.target.column for field in history.fields if field.target}
    columns = {name: rows[plan.columns[name]].combine_chunks() for name in targets if name}
    for i, field in enumerate(history.fields):
        rows = rows.append_column(f"e{i}", plan.reader.event_ids(field, columns, len(rows)))
    return rows


def _carried_events(history: BuiltHistory, carried: StoredSide | None, task: PartTask) -> pa.Table:
    """They come before any new event of the same time."""
    columns = {"key": pa.nulls(0, pa.int64()), "time": pa.nulls(0, pa.float64())}
    rows = pa.table(columns | {"trained": pa.nulls(0, pa.uint8())})
    stored = {}
    if carried:
        rows = carried.folder.rows(carried.number, carried.spec, task.part, task.parts)
        stored = {name: rows[f"c{i}"] for i, name in enumerate(carried.spec.columns)}
    no_ids = pa.nulls(len(rows), pa.string())
    return pa.table(
        {
            "key": rows["key"],
            "time": rows["time"],
            "row": np.arange(-len(rows), 0),
            "trained": rows["trained"].cast(pa.bool_()),
            **{f"e{i}": stored.get(field.column, no_ids) for i, field in enumerate(history.fields)},
        }
    )


def _kept(history: BuiltHistory) -> str:
    """The query for a `SideTable`'s part: the newest of all events, and of `data.train`'s."""
    columns = ", ".join(f"e{i} AS c{i}" for i in range(len(history.fields)))
    most = _KEPT_LENGTHS * history.max_length
    return f"""
        SELECT key, time, trained::UTINYINT AS trained, {columns} FROM events
        QUALIFY row_number() OVER (PARTITION BY key ORDER BY stop DESC) <= {most} OR (
            events.trained
            AND row_number() OVER (PARTITION BY key, events.trained ORDER BY stop DESC) <= {most}
        )
        ORDER BY stop
    """


def _with_lists(
    plan: JoinPlan, history: BuiltHistory, rows: pa.Table, events: pa.Table
) -> pa.Table:
    """A row that brings its own history, as a carried one does, keeps it."""
    stops = rows["stop"].to_numpy()
    lengths = np.minimum(rows["length"].to_numpy(), history.max_length)
    rows = rows.drop_columns(["stop", "length"])
    has_own = rows[plan.columns[history.fields[0].column]].combine_chunks().is_valid()
    for field, ids in zip(history.fields, events.columns, strict=True):
        name = plan.columns[field.column]
        lists = windows(ids.chunk(0), stops, lengths)
        if has_own.true_count:
            lists = pc.if_else(has_own, rows[name].combine_chunks(), lists)
        rows = rows.set_column(rows.column_names.index(name), name, lists)
    return rows

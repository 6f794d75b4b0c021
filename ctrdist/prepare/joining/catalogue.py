"""Gathers a part of retrieval's catalogue: from the log, the items' table and earlier runs."""

from typing import NamedTuple

import pyarrow as pa

from ctrdist.prepare.joining.database import database
from ctrdist.prepare.joining.plan import IS_TRAINING, JoinPlan
from ctrdist.prepare.joining.steps import PartResult, PartTask
from ctrdist.side.files import SideFolder, StoredSide
from ctrdist.side.table import SideSpec

_KEPT_POPULARITY = 0.5
"""How much an event counts after one more update."""
_EARLIER, _LOG, _TABLE = range(3)
"""Where an item's attributes come from. The later origin wins, and then the later time."""


class CatalogueSources(NamedTuple):
    table: StoredSide | None
    """The items' side table."""
    earlier: StoredSide | None
    """The catalogue of the run before an update."""


def catalogue_spec(plan: JoinPlan) -> SideSpec:
    assert plan.job.retrieval
    item = plan.job.retrieval.item
    tower = plan.job.retrieval.item_tower(plan.reader.encoder.fields)
    columns = dict.fromkeys([item, *(column for field in tower for column in field.raw_columns)])
    return SideSpec(
        key=item, columns=[*columns], max_length=None, latest=None, checksums=[], is_catalogue=True
    )


def gather_catalogue(
    plan: JoinPlan, folder: SideFolder, number: int, sources: CatalogueSources, task: PartTask
) -> PartResult:
    """With a side table, an earlier item stays only if it is still listed or has new events."""
    spec = catalogue_spec(plan)
    of_log = ", ".join(f"{plan.columns[name]} AS c{i}" for i, name in enumerate(spec.columns))
    origins = [
        f"""
        SELECT {_LOG} AS origin, {plan.keys[spec.key]} AS key, time, row, {of_log},
            {IS_TRAINING}::INT AS events, 0.0::DOUBLE AS earlier_popularity
        FROM log
        """
    ]
    with database() as sql:
        sql.load("log", task.tables())
        if sources.table:
            sql.load("listed", [_rows_of(sources.table, spec, task)])
            origins.append(f"SELECT {_TABLE} AS origin, 0 AS row, * FROM listed")
        if sources.earlier:
            sql.load("earlier", [_rows_of(sources.earlier, spec, task)])
            origins.append(f"SELECT {_EARLIER} AS origin, 0 AS row, * FROM earlier")
        newest = (f"arg_max(c{i}, (origin, time, row)) AS c{i}" for i in range(len(spec.columns)))
        items = sql.table(
            f"""
            SELECT key, '-infinity'::DOUBLE AS time, {", ".join(newest)},
                coalesce(sum(events), 0)::DOUBLE AS events,
                coalesce(sum(events), 0) + {_KEPT_POPULARITY} * coalesce(sum(earlier_popularity), 0)
                    AS popularity
            FROM ({" UNION ALL BY NAME ".join(origins)})
            GROUP BY key HAVING max(origin) >= {_LOG if sources.table else _EARLIER} ORDER BY key
            """
        )
    checksum = folder.write_part(number, task.part, items)
    return task.written(task.tables()).model_copy(update={"checksum": checksum})


def _rows_of(source: StoredSide, catalogue: SideSpec, task: PartTask) -> pa.Table:
    """With the catalogue's names for the columns that both have."""
    rows = source.folder.rows(source.number, source.spec, task.part, task.parts)
    columns = {"key": rows["key"], "time": rows["time"]}
    if source.spec.is_catalogue:
        columns["earlier_popularity"] = rows["popularity"]
    for i, name in enumerate(catalogue.columns):
        if name in source.spec.columns:
            columns[f"c{i}"] = rows[f"c{source.spec.columns.index(name)}"]
    return pa.table(columns)

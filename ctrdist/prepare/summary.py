"""The summary that `prepare` prints."""

from collections.abc import Mapping

from ctrdist.config.tasks import OBJECTIVES
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.shards import AS_BEFORE, Prepared, PreparedSplit

_COLUMNS = {
    "kind": "",
    "values": ",",
    "table_rows": ",",
    "missing": ".1%",
    "unseen": ".1%",
    "collisions": ".1%",
    "cut_rows": ",",
    "mean_length": ".1f",
}
"""The keys of a `FieldSummary` that the table shows, each with its format."""


def describe(prepared: Prepared) -> str:
    lines = [f"Prepared data: {prepared.uri}"]
    for name, split in prepared.splits.items():
        if name not in AS_BEFORE:
            records = sum(split.shards.values())
            kind = "windows" if prepared.task == "retrieval" else "groups"
            groups = f" in {records:,} {kind}" if records < split.rows else ""
            lines.append(f"  {name:<5} {split.rows:>14,} rows{groups}, {_labels(prepared, split)}")
    for key, count in prepared.unmatched.items():
        if count:
            lines.append(
                f"  {count:,} rows have no row in data.join.{key}; its columns are missing"
            )
    if prepared.bad_rows:
        file = PreparedFolder(prepared.uri).bad_rows
        lines.append(f"  {prepared.bad_rows:,} bad rows are listed in {file}")
    for column, uri in prepared.absent.items():
        lines.append(
            f"  Some files lack the column {column!r}, such as {uri}; it counts as missing"
        )
    return "\n".join([*lines, "", aligned(_field_table(_shown_fields(prepared)))])


def _shown_fields(prepared: Prepared) -> Mapping[str, Mapping[str, object]]:
    """Only a window's last row has its history, so means over all rows would mislead."""
    train = prepared.splits["train"]
    if prepared.task != "retrieval" or sum(train.shards.values()) == train.rows:
        return prepared.fields
    hidden = {"missing": None, "mean_length": None}
    return {
        name: {**summary, **hidden} if summary["kind"] == "sequence" else summary
        for name, summary in prepared.fields.items()
    }


def _field_table(fields: Mapping[str, Mapping[str, object]]) -> list[list[str]]:
    keys = [key for key in _COLUMNS if any(key in summary for summary in fields.values())]
    rows = [["field", *(key.replace("_", " ") for key in keys)]]
    for name, summary in fields.items():
        rows.append([name, *(_cell(key, summary.get(key)) for key in keys)])
    return rows


def _cell(key: str, value: object) -> str:
    return "" if value is None else format(value, _COLUMNS[key])


def _labels(prepared: Prepared, split: PreparedSplit) -> str:
    if not prepared.tasks:
        return _mean_label(prepared.task, split.label_mean)
    means = zip(prepared.tasks.items(), split.label_means, strict=True)
    return ", ".join(f"{name}: {_mean_label(kind, mean)}" for (name, kind), mean in means)


def _mean_label(kind: str, mean: float | None) -> str:
    if mean is None:
        return "no labels"
    return OBJECTIVES[kind]().describe_mean(mean)


def aligned(rows: list[list[str]]) -> str:
    """A table for a terminal: the first column to the left, the others to the right."""
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for name, *values in rows:
        cells = [name.ljust(name_width), *map(str.rjust, values, widths)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)

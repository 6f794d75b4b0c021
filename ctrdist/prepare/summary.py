"""The summary that `prepare` prints: counts for each piece, their sum, and the table."""

from ctrdist.config.tasks import OBJECTIVES
from ctrdist.prepare.shards import AS_BEFORE, Prepared


def describe(prepared: Prepared) -> str:
    lines = [f"Prepared data: {prepared.uri}"]
    tasks = {f"{task}: ": kind for task, kind in prepared.tasks.items()} or {"": prepared.task}
    for name, split in prepared.splits.items():
        if name in AS_BEFORE:
            continue
        means = zip(tasks.items(), split.label_means, strict=True)
        labels = ", ".join(task + _mean_label(kind, mean) for (task, kind), mean in means)
        lines.append(f"  {name:<5} {split.rows:>14,} rows, {labels}")
    if prepared.bad_rows:
        lines.append(
            f"  {prepared.bad_rows:,} bad rows are listed in {prepared.uri}/bad_rows.jsonl"
        )
    for column, uri in prepared.absent.items():
        lines.append(
            f"  Some files lack the column {column!r}, such as {uri}; it counts as missing"
        )
    formats = {"kind": "", "values": ",", "table_rows": ",", "missing": ".1%", "unseen": ".1%"}
    formats |= {"collisions": ".1%", "cut_rows": ",", "mean_length": ".1f"}
    shown = [key for key in formats if any(key in facts for facts in prepared.fields.values())]
    rows = [["field", *(key.replace("_", " ") for key in shown)]]
    for name, facts in prepared.fields.items():
        rows.append(
            [name, *("" if facts.get(k) is None else format(facts[k], formats[k]) for k in shown)]
        )
    return "\n".join([*lines, "", aligned(rows)])


def _mean_label(kind: str, mean: float | None) -> str:
    if mean is None:
        return "no labels"
    return OBJECTIVES[kind]().describe_mean(mean)


def aligned(rows: list[list[str]]) -> str:
    """A table for a terminal: the first column to the left, the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)
    return "\n".join(line.rstrip() for line in lines)

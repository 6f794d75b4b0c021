"""What the commands print of their results."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ctrdist.metrics.reports import Report

if TYPE_CHECKING:
    from ctrdist.prepare.shards import Prepared
    from ctrdist.tables.plan import Plan

_NOTABLE_WAIT_SHARE = 0.1
_NOTABLE_WAIT_SECONDS = 2


def nothing(result: None) -> str:
    return ""


def doubts(guesses: list[str]) -> str:
    return "\n".join(f"Unsure: {guess}" for guess in guesses)


def lines(texts: Sequence[str]) -> str:
    return "\n".join(texts)


def as_json(report: Report) -> str:
    return json.dumps(report, indent=1)


def file_count(files: Sequence[str]) -> str:
    return f"Wrote {len(files)} file(s)."


def size(byte_count: int) -> str:
    return f"Wrote {byte_count / 1e6:,.2f} MB."


def scored(rows: int) -> str:
    return f"Scored {rows:,} rows."


def line_count(count: int) -> str:
    return f"Wrote {count:,} lines."


def prepared(data: "Prepared") -> str:
    from ctrdist.prepare.summary import describe

    return describe(data)


def plan(placement: "Plan") -> str:
    from ctrdist.launch.planning import describe

    return describe(placement)


def explanation(report: Report) -> str:
    """A column for each row, and a line for each field."""
    from ctrdist.analysis.explanation import fields_by_size, row_name
    from ctrdist.prepare.summary import aligned

    rows = report["rows"]
    table = [
        ["", *(repr(row_name(row))[1:-1] for row in rows)],  # without control characters
        ["score", *(f"{row['score']:.4f}" for row in rows)],
        ["logit", *(f"{report['baseline'] + sum(row['parts'].values()):+.3f}" for row in rows)],
        ["  baseline", *(f"{report['baseline']:+.3f}" for _ in rows)],
    ]
    for field in fields_by_size(report):
        table.append([f"  {field}", *(f"{row['parts'][field]:+.3f}" for row in rows)])
    return aligned(table)


def metrics(report: Report) -> str:
    """One task's headline metrics that have a direction."""
    from ctrdist.objectives.objective import named_metric

    figures = []
    for name, value in report.items():
        metric = named_metric(name)
        if metric is None or not metric.is_headline or metric.higher_is_better is None:
            continue
        if value is None:
            figures.append(f"{metric.title} undefined ({report.get('undefined', {}).get(name)})")
        else:
            figures.append(f"{metric.title} {value:.4f}")
    return f"{', '.join(figures)} on {report['rows']:,} rows"


def training(result: Mapping[str, Any]) -> str:
    """From `result.json`."""
    texts = [f"Trained {result['rows_trained']:,} rows in {result['steps']:,} steps."]
    if result["rows_skipped"]:
        texts.append(f"Skipped {result['rows_skipped']:,} rows of batches that were not finite.")
    if result["rows_per_second"]:
        texts += _speed(result["rows_per_second"], result["seconds"])
    for table, ids in result.get("ids", {}).items():
        if ids["gained"] or ids["lost"]:
            texts.append(
                f"{table}: {ids['gained']:,} ids gained and {ids['lost']:,} lost, "
                f"of now {ids['held']:,}"
            )
    for split in ("before", "valid", "test"):
        report = result.get(split)
        if report and "tasks" in report:
            texts += [f"{split}, {name}: {metrics(task)}" for name, task in report["tasks"].items()]
        elif report:
            texts.append(f"{split}: {metrics(report)}")
        if report and "popular" in report:
            texts.append(f"{split}, the most popular items: {metrics(report['popular'])}")
    return lines(texts)


def _speed(rows_per_second: float, seconds: Mapping[str, float]) -> list[str]:
    total = sum(seconds.values())
    longest_first = sorted(seconds, key=lambda phase: -seconds[phase])
    shares = ", ".join(f"{phase} {seconds[phase] / total:.0%}" for phase in longest_first)
    texts = [f"{rows_per_second:,.0f} rows/s. Time: {shares}."]
    if seconds.get("data", 0) > max(_NOTABLE_WAIT_SHARE * total, _NOTABLE_WAIT_SECONDS):
        texts.append("The workers waited for data; raise resources.readers_per_worker.")
    return texts


def trials(records: Sequence[Mapping[str, Any]]) -> str:
    texts = []
    for record in records:
        values = " ".join(f"{key}={json.dumps(value)}" for key, value in record["values"].items())
        texts.append(f"trial {record['trial']}: {record['outcome']}; {values}")
    return lines(texts)

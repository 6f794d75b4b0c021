"""The report's tables. Each function gives HTML, which is empty if there is nothing to show."""

import html
import json
from collections.abc import Sequence

from ctrdist.analysis.markup import TableRow, table
from ctrdist.analysis.runs import SPLIT_TITLES, Run, row_sets
from ctrdist.config.keys import differing_keys
from ctrdist.config.load import flatten, resolved_tree
from ctrdist.metrics.ranking import metrics_with

_NOTE_ON_INTERVALS = (
    '<p class="note">± gives a 95% interval. Two runs can clearly differ though their '
    "intervals overlap: a paired test, as above, takes out the noise that they share.</p>"
)


def results(runs: Sequence[Run]) -> str:
    sets = {split: row_sets(runs, split) for split in SPLIT_TITLES}
    rows = []
    for run in runs:
        row: TableRow = {"Run": run.name, "Model": run.job.model.head or run.job.model.name}
        for split, title in SPLIT_TITLES.items():
            row |= _metric_cells(run, split)
            rows_differ = len(set(sets[split].values())) > 1
            if rows_differ and run.name in sets[split]:
                row[f"{title} rows"] = f"set {sets[split][run.name]}"
        if "gauc" in run.evaluation:
            row["GAUC"] = run.evaluation["gauc"]["auc"]
        for name, value in run.evaluation.items():
            if metrics_with(name):
                row[f"Evaluated {run.job.all_tasks[0].objective.metric(name).title}"] = value
        unfinished = "stopped" if run.stopped_for else "not finished"
        row["Rows trained"] = run.result.get("rows_trained", unfinished)
        if run.result.get("rows_per_second"):
            row["Rows/s"] = round(run.result["rows_per_second"])
        rows.append(row)
    rows += [_popular_row(run) for run in runs if run.job.retrieval and run.result]
    return table(rows) + _NOTE_ON_INTERVALS


def _popular_row(run: Run) -> TableRow:
    row: TableRow = {"Run": run.name, "Model": "the most popular items"}
    for split, title in SPLIT_TITLES.items():
        values = run.metrics_on(split).get("popular", {})
        for metric in run.job.all_tasks[0].objective.metrics if values else ():
            row[f"{title} {metric.title}"] = values[metric.name]
    return row


def _metric_cells(run: Run, split: str) -> TableRow:
    """The deciding metric with its interval, and each headline metric that has a direction."""
    cells: TableRow = {}
    for number, shown in enumerate(run.tasks):
        values = shown.part_of(run.metrics_on(split))
        for metric in (*shown.task.objective.metrics, *run.job.ranking_metrics):
            if values.get(metric.name) is None:
                continue
            heading = f"{SPLIT_TITLES[split]} {shown.title_of(metric)}"
            if number == 0 and metric.name == run.job.metric:
                cells[heading] = run.value_text(split)
            elif metric.is_headline and metric.higher_is_better is not None:
                cells[heading] = values[metric.name]
    return cells


def findings(runs: Sequence[Run]) -> str:
    """Those of every run in the runs' chains, each once."""
    records = {record.run: record for run in runs for record in run.updates}
    rows: list[TableRow] = []
    for run_dir, record in records.items():
        outcome = "accepted" if record.accepted else "stopped"
        for finding in record.findings:
            rows.append({"Run": run_dir, "Outcome": outcome, "Finding": finding})
    return table(rows)


def differences(runs: Sequence[Run]) -> str:
    if len(runs) < 2:
        return ""
    jobs = {run.name: flatten(resolved_tree(run.job)) for run in runs}
    rows = []
    for key in differing_keys(*(run.job for run in runs)):
        if key == "run_dir":
            continue
        row: TableRow = {"Job key": key}
        for name, values in jobs.items():
            row[name] = json.dumps(values.get(key), ensure_ascii=False)
        rows.append(row)
    return table(rows)


def placement(run: Run) -> str:
    rows: list[TableRow] = [
        {
            "Table": placed["table"],
            "Rows": placed["rows"],
            "Width": placed["width"],
            "Sharding": placed["sharding"],
            "Kernel": placed["kernel"],
            "Ranks": ", ".join(str(rank) for rank, _ in placed["shards"]),
            "MB": sum(size for _, size in placed["shards"]) / 1e6,
        }
        for placed in run.result.get("tables", [])
    ]
    if not rows:
        return ""
    return f"<details><summary>{html.escape(run.name)}</summary>{table(rows)}</details>"

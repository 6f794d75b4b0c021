"""The report's charts. Each function gives HTML, which is empty if there is nothing to show."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ctrdist.analysis.explanation import fields_by_size, row_name
from ctrdist.analysis.markup import Series, chart
from ctrdist.analysis.runs import SPLIT_TITLES, Run
from ctrdist.config.load import flatten

_MAX_POINTS = 2000
_EXPLAINED_ROWS = 5
_EXPLAINED_FIELDS = 12
_SPECIAL_SLICES = {None: "(others)", "": "(missing)"}


class _Curve(NamedTuple):
    key: str
    """Its key in `curves.json`."""
    title: str
    x: str
    y: str


_CURVES = (
    _Curve("roc", "ROC curve", "False positive rate", "True positive rate"),
    _Curve("calibration", "Calibration", "Mean score", "Rate of positives"),
)


def updates(runs: Sequence[Run]) -> str:
    """Draws each chain once, from its newest run."""
    earlier = {record.run for run in runs for record in run.updates[:-1]}
    newest = [run for run in runs if run.updates and run.updates[-1].run not in earlier]
    return "".join(_chain(run) for run in newest)


def _chain(run: Run) -> str:
    records = [record for record in run.updates if record.before]
    reports = [record.before for record in run.updates if record.before]
    numbers = range(1, len(records) + 1)
    by_metric: dict[str, dict[str, Series]] = defaultdict(dict)
    for shown in run.tasks:
        values = [shown.part_of(report).get(shown.metric.name) for report in reports]
        by_metric[shown.metric.title][shown.title_of(shown.metric)] = Series(numbers, values)
    charts = []
    for metric, series in by_metric.items():
        title = f"{metric} on new rows before training on them, up to {run.name}"
        charts.append(chart(title, "Update", metric, series))

    gained = [sum(table.gained for table in record.ids.values()) for record in records]
    lost = [sum(table.lost for table in record.ids.values()) for record in records]
    changes = {"gained": Series(numbers, gained), "lost": Series(numbers, lost)}
    title = "Ids gained and lost, over all vocabularies"
    charts.append(chart(title, "Update", "Ids", changes, bars=True))
    return "".join(charts)


def learning(runs: Sequence[Run]) -> str:
    """The training loss, and each task's validation metric."""
    by_key = {}
    for run in runs:
        first, *later = run.tasks
        title = f"Validation {first.metric.title}"
        by_key[f"valid.{first.metric.name}"] = (title, first.metric)
        for shown in later:
            title = f"Validation {shown.metric.title} of {shown.name}"
            by_key[f"valid.tasks.{shown.name}.{shown.metric.name}"] = (title, shown.metric)
    charts = [chart("Training loss", "Rows trained", "Loss", _logged(runs, "loss"))]
    for key, (title, metric) in by_key.items():
        charts.append(chart(title, "Rows trained", metric.title, _logged(runs, key)))
    return "".join(charts)


def curves(runs: Sequence[Run]) -> str:
    split = "test" if all(run.curves_on("test") for run in runs) else "valid"
    charts = []
    for curve in _CURVES:
        # Every run has a series in every chart, so that it keeps its colour.
        by_task: dict[str | None, dict[str, Series]] = defaultdict(
            lambda: {run.name: Series() for run in runs}
        )
        for run in runs:
            for shown in run.tasks:
                points = shown.part_of(run.curves_on(split)).get(curve.key)
                if points:
                    by_task[shown.name][run.name] = Series(*points)
        for task_name, series in by_task.items():
            subject = f"{curve.title} of {task_name}" if task_name else curve.title
            title = f"{subject} on the {SPLIT_TITLES[split].lower()} rows"
            charts.append(chart(title, curve.x, curve.y, series, diagonal=True))
    return "".join(charts)


def slices(runs: Sequence[Run]) -> str:
    metric = runs[0].job.deciding_metric
    columns = [column for run in runs for column in run.evaluation.get("slices", {})]
    charts = []
    for column in dict.fromkeys(columns):
        series = {}
        for run in runs:
            parts = run.evaluation.get("slices", {}).get(column, [])
            names = [_SPECIAL_SLICES.get(part["value"], part["value"]) for part in parts]
            series[run.name] = Series(names, [part.get(metric.name) for part in parts])
        charts.append(chart(f"{metric.title} by {column}", column, metric.title, series, bars=True))
    return "".join(charts)


def importance(runs: Sequence[Run]) -> str:
    metric = runs[0].job.deciding_metric
    series = {}
    for run in runs:
        worsening = {
            field: figures[metric.name]
            for field, figures in run.evaluation.get("importance", {}).items()
            if metric.name in figures
        }
        fields = sorted(worsening, key=lambda field: -worsening[field])
        series[run.name] = Series(fields, [worsening[field] for field in fields])
    y = f"Worsening of {metric.title}"
    return chart("Importance of each field", "Shuffled field", y, series, bars=True)


def explanation(run: Run) -> str:
    """Of the rows that `ctrdist explain` was last given."""
    if not run.explanation:
        return ""
    fields = fields_by_size(run.explanation)[:_EXPLAINED_FIELDS]
    series = {
        f"{rank}. {row_name(row)}": Series(fields, [row["parts"][field] for field in fields])
        for rank, row in enumerate(run.explanation["rows"][:_EXPLAINED_ROWS], 1)
    }
    title = f"{run.name}: each field's part of the logit, from {run.explanation['baseline']:.2f}"
    return chart(title, "Field", "Part of the logit", series, bars=True)


def speed(runs: Sequence[Run]) -> str:
    rates = _logged(runs, "rows_per_second")
    phases = {}
    for run in runs:
        seconds = run.result.get("seconds", {})
        phases[run.name] = Series(list(seconds), list(seconds.values()))
    throughput = chart("Throughput", "Rows trained", "Rows per second", rates)
    return throughput + chart("Where the time went", "Phase", "Seconds", phases, bars=True)


def _logged(runs: Sequence[Run], key: str) -> dict[str, Series]:
    """Each run's values of a dotted key of `metrics.jsonl`, by the rows trained."""
    series = {}
    for run in runs:
        lines = [line for line in map(flatten, run.lines) if line.get(key) is not None]
        stride = 1 + len(lines) // _MAX_POINTS
        lines = lines[::stride]
        series[run.name] = Series([line["rows"] for line in lines], [line[key] for line in lines])
    return series

"""`ctrdist report`: one HTML page that compares runs. It embeds Plotly, so it works offline."""

import html
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib import resources
from string import Template
from typing import Any

import plotly.graph_objects as go
import yaml
from plotly.colors import qualitative
from plotly.offline import get_plotlyjs

from ctrdist import storage
from ctrdist.analysis.history import read_lines, read_updates
from ctrdist.config.job import Job
from ctrdist.config.load import check_job, differing_keys, flatten
from ctrdist.errors import JobError

_MAX_POINTS = 2000
Series = tuple[Sequence[Any], Sequence[Any]]


@dataclass(frozen=True)
class Run:
    name: str
    job: Job
    lines: list[dict[str, Any]]
    result: dict[str, Any]
    curves: dict[str, Any]
    """The ROC and calibration curves of the test split, or else of the validation split."""
    evaluation: dict[str, Any]
    updates: list[dict[str, Any]]


def is_page(source: storage.Source) -> bool:
    return b"<title>ctrdist report</title>" in source.read_at(2**10, 0)


def page(run_dirs: Sequence[str]) -> str:
    shared = os.path.commonpath([os.path.dirname(uri) for uri in run_dirs]).count("/")
    runs = [_read(uri, uri.replace("://", ":/").split("/", shared + 1)[-1]) for uri in run_dirs]
    sections = {
        "Results": [_results(runs)],
        "Updates": _updates(runs),
        "Learning": _learning(runs),
        "Ranking and calibration": _curves(runs),
        "Slices": _slices(runs),
        "Importance of the fields": _importance(runs),
        "Throughput": _throughput(runs),
        "Job keys that differ": [_differences(runs)] * (len(runs) > 1),
        "Placement of the tables": map(_placement, runs),
    }
    body = "".join(
        f"<h2>{title}</h2><section>{content}</section>"
        for title, parts in sections.items()
        if (content := "".join(parts))
    )
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return Template(template).substitute(plotly=get_plotlyjs(), body=body)


def _read(uri: str, name: str) -> Run:
    if not storage.exists(f"{uri}/job.yaml"):
        raise JobError(f"{uri} is no run: it has no job.yaml")
    file = next(filter(storage.exists, (f"{uri}/job.used.yaml", f"{uri}/job.yaml")))
    job = check_job(yaml.safe_load(storage.read(file)), file)
    result, curves, evaluation = (
        storage.read_json(f"{uri}/{file}.json") or {} for file in ("result", "curves", "evaluation")
    )
    curves = curves.get("test") or curves.get("valid") or {}
    return Run(name, job, read_lines(uri), result, curves, evaluation, read_updates(uri))


def _results(runs: Sequence[Run]) -> str:
    def facts(run: Run) -> dict[str, Any]:
        found = {"model": run.job.model.head or run.job.model.name}
        found |= {"rows trained": run.result.get("rows_trained", "not finished")}
        for split in ("valid", "test"):
            for task, metrics in _named_tasks(run.result.get(split) or {}).items():
                shown = (name for name in ("auc", "logloss", "rmse", "mae") if name in metrics)
                found |= {f"{split} {task}{name}": metrics[name] for name in shown}
        found |= {"GAUC": run.evaluation["gauc"]["auc"]} if "gauc" in run.evaluation else {}
        speed = run.result.get("rows_per_second")
        return found | ({"rows/s": round(speed)} if speed else {})

    return _table({"run": run.name, **facts(run)} for run in runs)


def _named_tasks(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each task's part, by the words that its titles begin with."""
    return {f"{name} ": own for name, own in report.get("tasks", {}).items()} or {"": report}


def _updates(runs: Sequence[Run]) -> Iterator[str]:
    def over_chain(key: str) -> list[Series]:
        values = [[flatten(own).get(key) for own in run.updates[1:]] for run in runs]
        return [(range(1, len(own) + 1), own) for own in values]

    metric = runs[0].job.metric
    yield _chart(f"{metric} before training", "update", runs, over_chain(f"before.{metric}"))


def _learning(runs: Sequence[Run]) -> Iterator[str]:
    yield _chart("Training loss", "rows", runs, [_logged(run, "loss") for run in runs])
    keys = {run.job.metric: run.job.metric for run in runs}
    for later in (objective for run in runs for objective in run.job.objectives[1:]):
        metric = "auc" if later.binary else "rmse"
        keys[f"{later.name} {metric}"] = f"tasks.{later.name}.{metric}"
    for title, key in keys.items():
        series = [_logged(run, f"valid.{key}") for run in runs]
        yield _chart(f"Validation {title}", "rows", runs, series)


def _curves(runs: Sequence[Run]) -> Iterator[str]:
    for key, title, x in (
        ("roc", "ROC: true positive rate", "false positive rate"),
        ("calibration", "Calibration: rate of clicks", "mean score"),
    ):
        curves = [_named_tasks(run.curves) for run in runs]
        for task in dict.fromkeys(task for own in curves for task in own):
            series = [own.get(task, {}).get(key, ([], [])) for own in curves]
            yield _chart(task + title, x, runs, series, diagonal=True)


def _slices(runs: Sequence[Run]) -> Iterator[str]:
    for column in dict.fromkeys(c for run in runs for c in run.evaluation.get("slices", {})):
        series = []
        for run in runs:
            slices = run.evaluation.get("slices", {}).get(column, [])
            names = [
                {None: "(others)", "": "(missing)"}.get(s["value"], s["value"]) for s in slices
            ]
            series.append((names, [s[run.job.metric] for s in slices]))
        yield _chart(f"{runs[0].job.metric} by {column}", None, runs, series)


def _importance(runs: Sequence[Run]) -> Iterator[str]:
    series = []
    for run in runs:
        fields = run.evaluation.get("importance", {})
        worse = {name: found.get(run.job.metric, 0) for name, found in fields.items()}
        names = sorted(worse, key=worse.__getitem__, reverse=True)
        series.append((names, [worse[name] for name in names]))
    yield _chart(f"{runs[0].job.metric} lost when a field is shuffled", None, runs, series)


def _throughput(runs: Sequence[Run]) -> Iterator[str]:
    yield _chart("Rows a second", "rows", runs, [_logged(run, "rows_per_second") for run in runs])
    seconds = [run.result.get("seconds", {}) for run in runs]
    yield _chart("Seconds spent", None, runs, [(list(s), list(s.values())) for s in seconds])


def _differences(runs: Sequence[Run]) -> str:
    jobs = {run.name: flatten(run.job.model_dump(mode="json")) for run in runs}
    keys = [key for key in differing_keys(*(run.job for run in runs)) if key != "run_dir"]
    return _table(
        {"job key": key, **{n: json.dumps(j.get(key), ensure_ascii=False) for n, j in jobs.items()}}
        for key in keys
    )


def _placement(run: Run) -> str:
    table = _table(
        {key: table[key] for key in ("table", "rows", "width", "sharding", "kernel")}
        | {"ranks": ", ".join(str(rank) for rank, _ in table["shards"])}
        | {"MB": sum(size for _, size in table["shards"]) / 1e6}
        for table in run.result.get("tables", [])
    )
    return table and f"<details><summary>{html.escape(run.name)}</summary>{table}</details>"


def _logged(run: Run, key: str) -> Series:
    lines = [line for line in map(flatten, run.lines) if line.get(key) is not None]
    lines = lines[:: 1 + len(lines) // _MAX_POINTS]
    return [line["rows"] for line in lines], [line[key] for line in lines]


def _table(rows: Iterable[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        text = {float: "{:,.4f}", int: "{:,}"}.get(type(value), "{}").format(value)
        return html.escape("" if value is None else text)

    rows = list(rows)
    names = list(dict.fromkeys(name for row in rows for name in row))
    head = "".join(f"<th>{cell(name)}</th>" for name in names)
    body = "".join(f"<tr>{''.join(f'<td>{cell(r.get(n))}</td>' for n in names)}</tr>" for r in rows)
    return body and f"<table><tr>{head}</tr>{body}</table>"


def _chart(
    title: str, x: str | None, runs: Sequence[Run], series: Sequence[Series], diagonal: bool = False
) -> str:
    """A line chart over `x`, or bars if it is None. Plotly parses HTML tags, so text is escaped."""
    figure = go.Figure(layout={"template": "plotly_white", "showlegend": True})
    for number, (run, (xs, ys)) in enumerate(zip(runs, series, strict=True)):
        style = {"name": _text(run.name), "marker_color": qualitative.D3[number % 10], "y": ys}
        if xs and x:
            figure.add_scatter(x=xs, mode="lines" if len(xs) > 30 else "lines+markers", **style)
        elif xs:
            figure.add_bar(x=[_text(name) for name in xs], **style)
    if not figure.data:
        return ""
    if diagonal:
        figure.add_shape(type="line", x0=0, y0=0, x1=1, y1=1, line={"dash": "dot", "width": 1})
    figure.update_layout(title=_text(title), margin={"l": 50, "r": 20, "t": 50, "b": 50})
    figure.update_xaxes(title=x, type="linear" if x else "category")
    options = {"full_html": False, "include_plotlyjs": False, "default_height": "340px"}
    config = {"displaylogo": False, "showSendToCloud": False}
    return f"<figure>{figure.to_html(config=config, **options)}</figure>"


def _text(text: str) -> str:
    return html.escape(text, quote=False)

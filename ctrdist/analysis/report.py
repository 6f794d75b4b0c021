"""`ctrdist report`: one HTML page that compares runs. It embeds Plotly, so it works offline."""

import html
import json
import re
from collections.abc import Iterator, Sequence
from importlib import resources
from string import Template
from typing import Any

from plotly.offline import get_plotlyjs

from ctrdist import storage
from ctrdist.analysis.markup import Series, chart, table
from ctrdist.analysis.runs import Run, conclusion, read_runs, row_sets, with_interval
from ctrdist.analysis.wording import METRICS
from ctrdist.config.keys import differing_keys
from ctrdist.config.load import flatten

_MAX_POINTS = 2000
_SPLITS = {"valid": "Validation", "test": "Test"}


def is_page(source: storage.Source) -> bool:
    return b"<title>ctrdist report</title>" in source.read_at(2**10, 0)


def page(run_dirs: Sequence[str]) -> str:
    runs = read_runs(run_dirs)
    sections = {
        "Checks of the updates": _findings(runs),
        "Results": _results(runs),
        "Updates": _updates(runs),
        "Learning": _learning(runs),
        "Ranking and calibration": _curves(runs),
        "Slices and fields": [*_slices(runs), *_importance(runs)],
        "Speed": _speed(runs),
        "Job keys that differ": [_differences(runs)] * (len(runs) > 1),
        "Placement of the tables": map(_placement, runs),
    }
    body = "".join(
        f"<h2>{title}</h2><section>{content}</section>"
        for title, parts in sections.items()
        if (content := "".join(parts))
    )
    sentences = (re.sub("`(.*?)`", r"<code>\1</code>", html.escape(s)) for s in conclusion(runs))
    headline, details = next(sentences), "".join(f"<p>{text}</p>" for text in sentences)
    template = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    parts = {"plotly": get_plotlyjs(), "headline": headline, "details": details, "body": body}
    return Template(template).substitute(parts)


def _results(runs: Sequence[Run]) -> Iterator[str]:
    sets = {split: row_sets(runs, split) for split in _SPLITS}

    def facts(run: Run) -> dict[str, Any]:
        found: dict[str, Any] = {"Run": run.name, "Model": run.job.model.head or run.job.model.name}
        for split, title in _SPLITS.items():
            for number, (task, own) in enumerate(_named_tasks(run.result.get(split) or {}).items()):
                for name in (
                    m.name
                    for m in METRICS.values()
                    if own.get(m.name) is not None and (m.is_headline or m.name == run.job.metric)
                ):
                    main = number == 0 and name == run.job.metric
                    if METRICS[name].higher_is_better is not None:
                        found[f"{title} {task}{METRICS[name].title}"] = (
                            with_interval(run, split) if main else own[name]
                        )
            if len(set(sets[split].values())) > 1 and run.name in sets[split]:
                found[f"{title} rows"] = f"set {sets[split][run.name]}"
        found |= {"GAUC": run.evaluation["gauc"]["auc"]} if "gauc" in run.evaluation else {}
        speed = run.result.get("rows_per_second")
        unfinished = "stopped" if run.stopped_for else "not finished"
        found["Rows trained"] = run.result.get("rows_trained", unfinished)
        return found | ({"Rows/s": round(speed)} if speed else {})

    yield table(map(facts, runs))
    yield (
        '<p class="note">± gives a 95% interval. Two runs can clearly differ though their '
        "intervals overlap: a paired test, as above, takes out the noise that they share.</p>"
    )


def _named_tasks(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each task's part, by the words that its titles begin with."""
    return {f"{name} ": own for name, own in report.get("tasks", {}).items()} or {"": report}


def _findings(runs: Sequence[Run]) -> Iterator[str]:
    records = {record["run"]: record for run in runs for record in run.updates}
    yield table(
        {
            "Run": run,
            "Outcome": "accepted" if record.get("accepted") else "stopped",
            "Finding": text,
        }
        for run, record in records.items()
        for text in record.get("findings", ())
    )


def _updates(runs: Sequence[Run]) -> Iterator[str]:
    """Draws each chain once, from its newest run."""
    earlier = {record["run"] for run in runs for record in run.updates[:-1]}
    for run in (run for run in runs if run.updates and run.updates[-1]["run"] not in earlier):
        records, name = (
            [own for own in run.updates if "before" in own],
            METRICS[run.job.metric].title,
        )
        numbers, series = range(1, len(records) + 1), {}
        for task in dict.fromkeys(task for own in records for task in _named_tasks(own["before"])):
            values = [
                _named_tasks(own["before"]).get(task, {}).get(run.job.metric) for own in records
            ]
            series[task + name] = numbers, values
        yield chart(
            f"{name} on new rows before training on them, up to {run.name}", "Update", name, series
        )
        changes = {
            kind: (numbers, [sum(ids[kind] for ids in own["ids"].values()) for own in records])
            for kind in ("gained", "lost")
        }
        yield chart(
            "Ids gained and lost, over all vocabularies", "Update", "Ids", changes, bars=True
        )


def _learning(runs: Sequence[Run]) -> Iterator[str]:
    yield chart("Training loss", "Rows trained", "Loss", _logged(runs, "loss"))
    keys = {("", run.job.metric): run.job.metric for run in runs}
    for later in (objective for run in runs for objective in run.job.all_tasks[1:]):
        metric = later.objective.metrics[0].name
        keys[f" of {later.name}", metric] = f"tasks.{later.name}.{metric}"
    for (task, metric), key in keys.items():
        name = METRICS[metric].title
        yield chart(f"Validation {name}{task}", "Rows trained", name, _logged(runs, f"valid.{key}"))


def _curves(runs: Sequence[Run]) -> Iterator[str]:
    split = "test" if all(run.curves.get("test") for run in runs) else "valid"
    curves = {run.name: _named_tasks(run.curves.get(split) or {}) for run in runs}
    for key, title, x, y in (
        ("roc", "ROC curve", "False positive rate", "True positive rate"),
        ("calibration", "Calibration", "Mean score", "Rate of positives"),
    ):
        for task in dict.fromkeys(task for own in curves.values() for task in own):
            series = {name: own.get(task, {}).get(key, ([], [])) for name, own in curves.items()}
            rows = f"{task}on the {_SPLITS[split].lower()} rows"
            yield chart(f"{title}{' of' * bool(task)} {rows}", x, y, series, diagonal=True)


def _slices(runs: Sequence[Run]) -> Iterator[str]:
    metric, special = runs[0].job.metric, {None: "(others)", "": "(missing)"}
    for column in dict.fromkeys(c for run in runs for c in run.evaluation.get("slices", {})):
        series = {}
        for run in runs:
            slices = run.evaluation.get("slices", {}).get(column, [])
            names = [special.get(own["value"], own["value"]) for own in slices]
            series[run.name] = names, [own.get(metric) for own in slices]
        yield chart(
            f"{METRICS[metric].title} by {column}", column, METRICS[metric].title, series, bars=True
        )


def _importance(runs: Sequence[Run]) -> Iterator[str]:
    metric, series = runs[0].job.metric, {}
    for run in runs:
        fields = run.evaluation.get("importance", {})
        worse = {name: found.get(metric, 0) for name, found in fields.items()}
        names = sorted(worse, key=worse.__getitem__, reverse=True)
        series[run.name] = names, [worse[name] for name in names]
    yield chart(
        "Importance of each field",
        "Shuffled field",
        f"Worsening of {METRICS[metric].title}",
        series,
        bars=True,
    )


def _speed(runs: Sequence[Run]) -> Iterator[str]:
    yield chart("Throughput", "Rows trained", "Rows per second", _logged(runs, "rows_per_second"))
    seconds = {run.name: run.result.get("seconds", {}) for run in runs}
    series = {name: (list(own), list(own.values())) for name, own in seconds.items()}
    yield chart("Where the time went", "Phase", "Seconds", series, bars=True)


def _differences(runs: Sequence[Run]) -> str:
    jobs = {run.name: flatten(run.job.model_dump(mode="json")) for run in runs}
    keys = [key for key in differing_keys(*(run.job for run in runs)) if key != "run_dir"]
    return table(
        {"Job key": key, **{n: json.dumps(j.get(key), ensure_ascii=False) for n, j in jobs.items()}}
        for key in keys
    )


def _placement(run: Run) -> str:
    placed = table(
        {key.capitalize(): own[key] for key in ("table", "rows", "width", "sharding", "kernel")}
        | {"Ranks": ", ".join(str(rank) for rank, _ in own["shards"])}
        | {"MB": sum(size for _, size in own["shards"]) / 1e6}
        for own in run.result.get("tables", [])
    )
    return placed and f"<details><summary>{html.escape(run.name)}</summary>{placed}</details>"


def _logged(runs: Sequence[Run], key: str) -> dict[str, Series]:
    found: dict[str, Series] = {}
    for run in runs:
        lines = [line for line in map(flatten, run.lines) if line.get(key) is not None]
        lines = lines[:: 1 + len(lines) // _MAX_POINTS]
        found[run.name] = [line["rows"] for line in lines], [line[key] for line in lines]
    return found

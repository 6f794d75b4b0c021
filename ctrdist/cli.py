"""Arguments and printing. Each command calls the function of its name in `ctrdist.api`."""

import argparse
import inspect
import json
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ctrdist import __version__, api
from ctrdist.base.console import log
from ctrdist.base.process import reuse_freed_memory
from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError

_HELP = {
    "job": "a job file, as `ctrdist init` writes one",
    "overrides": "overrides a job key, as in train.epochs=2",
    "data": "files, folders, globs or URIs of raw rows",
    "run": "a run folder, or the folder of one checkpoint",
    "evaluate run": "a run folder or a bundle",
    "a": "the baseline: a run folder or a bundle",
    "b": "the candidate: a run folder or a bundle",
    "runs": "the run folders to compare",
    "export bundle": "the folder to write",
    "bundle": "a folder that `ctrdist export` wrote",
    "out": "a new folder to write into",
    "predict out": "the .csv or .parquet file to write",
    "new_run": "the run folder to write",
    "delta": "a folder that `ctrdist export --since` wrote",
    "patch bundle": "the bundle that the delta was made from",
    "name": "the job's id, which `ctrdist submit` printed",
}


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    function, show = options.pop("function"), options.pop("show")
    leading = _leading(options) if "overrides" in options else []
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if text := show(function(*leading, **options)):
            print(text)
    except (JobError, RunError, OSError) as error:
        log(f"ctrdist: {error}")
        return 2 if isinstance(error, JobError) else 1
    except KeyboardInterrupt:
        log("ctrdist: interrupted")
        return 1
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def run() -> int:
    """The `ctrdist` entry point. Unlike `main`, it may change the process for good."""
    if sys.platform == "linux":
        reuse_freed_memory()
    return main()


def _leading(options: dict[str, Any]) -> list[Any]:
    """Takes out the arguments that must be passed by position: those up to `*overrides`."""
    if "job" in options:
        return [options.pop("job"), *options.pop("overrides")]
    # DATA may be several words, so argparse can't tell where NEW_RUN ends and the overrides begin.
    words = [*options.pop("data"), options.pop("new_run"), *options.pop("overrides")]
    overrides: list[str] = []
    sections = "|".join(Job.model_fields)
    while len(words) > 2 and re.match(rf"({sections})(\.[^=/]*)?=|\w+\.[\w.]+=", words[-1]):
        overrides.insert(0, words.pop())
    return [options.pop("run"), words[:-1], words[-1], *overrides]


def _parse(arguments: Sequence[str] | None) -> dict[str, Any]:
    parser = _parser()
    known, rest = parser.parse_known_args(arguments)
    if rest and "overrides" in known and not any(word.startswith("-") for word in rest):
        known.overrides += rest  # argparse takes no positional arguments after an option
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return vars(known)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ctrdist", description="Trains click-through-rate models.")
    parser.add_argument("--version", action="version", version=f"ctrdist {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(function: Callable[..., Any], show: Callable[[Any], Any], *names: str) -> Any:
        """Adds a subcommand and returns its `add_argument`. Omitted options keep API defaults."""
        summary = str(function.__doc__).splitlines()[0].partition(" Returns")[0]
        sub = commands.add_parser(
            function.__name__, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        sub.set_defaults(function=function, show=show)
        for name in names:
            several = "+" if name in ("data", "runs") else None
            metavar, text = name.upper().removesuffix("S"), _HELP.get(f"{function.__name__} {name}")
            sub.add_argument(name, metavar=metavar, nargs=several, help=text or _HELP[name])
        if "overrides" in inspect.signature(function).parameters:
            sub.add_argument(
                "overrides", metavar="key=value", nargs="*", default=[], help=_HELP["overrides"]
            )
        if "overwrite" in inspect.signature(function).parameters:
            sub.add_argument(
                "--overwrite", action="store_true", help="replace an earlier output of ctrdist"
            )
        return sub.add_argument

    command(api.demo, _metrics)
    add = command(api.synth, lambda files: f"Wrote {len(files)} file(s).", "out")
    add("--rows", type=int, required=True, help="the number of rows to write")
    add("--seed", type=int, help="seeds the rows; all seeds share one true model (default: 0)")
    add = command(api.init, lambda doubts: "\n".join(f"Unsure: {d}" for d in doubts), "data")
    add(
        "--label",
        metavar="COLUMN",
        action="append",
        help="the label column: a name, or a position from 0 (-1 is the last); repeat it for tasks",
    )
    add("--positive", metavar="VALUE", help="the label value that means a click")
    add("-o", "--output", metavar="JOB", required=True, help="the job file to write")
    command(api.recipes, "\n".join, "out")
    command(api.prepare, _prepared, "job")
    command(api.train, _result, "job")
    add = command(api.update, _result, "run", "data", "new_run")
    add("--accept", action="store_true", help="take a day that the checks would stop")
    add("--address", metavar="URL", help="submit it to this Ray dashboard: http://HOST:8265")

    add = command(api.evaluate, lambda found: json.dumps(found, indent=1), "run", "data")
    add("--group-by", metavar="COLUMN", help="add the mean AUC within this column's groups (GAUC)")
    add(
        "--slice",
        dest="slices",
        metavar="COLUMN",
        action="append",
        help="add metrics for each value of this column; may be repeated",
    )
    add("--importance", action="store_true", help="add each field's permutation importance")
    add = command(api.compare, lambda found: json.dumps(found, indent=1), "a", "b", "data")
    add("--group-by", metavar="COLUMN", help="treat this column's groups as the independent units")
    add("--fail-if-worse", action="store_true", help="exit with 2 if B is clearly worse")

    add = command(api.export, _size, "run", "bundle")
    add(
        "--dtype",
        choices=["fp32", "fp16", "int8"],
        help="the data type of the embedding tables (default: fp32)",
    )
    add("--onnx", action="store_true", help="also write onnx/model.onnx")
    add("--since", metavar="BUNDLE", help="write only what differs from this bundle, as a delta")
    add(
        "--calibrate",
        metavar="DATA",
        action="append",
        help="correct the scores to match the labels of these held-out rows; may be repeated",
    )

    command(api.patch, _size, "bundle", "delta", "out")
    add = command(api.predict, lambda rows: f"Scored {rows:,} rows.", "bundle", "data", "out")
    add(
        "--keep",
        metavar="COLUMN",
        action="append",
        help="copy this input column to the output; may be repeated",
    )
    add("--address", help="run on Ray: local, auto or host:port")
    add = command(api.serve, lambda _: None, "bundle")
    add("--host", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, help="0 picks a free one (default: 8000)")
    add("--name", help="the model's name in the /v2 routes (default: ctrdist)")

    add = command(api.plan, _plan, "job")
    add("--nodes", type=int, required=True, help="the number of training machines")
    add(
        "--gpus-per-node",
        type=int,
        required=True,
        help="GPUs on each node; 0 plans for one CPU worker per node",
    )
    add("--gpu-memory", type=float, metavar="GB", help="the memory of one GPU (default: 80)")
    add("--host-memory", type=float, metavar="GB", help="the memory of one node (default: 1000)")
    dashboard = {"metavar": "URL", "required": True, "help": "Ray's dashboard: http://HOST:8265"}
    add = command(api.submit, str, "job")
    add("--address", **dashboard)
    add("--no-wait", dest="wait", action="store_false", help="print the job's id and return")
    for function in (api.status, api.follow, api.stop):
        command(function, lambda text: text, "name")("--address", **dashboard)
    command(api.tune, _trials, "job")
    add = command(api.report, lambda _: None, "runs")
    add("-o", "--output", metavar="FILE", required=True, help="the HTML page to write")
    return parser


def _size(size: int) -> str:
    return f"Wrote {size / 1e6:,.2f} MB."


def _prepared(prepared: Any) -> str:
    from ctrdist.prepare.summary import describe

    return describe(prepared)


def _plan(plan: Any) -> str:
    from ctrdist.launch.planning import describe

    return describe(plan)


def _metrics(found: dict[str, Any]) -> str:
    from ctrdist.analysis.wording import HEADLINE_METRICS

    names = {m.name: m.title for m in HEADLINE_METRICS if m.higher_is_better is not None}
    figures = [
        f"{names[key]} " + (f"{value:.4f}" if value is not None else f"undefined ({why})")
        for key, value in found.items()
        if key in names
        for why in [found.get("undefined", {}).get(key)]
    ]
    return f"{', '.join(figures)} on {found['rows']:,} rows"


def _result(result: dict[str, Any]) -> str:
    lines = [f"Trained {result['rows_trained']:,} rows in {result['steps']:,} steps."]
    if result["rows_skipped"]:
        lines.append(f"Skipped {result['rows_skipped']:,} rows of batches that were not finite.")
    if result["rows_per_second"]:
        seconds, total = result["seconds"], sum(result["seconds"].values())
        order = sorted(seconds, key=seconds.get, reverse=True)
        shares = ", ".join(f"{part} {seconds[part] / total:.0%}" for part in order)
        lines.append(f"{result['rows_per_second']:,.0f} rows/s. Time: {shares}.")
        if seconds.get("data", 0) > max(0.1 * total, 2):
            lines.append("The workers waited for data; raise resources.readers_per_worker.")
    lines += [
        f"{table}: {ids['gained']:,} ids gained and {ids['lost']:,} lost, of now {ids['held']:,}"
        for table, ids in result.get("ids", {}).items()
        if ids["gained"] or ids["lost"]
    ]
    for split in filter(result.get, ("before", "valid", "test")):
        tasks = {f"{split}, {name}": own for name, own in result[split].get("tasks", {}).items()}
        lines += [
            f"{name}: {_metrics(own)}" for name, own in (tasks or {split: result[split]}).items()
        ]
    return "\n".join(lines)


def _trials(trials: list[dict[str, Any]]) -> str:
    return "\n".join(
        f"trial {t['trial']}: {t['outcome']}; "
        + " ".join(f"{key}={json.dumps(value)}" for key, value in t["values"].items())
        for t in trials
    )

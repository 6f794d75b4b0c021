"""Each command's arguments, with their help."""

import argparse
from collections.abc import Callable
from typing import Any

from ctrdist import __version__, api
from ctrdist.cli import results

Show = Callable[[Any], str]
"""Turns what a function of `api` returns into the text to print."""
_AddCommand = Callable[[Callable[..., Any], Show], argparse.ArgumentParser]

_RUN = "a run folder, or the folder of one checkpoint"
_BUNDLE = "a folder that `ctrdist export` wrote"
_NEW_FOLDER = "a new folder to write into"


class _SideTables(argparse.Action):
    """Gathers each `KEY=DATA` in a dict of lists."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        key, equals, place = value.partition("=")
        if not (key and equals and place):
            parser.error(f"--join: write KEY=DATA, as in user=users.csv, and not {value!r}")
        vars(namespace).setdefault(self.dest, {}).setdefault(key, []).append(place)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("ctrdist", description="Trains click-through-rate models.")
    parser.add_argument("--version", action="version", version=f"ctrdist {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)

    def add_command(function: Callable[..., Any], show: Show) -> argparse.ArgumentParser:
        """Its help is the function's first sentence. Omitted options keep the API's defaults."""
        summary = str(function.__doc__).splitlines()[0].partition(" Returns")[0]
        command = subparsers.add_parser(
            function.__name__, help=summary, description=summary, argument_default=argparse.SUPPRESS
        )
        command.set_defaults(function=function, show=show)
        return command

    _add_starting_commands(add_command)
    _add_training_commands(add_command)
    _add_evaluating_commands(add_command)
    _add_serving_commands(add_command)
    _add_cluster_commands(add_command)
    return parser


def _add_starting_commands(add_command: _AddCommand) -> None:
    add_command(api.demo, results.metrics)

    synth = add_command(api.synth, results.file_count)
    synth.add_argument("out", metavar="OUT", help=_NEW_FOLDER)
    synth.add_argument("--rows", type=int, required=True, help="the number of rows to write")
    synth.add_argument(
        "--seed", type=int, help="seeds the rows; all seeds share one true model (default: 0)"
    )

    init = add_command(api.init, results.doubts)
    _add_data(init)
    init.add_argument(
        "--label",
        metavar="COLUMN",
        action="append",
        help="the label column: a name, or a position from 0 (-1 is the last); repeat it for tasks",
    )
    init.add_argument("--positive", metavar="VALUE", help="the label value that means a click")
    init.add_argument(
        "--encoding", help="that of text files, such as windows-1252 (default: UTF-8)"
    )
    init.add_argument(
        "--join",
        metavar="KEY=DATA",
        action=_SideTables,
        help="a side table, and the column that it shares with the log; may be repeated",
    )
    init.add_argument("--time", metavar="COLUMN", help="the column that orders the events")
    init.add_argument("--group", metavar="COLUMN", help="marks the rows that are ranked together")
    init.add_argument("--user", metavar="COLUMN", help="for retrieval: the column of the user")
    init.add_argument("--item", metavar="COLUMN", help="for retrieval: the column of the item")
    init.add_argument("-o", "--output", metavar="JOB", required=True, help="the job file to write")
    _add_overwrite(init)

    recipes = add_command(api.recipes, results.lines)
    recipes.add_argument("out", metavar="OUT", help=_NEW_FOLDER)


def _add_training_commands(add_command: _AddCommand) -> None:
    _add_job(add_command(api.prepare, results.prepared))
    _add_job(add_command(api.train, results.training))

    update = add_command(api.update, results.training)
    update.add_argument("run", metavar="RUN", help=_RUN)
    _add_data(update)
    update.add_argument("new_run", metavar="NEW_RUN", help="the run folder to write")
    _add_overrides(update)
    update.add_argument(
        "--accept", action="store_true", help="take a day that the checks would stop"
    )
    update.add_argument(
        "--address", metavar="URL", help="submit it to this Ray dashboard: http://HOST:8265"
    )

    _add_job(add_command(api.tune, results.trials))


def _add_evaluating_commands(add_command: _AddCommand) -> None:
    evaluate = add_command(api.evaluate, results.as_json)
    evaluate.add_argument("run", metavar="RUN", help="a run folder or a bundle")
    _add_data(evaluate)
    evaluate.add_argument(
        "--group-by", metavar="COLUMN", help="add GAUC, NDCG, recall and MRR within its groups"
    )
    _add_top_of_metrics(evaluate)
    evaluate.add_argument(
        "--slice",
        dest="slices",
        metavar="COLUMN",
        action="append",
        help="add metrics for each value of this column; may be repeated",
    )
    evaluate.add_argument(
        "--importance", action="store_true", help="add each field's permutation importance"
    )

    compare = add_command(api.compare, results.as_json)
    compare.add_argument("a", metavar="A", help="the baseline: a run folder or a bundle")
    compare.add_argument("b", metavar="B", help="the candidate: a run folder or a bundle")
    _add_data(compare)
    compare.add_argument(
        "--group-by", metavar="COLUMN", help="treat this column's groups as the independent units"
    )
    _add_top_of_metrics(compare)
    compare.add_argument(
        "--fail-if-worse", action="store_true", help="exit with 2 if B is clearly worse"
    )

    explain = add_command(api.explain, results.explanation)
    explain.add_argument("run", metavar="RUN", help="a run folder or a bundle")
    _add_data(explain)
    explain.add_argument("--top", type=int, help="how many rows to explain (default: 5)")
    explain.add_argument(
        "--keep", metavar="COLUMN", action="append", help="name each row by it; may be repeated"
    )

    report = add_command(api.report, results.nothing)
    report.add_argument("runs", metavar="RUN", nargs="+", help="the run folders to compare")
    report.add_argument(
        "-o", "--output", metavar="FILE", required=True, help="the HTML page to write"
    )
    _add_overwrite(report)


def _add_serving_commands(add_command: _AddCommand) -> None:
    export = add_command(api.export, results.size)
    export.add_argument("run", metavar="RUN", help=_RUN)
    export.add_argument("bundle", metavar="BUNDLE", help="the folder to write")
    export.add_argument(
        "--dtype",
        choices=["fp32", "fp16", "int8"],
        help="the data type of the embedding tables (default: fp32)",
    )
    export.add_argument("--onnx", action="store_true", help="also write onnx/model.onnx")
    export.add_argument(
        "--since", metavar="BUNDLE", help="write only what differs from this bundle, as a delta"
    )
    export.add_argument(
        "--calibrate",
        metavar="DATA",
        action="append",
        help="correct the scores to match the labels of these held-out rows; may be repeated",
    )
    _add_overwrite(export)

    patch = add_command(api.patch, results.size)
    patch.add_argument("bundle", metavar="BUNDLE", help="the bundle that the delta was made from")
    patch.add_argument(
        "delta", metavar="DELTA", help="a folder that `ctrdist export --since` wrote"
    )
    patch.add_argument("out", metavar="OUT", help=_NEW_FOLDER)
    _add_overwrite(patch)

    predict = add_command(api.predict, results.scored)
    predict.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE)
    _add_data(predict)
    predict.add_argument("out", metavar="OUT", help="the .csv or .parquet file to write")
    _add_keep(predict)
    predict.add_argument("--address", help="run on Ray: local, auto or host:port")
    _add_overwrite(predict)

    recommend = add_command(api.recommend, results.line_count)
    recommend.add_argument("bundle", metavar="BUNDLE", help="the bundle of a retrieval model")
    recommend.add_argument(
        "rows", metavar="ROWS", nargs="+", help="files of rows that each name a user"
    )
    recommend.add_argument("out", metavar="OUT", help="the .csv or .parquet file to write")
    recommend.add_argument("--top", type=int, metavar="K", help="items for each row (default: 10)")
    _add_keep(recommend)
    _add_ranker(recommend)
    recommend.add_argument("--seen", action="store_true", help="allow items that the user has had")
    _add_overwrite(recommend)

    serve = add_command(api.serve, results.nothing)
    serve.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE)
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    serve.add_argument("--port", type=int, help="0 picks a free one (default: 8000)")
    serve.add_argument("--name", help="the model's name in the /v2 routes (default: ctrdist)")
    _add_ranker(serve)


def _add_cluster_commands(add_command: _AddCommand) -> None:
    plan = add_command(api.plan, results.plan)
    _add_job(plan)
    plan.add_argument("--nodes", type=int, required=True, help="the number of training machines")
    plan.add_argument(
        "--gpus-per-node",
        type=int,
        required=True,
        help="GPUs on each node; 0 plans for one CPU worker per node",
    )
    plan.add_argument(
        "--gpu-memory", type=float, metavar="GB", help="the memory of one GPU (default: 80)"
    )
    plan.add_argument(
        "--host-memory", type=float, metavar="GB", help="the memory of one node (default: 1000)"
    )

    submit = add_command(api.submit, str)
    _add_job(submit)
    _add_dashboard(submit)
    submit.add_argument(
        "--no-wait", dest="wait", action="store_false", help="print the job's id and return"
    )

    _add_submitted_job(add_command(api.status, str))
    _add_submitted_job(add_command(api.follow, results.nothing))
    _add_submitted_job(add_command(api.stop, str))


def _add_job(command: argparse.ArgumentParser) -> None:
    command.add_argument("job", metavar="JOB", help="a job file, as `ctrdist init` writes one")
    _add_overrides(command)


def _add_overrides(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "overrides",
        metavar="key=value",
        nargs="*",
        default=[],
        help="overrides a job key, as in train.epochs=2",
    )


def _add_data(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "data", metavar="DATA", nargs="+", help="files, folders, globs or URIs of raw rows"
    )


def _add_keep(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--keep",
        metavar="COLUMN",
        action="append",
        help="copy this input column to the output; may be repeated",
    )


def _add_ranker(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--ranker", metavar="BUNDLE", help="a ranking model that orders the retrieved candidates"
    )


def _add_top_of_metrics(command: argparse.ArgumentParser) -> None:
    command.add_argument("--top", type=int, help="the k of ndcg@k and recall@k (default: 10)")


def _add_overwrite(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--overwrite", action="store_true", help="replace an earlier output of ctrdist"
    )


def _add_submitted_job(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "name", metavar="NAME", help="the job's id, which `ctrdist submit` printed"
    )
    _add_dashboard(command)


def _add_dashboard(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--address", metavar="URL", required=True, help="Ray's dashboard: http://HOST:8265"
    )

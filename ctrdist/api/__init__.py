"""A function for each command. Each imports what it needs, so scoring loads no Ray or TorchRec.

They raise `JobError` if the job or the data is wrong, and `RunError` if the machines fail it.
"""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ctrdist import storage
from ctrdist.base.console import log
from ctrdist.base.process import collector_paused
from ctrdist.config import recipes as recipe_files
from ctrdist.config.job import Job, Resources
from ctrdist.config.load import JobSource, head_path, load_job
from ctrdist.errors import JobError, require
from ctrdist.storage import outputs
from ctrdist.stored.run_folder import RunFolder

if TYPE_CHECKING:
    from ctrdist.prepare.shards import Prepared
    from ctrdist.tables.placement import Plan

Place = str | os.PathLike[str]
Places = Place | Sequence[Place]


def demo() -> dict[str, Any]:
    """Generates data, trains on two workers, exports and scores, all in `ctrdist-demo/`."""
    folder = storage.absolute("ctrdist-demo")
    for seed, (split, rows) in enumerate({"train": 200_000, "test": 20_000}.items()):
        if not storage.find(f"{folder}/{split}"):
            synth(f"{folder}/{split}", rows, seed)
    train(recipe_files.folder() / "demo.yaml")
    export(f"{folder}/run", f"{folder}/bundle", overwrite=True)
    predict(f"{folder}/bundle", f"{folder}/test", f"{folder}/scores.csv", overwrite=True)
    log(f"Wrote a bundle, and its scores for the test rows, to {folder}.")
    return evaluate(f"{folder}/bundle", f"{folder}/test")


def synth(out: Place, rows: int, seed: int = 0) -> list[str]:
    """Writes synthetic Criteo-format TSV files whose labels a model can learn."""
    from ctrdist.prepare.synth import write_rows

    return write_rows(storage.absolute(out), rows, seed)


def init(
    data: Places,
    output: Place,
    label: str | Sequence[str] | None = None,
    positive: str | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Writes a job file from a sample of the data. Returns the guesses that it is unsure of.

    Several labels become `tasks`.
    """
    from ctrdist.suggest.draft import FIRST_WORDS, draft_job

    target, patterns, mark = (
        outputs.place_for(output, overwrite),
        _places(data),
        FIRST_WORDS.encode(),
    )
    inputs = [file for pattern in patterns for file in storage.find(pattern)]
    outputs.check_file(target, inputs, "a job file", lambda old: old.read_at(len(mark), 0) == mark)
    for pattern in patterns:
        if storage.real(target).startswith(f"{storage.real(pattern)}/"):
            raise JobError(
                f"{target} would be read as rows of {pattern}; put it outside that folder"
            )
    labels = [label] if isinstance(label, str) else list(label or ())
    run_dir = f"{os.path.dirname(target)}/runs/{Path(target).stem}"
    text, doubts = draft_job(patterns, run_dir, labels, positive)
    storage.write(target, text.encode())
    return doubts


def recipes(out: Place) -> list[str]:
    """Copies the example job files into a new folder."""
    storage.copy(
        str(recipe_files.folder()), target := outputs.place_for(out, overwrite=False, advice="")
    )
    return [file.uri for file in storage.find(target)]


def prepare(job: JobSource, *overrides: str) -> "Prepared":
    """Fits the encoder, and encodes the raw files as Parquet shards."""
    with _job(job, overrides) as loaded:
        from ctrdist.launch import driver

        return driver.prepare(loaded, log)


def train(job: JobSource, *overrides: str) -> dict[str, Any]:
    """Prepares the data if needed, trains or resumes, and evaluates. Returns `result.json`."""
    with _job(job, overrides) as loaded:
        with collector_paused():
            from ctrdist.launch import driver

        return driver.train(loaded, log)


def update(
    run: Place,
    data: Places,
    new_run: Place,
    *overrides: str,
    address: str | None = None,
    accept: bool = False,
) -> dict[str, Any]:
    """Goes on from a run with new rows, in a new run folder. Returns `result.json`.

    It raises `JobError` if the rows look broken or the model gets worse, unless you `accept` that.
    With the `address` of Ray's dashboard, it runs as a job on that cluster.
    """
    from ctrdist.daily.job import update_job
    from ctrdist.daily.source import result_without_source

    places = storage.absolute(run), _places(data), storage.absolute(new_run)
    if result := result_without_source(*places):
        log(f"The run in {places[2]} is already finished.")
        return result
    job = update_job(*places, overrides, accept)
    if not address:
        return train(job)
    submit(job, address=address)
    return dict(storage.read_json(job.folder.result))


def evaluate(
    run: Place,
    data: Places,
    group_by: str | None = None,
    slices: Sequence[str] = (),
    importance: bool = False,
) -> dict[str, Any]:
    """Computes the metrics of a run or a bundle on labelled raw rows.

    With any of the options, they are also saved in a run's `evaluation.json`, for `report`.
    """
    from ctrdist.analysis.evaluation import evaluate_on
    from ctrdist.export.write import as_bundle
    from ctrdist.score.predictor import Predictor

    source = storage.absolute(run)
    with as_bundle(source, log) as bundle:
        drift = (predictor := Predictor(bundle)).drift
        found = evaluate_on(predictor, _places(data), group_by, slices, importance, drift)
    _warn(drift.warnings())
    if (
        (group_by or slices or importance)
        and bundle != source
        and storage.exists(RunFolder(source).job)
    ):
        storage.write_json(RunFolder(source).evaluation, found)
    return found


def compare(
    a: Place, b: Place, data: Places, group_by: str | None = None, fail_if_worse: bool = False
) -> dict[str, Any]:
    """Tests whether model B is better than model A, on the same labelled rows.

    With `fail_if_worse`, it raises `JobError` if B is clearly worse.
    """
    from ctrdist.analysis import comparison
    from ctrdist.export.write import as_bundle
    from ctrdist.score.predictor import Predictor

    with as_bundle(storage.absolute(a), log) as one, as_bundle(storage.absolute(b), log) as other:
        found = comparison.compare(Predictor(one), Predictor(other), _places(data), group_by)
    if fail_if_worse and found["worse"]:
        raise JobError(" ".join(found["worse"]))
    return found


def export(
    run: Place,
    bundle: Place,
    dtype: Literal["fp32", "fp16", "int8"] | None = None,
    onnx: bool = False,
    overwrite: bool = False,
    since: Place | None = None,
    calibrate: Places | None = None,
) -> int:
    """Exports a run's checkpoint as a bundle for serving. Returns its size in bytes.

    With `since`, an earlier bundle, it writes a delta for `patch`, with that bundle's `dtype` and
    calibration.
    With `calibrate`, held-out rows, the scores are corrected to match those rows' labels.
    """
    from ctrdist.analysis.calibration import fit_calibration
    from ctrdist.daily.calibration import carried_calibration, check_not_trained_on
    from ctrdist.export.delta import write_delta
    from ctrdist.export.write import write_bundle

    source, target = storage.absolute(run), outputs.place_for(bundle, overwrite)
    fit = None
    if calibrate:
        check_not_trained_on(source, _places(calibrate))
        fit = functools.partial(fit_calibration, files=_places(calibrate))
    if since:
        base = storage.absolute(since)
        carried = None if calibrate else carried_calibration(source, base, log)
        return write_delta(source, target, base, dtype, onnx, log, fit, carried)
    return write_bundle(source, target, dtype or "fp32", onnx, log, fit)


def patch(bundle: Place, delta: Place, out: Place, overwrite: bool = False) -> int:
    """Makes a new bundle from an earlier one and a delta. Returns its size in bytes."""
    from ctrdist.export import delta as deltas

    base, target = storage.absolute(bundle), outputs.place_for(out, overwrite)
    if storage.real(base) == storage.real(target):
        raise JobError(f"{target} is among the inputs; name another place")
    return deltas.patch(base, storage.absolute(delta), target)


def predict(
    bundle: Place,
    data: Places,
    out: Place,
    keep: Sequence[str] = (),
    overwrite: bool = False,
    address: str | None = None,
) -> int:
    """Writes a score for each raw row, in the input's order. Returns the number of rows.

    With an `address`, Ray does the work: on that cluster, or with `local` on all cores here.
    """
    from ctrdist.score.scoring import Scoring

    scoring = Scoring(
        storage.absolute(bundle), _places(data), outputs.place_for(out, overwrite), keep
    )
    if address:
        from ctrdist.launch.on_ray.cluster import connected
        from ctrdist.launch.on_ray.spread import spread

        with connected(Resources(address=address)):
            rows = scoring.run(spread)
    else:
        rows = scoring.run()
    _warn(scoring.drift.warnings())
    return rows


def serve(bundle: Place, host: str = "127.0.0.1", port: int = 8000, name: str = "ctrdist") -> None:
    """Scores rows over HTTP until it is stopped, and follows changes of the bundle."""
    require("serve", "starlette", "uvicorn", "prometheus_client")
    from ctrdist.serve.server import run

    run(storage.absolute(bundle), host, port, os.environ.get("CTRDIST_TOKEN"), log, name)


def plan(
    job: JobSource,
    *overrides: str,
    nodes: int,
    gpus_per_node: int,
    gpu_memory: float = 80,
    host_memory: float = 1000,
) -> "Plan":
    """Shows how the tables would be sharded on a cluster, and whether they fit.

    `gpu_memory` is in GB per GPU, and `host_memory` in GB per node.
    """
    with _job(job, overrides) as loaded:
        from ctrdist.train import runtime

        runtime.check_versions(runtime.installed(), "cpu")
        from ctrdist.launch.planning import plan_for

        return plan_for(loaded, nodes, gpus_per_node, gpu_memory, host_memory)


def submit(job: JobSource, *overrides: str, address: str, wait: bool = True) -> str:
    """Runs `train` as a Ray job, and follows its log. Returns the Ray job's id."""
    with _job(job, overrides) as loaded:
        from ctrdist.launch.on_ray import jobs

        name = jobs.submit(loaded, address)
    log(f"Submitted {name}. It goes on if you leave; see `ctrdist status`, `follow` and `stop`.")
    if wait:
        follow(name, address)
    return name


def status(name: str, address: str) -> str:
    """Shows the status of a submitted job."""
    from ctrdist.launch.on_ray import jobs

    return jobs.status(name, address)


def follow(name: str, address: str) -> None:
    """Prints a submitted job's log until it ends, and fails if the job does."""
    from ctrdist.launch.on_ray import jobs

    jobs.follow(name, address)


def stop(name: str, address: str) -> str:
    """Makes a submitted job save a checkpoint and stop."""
    from ctrdist.launch.on_ray import jobs

    return jobs.stop(name, address)


def tune(job: JobSource, *overrides: str) -> list[dict[str, Any]]:
    """Searches the job's `tune.space`, and writes `best.yaml`. Returns the trials, best first."""
    with _job(job, overrides) as loaded:
        from ctrdist.launch import driver

        return driver.tune(loaded, log)


def report(runs: Places, output: Place, overwrite: bool = False) -> None:
    """Writes one HTML page that compares runs."""
    from ctrdist.analysis.report import is_page, page

    outputs.check_file(target := outputs.place_for(output, overwrite), (), "a report", is_page)
    storage.write(target, page(_places(runs)).encode())


@contextlib.contextmanager
def _job(source: JobSource, overrides: Sequence[str]) -> Iterator[Job]:
    with head_path(job := load_job(source, overrides), source):
        yield job


def _warn(warnings: Sequence[str]) -> None:
    for warning in warnings:
        log(f"Warning: {warning}.")


def _places(places: Places) -> list[str]:
    several = [places] if isinstance(places, str | os.PathLike) else places
    return [storage.absolute(place) for place in several]

"""Copies a run's folder to MLflow from a thread of the launcher, so no worker waits for it."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from typing import TYPE_CHECKING, Any, Literal

from ctrdist.base.console import Logger
from ctrdist.base.threads import in_background
from ctrdist.config.job import Job
from ctrdist.config.load import flatten, resolved_text, tree_of
from ctrdist.errors import Stopped
from ctrdist.stored.formats import Format
from ctrdist.stored.history import read_lines
from ctrdist.stored.json_file import JsonFile

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

SYNC_SECONDS = 10
PATIENCE_SECONDS = 60
"""How long a run that has ended waits for the tracker."""
_LONGEST_NAME = 250
_LONGEST_VALUE = 6000
"""MLflow's limits."""

MlflowStatus = Literal["RUNNING", "FINISHED", "KILLED", "FAILED"]


class _MlflowState(JsonFile):
    """A run's `mlflow.json`."""

    format = Format()

    uri: str
    """That of the tracking server."""
    run_id: str
    step: int
    """The last step that was sent."""


@contextlib.contextmanager
def tracked(job: Job, log: Logger) -> Iterator[None]:
    if not job.log.mlflow:
        yield
        return
    ended = threading.Event()
    status: MlflowStatus = "FAILED"

    def follow() -> None:
        warned = False
        while not ended.is_set():
            try:
                _sync(job, "RUNNING")
            except Exception as error:  # MLflow passes on the errors of many other libraries
                if not warned:
                    log(f"Warning: MLflow failed ({str(error)[:200]}). Training goes on.")
                warned = True
            ended.wait(SYNC_SECONDS)
        _sync(job, status)

    following = in_background(follow)
    try:
        yield
        status = "FINISHED"
    except (Stopped, KeyboardInterrupt):
        status = "KILLED"
        raise
    finally:
        ended.set()
        if not wait([following], PATIENCE_SECONDS).done or following.exception():
            log("Warning: MLflow lacks some of this run; the same command sends it.")


def _sync(job: Job, status: MlflowStatus) -> None:
    """Sends what MLflow lacks of the run's folder."""
    from mlflow import MlflowClient

    from ctrdist.analysis.report import page

    assert job.log.mlflow
    client = MlflowClient(job.log.mlflow)
    state = _MlflowState.read(job.folder.mlflow)
    if not state or state.uri != job.log.mlflow:
        state = _MlflowState(uri=job.log.mlflow, run_id=_new_run(client, job), step=0)
        state.write(job.folder.mlflow)
    run = client.get_run(state.run_id)
    lines = [line for line in read_lines(job.run_dir) if line["step"] > state.step]
    result = job.folder.read_result() if status == "FINISHED" else {}
    if result:
        final = {split: result.get(split) for split in ("before", "valid", "test")}
        lines.append({"step": result["steps"], "time": run.info.start_time / 1000, "final": final})
    # MLflow can't change a parameter, so a resumed run's new values are only in its job.yaml.
    params = [param for param in _params(job) if param.key not in run.data.params]
    metrics = [metric for line in lines for metric in _metrics(line)]
    client.log_batch(state.run_id, metrics, params)
    if lines:
        state.step = lines[-1]["step"]
        state.write(job.folder.mlflow)
    ends_now = run.info.status == "RUNNING" and status != "RUNNING"
    if ends_now or result:
        client.log_text(state.run_id, resolved_text(job), "job.yaml")
    if result:
        client.log_text(state.run_id, page([job.run_dir]), "report.html")
    if status == "RUNNING":
        client.update_run(state.run_id, status)
    else:
        client.set_terminated(state.run_id, status)


def _new_run(client: "MlflowClient", job: Job) -> str:
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "ctrdist"
    experiment = client.get_experiment_by_name(name)
    experiment_id = experiment.experiment_id if experiment else client.create_experiment(name)
    run = client.create_run(experiment_id, run_name=os.path.basename(job.run_dir))
    return str(run.info.run_id)


def _params(job: Job) -> list["Param"]:
    from mlflow.entities import Param

    values = {_name(key): value for key, value in flatten(tree_of(job)).items()}
    params = []
    for name, value in values.items():
        text = value if isinstance(value, str) else json.dumps(value)
        params.append(Param(name, text[:_LONGEST_VALUE]))
    return params


def _metrics(line: dict[str, Any]) -> list["Metric"]:
    """The numbers in one line of the run's log."""
    from mlflow.entities import Metric

    return [
        Metric(_name(key), value, int(1000 * line["time"]), line["step"])
        for key, value in flatten(line).items()
        if isinstance(value, int | float) and key not in ("step", "time")
    ]


def _name(key: str) -> str:
    """MLflow takes only some characters in a name, and a feature's may have any."""
    escaped = (char if char.isalnum() or char in "._- " else f"_{ord(char):x}" for char in key)
    return "".join(escaped)[:_LONGEST_NAME]

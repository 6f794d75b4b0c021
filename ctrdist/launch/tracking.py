"""Copies a run's folder to MLflow from a thread of the launcher, so no worker waits for it."""

import contextlib
import json
import os
import threading
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.base.threads import in_background
from ctrdist.config.job import Job
from ctrdist.config.load import flatten, resolved_text, tree_of
from ctrdist.errors import Stopped
from ctrdist.stored.history import read_lines

SYNC_SECONDS = 10
PATIENCE_SECONDS = 60
"""How long a run that has ended waits for the tracker."""


@contextlib.contextmanager
def tracked(job: Job, log: Logger) -> Iterator[None]:
    if not job.log.mlflow:
        yield
        return
    tracker, ended, status = Tracker(job), threading.Event(), "FAILED"

    def follow() -> None:
        warned = False
        while not ended.is_set():
            try:
                tracker.sync("RUNNING")
            except Exception as error:  # MLflow passes on the errors of many other libraries
                if not warned:
                    log(f"Warning: MLflow failed ({str(error)[:200]}). Training goes on.")
                warned = True
            ended.wait(SYNC_SECONDS)
        tracker.sync(status)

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


class Tracker:
    """`mlflow.json` in the run folder has MLflow's id for the run, and the last step sent."""

    def __init__(self, job: Job) -> None:
        self._job, self._file = job, job.folder.mlflow

    def sync(self, status: str) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Metric, Param

        from ctrdist.analysis.report import page

        client, job = MlflowClient(self._job.log.mlflow), self._job
        state = storage.read_json(self._file) or {}
        if state.get("uri") != job.log.mlflow:
            state = {
                "version": 1,
                "uri": job.log.mlflow,
                "run_id": self._new_run(client),
                "step": 0,
            }
            storage.write_json(self._file, state)
        run = client.get_run(run_id := state["run_id"])
        keys = {_name(key): value for key, value in flatten(tree_of(job)).items()}
        params = [  # MLflow can't change one, so a resumed run's new values are only in job.yaml
            Param(key, (value if isinstance(value, str) else json.dumps(value))[:6000])
            for key, value in keys.items()
            if key not in run.data.params
        ]
        lines = [line for line in read_lines(job.run_dir) if line["step"] > state["step"]]
        result = storage.read_json(job.folder.result) if status == "FINISHED" else None
        if result:
            final = {split: result.get(split) for split in ("before", "valid", "test")}
            lines.append(
                {"step": result["steps"], "time": run.info.start_time / 1000, "final": final}
            )
        metrics = [
            Metric(_name(key), value, int(1000 * line["time"]), line["step"])
            for line in lines
            for key, value in flatten(line).items()
            if isinstance(value, int | float) and key not in ("step", "time")
        ]
        client.log_batch(run_id, metrics, params)
        if lines:
            storage.write_json(self._file, state | {"step": lines[-1]["step"]})
        if status != run.info.status == "RUNNING" or result:
            client.log_text(run_id, resolved_text(job), "job.yaml")
        if result:
            client.log_text(run_id, page([job.run_dir]), "report.html")
        if status == "RUNNING":
            client.update_run(run_id, status)
        else:
            client.set_terminated(run_id, status)

    def _new_run(self, client: Any) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "ctrdist"
        found = client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else client.create_experiment(name)
        run = client.create_run(experiment, run_name=os.path.basename(self._job.run_dir))
        return str(run.info.run_id)


def _name(key: str) -> str:
    """MLflow takes only some characters in a name, and a feature's may have any."""
    return "".join(c if c.isalnum() or c in "._- " else f"_{ord(c):x}" for c in key)[:250]

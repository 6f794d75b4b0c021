import os
import socket
import subprocess
import time

import pytest
import requests
from mlflow import MlflowClient

from ctrdist import api
from ctrdist.errors import JobError
from ctrdist.launch import tracking
from tests.jobs import logged, make_job


@pytest.fixture(autouse=True)
def no_retries(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")


def test_a_run_that_outlasts_an_outage_and_resumes_stays_one_run(tmp_path, capsys):
    if not (mlflow := os.environ.get("CTRDIST_TEST_MLFLOW")):
        pytest.skip("CTRDIST_TEST_MLFLOW names no `mlflow` program")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        uri = f"http://127.0.0.1:{(port := closed.getsockname()[1])}"
        job = make_job(tmp_path, {"log.mlflow": uri, "features.<odd>": {"columns": "age"}})
        assert api.train(job)["steps"] == 7
    assert "MLflow lacks some of this run" in capsys.readouterr().err
    command = [mlflow, "server", "--port", str(port), "--workers", "1"]
    options = {
        "env": os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        "process_group": 0,
    }
    with subprocess.Popen(command, cwd=tmp_path, **options) as server:
        try:
            while not is_up(uri):
                assert server.poll() is None
                time.sleep(0.5)
            api.train(job)
            result, client = api.train(job, "train.epochs=2"), MlflowClient(uri)
            (run,) = client.search_runs([client.get_experiment_by_name("ctrdist").experiment_id])
            losses = client.get_metric_history(run.info.run_id, "loss")
            files = {file.path for file in client.list_artifacts(run.info.run_id)}
        finally:
            os.killpg(server.pid, 9)
    assert run.info.status == "FINISHED" and run.data.params["model.dim"] == "6"
    assert sorted((m.step, m.value) for m in losses) == [
        (x["step"], x["loss"]) for x in logged(job)
    ]
    assert run.data.metrics["final.valid.auc"] == result["valid"]["auc"]
    assert files == {"job.yaml", "report.html"}


def is_up(uri):
    try:
        return requests.get(f"{uri}/health").ok
    except requests.ConnectionError:
        return False


def test_a_tracker_that_never_answers_does_not_hold_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracking, "PATIENCE_SECONDS", 0.5)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert api.train(make_job(tmp_path, {"log.mlflow": uri}))["steps"] == 7
    assert "MLflow lacks some of this run" in capsys.readouterr().err


def test_a_password_is_not_stored_with_the_run(tmp_path):
    with pytest.raises(JobError, match="credentials") as refusal:
        make_job(tmp_path, {"log.mlflow": "http://user:secret@127.0.0.1:1"})
    assert "secret" not in str(refusal.value)

"""A job on the cluster of `cluster/namespaces.sh`. `make test-cluster` runs this."""

import os
import signal
import subprocess

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from ctrdist import api, storage
from tests.jobs import assert_same, job_file, logged, make_job, tensors_of, train
from tests.launch.on_ray.commands import Command

ADDRESS = os.environ.get("CTRDIST_DASHBOARD")
pytestmark = pytest.mark.skipif(not ADDRESS, reason="`make test-cluster` runs it")
SLOW = {"model.head": "tests.launch.on_ray.faulty_heads:Slow", "checkpoint.every_steps": 20}


def ip(*arguments):
    return subprocess.check_output(["ip", *arguments], text=True)


def test_no_node_has_a_route_to_the_outside():
    for node in ("head", "worker1", "worker2"):
        assert [line.split()[0] for line in ip("-n", node, "route").splitlines()] == [
            "10.77.0.0/24"
        ]


@pytest.mark.parametrize(
    ("token", "cause"), [("", "needs a token"), ("wrong", "refused the token")]
)
def test_a_submission_without_the_token_is_refused(tmp_path, command, monkeypatch, token, cause):
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    monkeypatch.setenv("HOME", str(tmp_path))
    path = job_file(make_job(tmp_path), tmp_path / "job.yaml")
    status, said = command("submit", path, "--address", ADDRESS)
    assert status == 1 and cause in said


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("run_dir=/mnt/run", "can't see what the driver wrote to /mnt/run"),
        ("resources.workers=3", "the cluster can hold at most 2"),
        ("resources.interface=ib0", "has only lo, eth0"),
    ],
)
def test_a_job_that_cannot_run_there_is_refused(tmp_path, command, override, cause):
    path = job_file(make_job(tmp_path), tmp_path / "job.yaml")
    status, said = command("submit", path, "--address", ADDRESS, override)
    assert status == 2 and cause in said


def test_a_job_can_be_left_seen_and_stopped(tmp_path):
    job = make_job(tmp_path, SLOW | {"train.epochs": 1000, "data.valid": None})
    name = api.submit(job_file(job, tmp_path / "job.yaml"), address=ADDRESS, wait=False)
    with Command("follow", name, "--address", ADDRESS) as follower:
        follower.until_step(job.run_dir, 5)
        assert api.status(name, ADDRESS).startswith(f"{name}: running")
        assert "stopped and saved at step" in api.stop(name, ADDRESS)
        assert follower.end() == 1


def test_a_job_outlives_a_node(tmp_path):
    changes = SLOW | {"resources.workers": [1, 2], "train.optimizer": "sgd", "train.epochs": 2}
    job = make_job(tmp_path, changes | {"train.shuffle_rows": 256}, rows=6400)
    with Command("submit", job_file(job, tmp_path / "job.yaml"), "--address", ADDRESS) as submitted:
        submitted.until_step(job.run_dir, 50)
        nodes = storage.read_json(f"{job.run_dir}/status.json")["nodes"]
        assert sorted(nodes) == ["10.77.0.11", "10.77.0.12"]
        ip("link", "set", "dev", "worker2", "down")
        for pid in ip("netns", "pids", "worker2").split():
            os.kill(int(pid), signal.SIGKILL)
        assert submitted.end() == 0
    result = storage.read_json(f"{job.run_dir}/result.json")
    assert (result["nodes"], result["rows_trained"]) == (["10.77.0.11"], 2 * 6400)
    assert [line["rows"] for line in logged(job)] == list(range(32, 2 * 6400 + 1, 32))
    train(unbroken := make_job(tmp_path, changes | {"train.shuffle_rows": 256}, run="unbroken"))
    assert_same(tensors_of(job.run_dir), tensors_of(unbroken.run_dir), 1e-3)

    api.export(job.run_dir, tmp_path / "bundle")
    api.predict(tmp_path / "bundle", tmp_path / "valid.csv", tmp_path / "scores.csv", ["label"])
    scored = pd.read_csv(tmp_path / "scores.csv")
    assert roc_auc_score(scored.label, scored.score) == pytest.approx(
        result["valid"]["auc"], abs=1e-3
    )
    token = os.environ["RAY_AUTH_TOKEN"]
    written = (storage.read(file.uri) for file in storage.find(job.run_dir))
    assert token not in submitted.said and not any(token.encode() in content for content in written)


def test_a_run_grows_when_the_node_comes_back(tmp_path):
    changes = {"resources.workers": [1, 2], "resources.resize_seconds": 2, "train.epochs": 1000}
    job = make_job(tmp_path, SLOW | changes)

    def facts():
        return storage.read_json(f"{job.run_dir}/status.json")

    with Command("submit", job_file(job, tmp_path / "job.yaml"), "--address", ADDRESS) as submitted:
        submitted.until_step(job.run_dir, 30)
        assert facts()["nodes"] == ["10.77.0.11"]
        ip("link", "set", "dev", "worker2", "up")
        start = "ray start --address=10.77.0.10:6379 --node-ip-address=10.77.0.12 --num-cpus=1"
        subprocess.run(["ip", "netns", "exec", "worker2", *start.split()], check=True)
        submitted.until(lambda: "on 2 cpu workers of 2 nodes" in submitted.said)
        assert "Resuming from step" in submitted.said

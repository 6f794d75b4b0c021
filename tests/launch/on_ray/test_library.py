"""`ctrdist.fit` where it needs Ray."""

import contextlib
import json
import os
import re
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
import ray.train

import ctrdist
from ctrdist import storage
from ctrdist.config.job import Resources
from ctrdist.launch.on_ray.cluster import connected
from tests.api.test_interface import JOB, TRAIN, VALID, state_of_the_process
from tests.export.custom_head import Bilinear
from tests.jobs import assert_same, tensors_of

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("ignore:Other programs")]


def test_a_ray_worker_gives_the_same_bits_and_reports_to_callbacks(tmp_path):
    class Local(Bilinear):
        pass

    class Recorder(ray.train.UserCallback):
        def after_report(self, run_context, metrics, checkpoint):
            pointer = checkpoint and json.loads(
                Path(checkpoint.path, "checkpoint.json").read_text()
            )
            with open(tmp_path / "reports", "a") as file:
                print(json.dumps([metrics[0], pointer]), file=file)

    here, before = ctrdist.fit(TRAIN, valid=VALID, job=JOB, head=Local), state_of_the_process()
    there = ctrdist.fit(TRAIN, valid=VALID, job=JOB, head=Local, callbacks=[Recorder()])
    assert state_of_the_process() == before and not ray.is_initialized()
    assert_same(tensors_of(there.path), tensors_of(here.path))
    reports = [json.loads(line) for line in (tmp_path / "reports").read_text().splitlines()]
    assert reports[-1][0]["valid.auc"] == there.metrics["valid"]["auc"]
    pointers = [pointer["uri"] for _, pointer in reports if pointer]
    assert pointers[-1] == f"{there.path}/checkpoints/step-000000036"


def test_a_head_that_cannot_be_sent_is_refused_before_ray_starts(monkeypatch):
    class Locked(Bilinear):
        lock = threading.Lock()

    monkeypatch.setattr(ray, "init", None)
    with pytest.raises(ctrdist.JobError, match="Locked can't be sent to other processes"):
        ctrdist.fit(TRAIN, job=JOB | {"resources": {"workers": 2}}, head=Locked)


def processes_of_the_run():
    titles = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            titles.append(" ".join(process.cmdline()))
    return [title for title in titles if re.match("ray::.*(Train|Reader|Cleaner|Counter)", title)]


def test_the_callers_session_serves_datasets_and_outlasts_an_interrupt(tmp_path):
    def interrupt():
        while (storage.read_json(f"{tmp_path}/status.json") or {}).get("step", 0) < 5:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGINT)

    with connected(Resources(workers=2)):
        rows, cpus = (
            ray.data.from_pandas([TRAIN[:250], TRAIN[250:]]),
            ray.cluster_resources()["CPU"],
        )
        expected = ctrdist.fit(TRAIN, job=JOB).predict(TRAIN)
        assert np.array_equal(ctrdist.fit(rows, job=JOB).predict(rows), expected)
        threading.Thread(target=interrupt, daemon=True).start()
        endless = JOB | {"train": {"epochs": 10**6}, "resources": {"workers": 2, "device": "cpu"}}
        with pytest.raises(KeyboardInterrupt):
            ctrdist.fit(TRAIN, job=endless, run_dir=tmp_path)
        status = storage.read(f"{tmp_path}/status.json")
        ray.get(ray.remote(num_cpus=cpus)(lambda: time.sleep(1)).remote(), timeout=120)
        assert storage.read(f"{tmp_path}/status.json") == status
        deadline = time.monotonic() + 60
        while processes_of_the_run():
            assert time.monotonic() < deadline, processes_of_the_run()
            time.sleep(0.2)

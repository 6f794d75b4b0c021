"""`ctrdist train` on its embedded cluster."""

import ipaddress
import re
import signal
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from sklearn.metrics import roc_auc_score

from ctrdist import api, storage
from ctrdist.config import recipes
from tests.jobs import assert_same, job_file, logged, make_job, tensors_of, train
from tests.launch.on_ray.commands import Command

pytestmark = pytest.mark.ray


def job_with(folder, head, changes=None, **options):
    fixed = {"model.head": f"tests.launch.on_ray.faulty_heads:{head}", "resources.workers": 2}
    job = make_job(folder, fixed | {"resources.device": "cpu"} | (changes or {}), **options)
    return job, job_file(job, folder / "job.yaml")


def test_the_demo_learns_listens_on_loopback_and_leaves_nothing_running(tmp_path):
    with Command("demo", cwd=tmp_path) as demo:
        demo.until_step(tmp_path / "ctrdist-demo/run", 1)
        pids = {demo.process.pid} | {process.pid for process in demo.started}
        sockets = [c for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"]
        assert demo.named("raylet") and not demo.named("dashboard.py")  # it calls cloud hosts
        assert demo.end() == 0 and demo.left_behind() == []
    addresses = {ipaddress.ip_address(c.laddr.ip.removeprefix("::ffff:")) for c in sockets}
    assert addresses and all(address.is_loopback for address in addresses)
    assert "2 cpu workers" in demo.said and float(re.search(r"AUC ([\d.]+)", demo.said)[1]) > 0.7
    assert len(pd.read_csv(tmp_path / "ctrdist-demo/scores.csv")) == 20_000


def test_a_run_outlives_signals_and_lost_processes_bit_for_bit(tmp_path, command):
    changes = {"model.mlp.dropout": 0.2, "checkpoint.every_steps": 7, "train.shuffle_rows": 256}
    job, path = job_with(tmp_path, "Slow", changes, rows=32 * 300)
    with Command("train", path) as first:
        first.until_step(job.run_dir, 10)
        assert "is in use by process" in command("train", path)[1]
        first.process.send_signal(signal.SIGINT)
        assert first.end() == 1 and "stopped and saved at step" in first.said
        assert first.left_behind() == []
    with Command("train", path) as second:
        second.until_step(job.run_dir, 70)
        scratch = Path(second.named("rm -rf")[0].cmdline()[-1])
        second.process.kill()
        assert second.left_behind() == [] and not scratch.exists()
    with Command("train", path) as third:
        third.until_step(job.run_dir, 120)
        third.named("Reader")[0].kill()
        third.until_step(job.run_dir, 200)
        third.named("RayTrainWorker")[-1].kill()
        assert third.end() == 0 and "Restarting (1 of at most 10)" in third.said
    train(unbroken := job_with(tmp_path, "Slow", changes, run="unbroken")[0], 2)
    assert_same(tensors_of(job.run_dir), tensors_of(unbroken.run_dir))
    assert [(line["step"], line["rows"]) for line in logged(job)] == [
        (n, 32 * n) for n in range(1, 301)
    ]
    status, said = command("train", path)
    assert status == 0 and "already finished" in said


def test_the_default_device_is_the_one_that_the_machine_has(tmp_path):
    job = make_job(tmp_path, {"train.precision": "auto", "data.test": f"{tmp_path}/valid.csv"})
    result = api.train(job)
    assert result["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert result["rows_trained"] == 200 and result["test"] == result["valid"]


def test_one_workers_error_is_named_and_not_retried(tmp_path):
    with Command("train", job_with(tmp_path, "Raises")[1]) as run:
        assert run.end() == 1 and run.left_behind() == []
    assert re.search("rank 1 .*a fault of rank one's own", run.said)
    assert "Restarting" not in run.said


def test_a_dead_workers_last_output_is_shown_and_has_nccls_environment(tmp_path):
    with Command("train", job_with(tmp_path, "Aborts", {"resources.max_restarts": 0})[1]) as run:
        assert run.end() == 1
    assert re.search("the process of rank 1 was lost.*\nThe last output of rank 1:", run.said)
    assert "rethrows: 0" in run.said and re.search(r"faulty_heads.py.* in forward", run.said)


def test_a_hung_rank_is_named(tmp_path):
    """The time-out must outlast the readers' start on a busy machine."""
    resources = {"resources.timeout_seconds": 60, "resources.max_restarts": 0}
    with Command("train", job_with(tmp_path, "Hangs", resources)[1]) as run:
        assert run.end() == 1 and run.left_behind() == []
    assert re.search(r"rank 1 hung for 60 s .*faulty_heads.py", run.said)


def test_the_criteo_sample_reaches_its_quality(real_data, tmp_path):
    files = {"train": "train.tsv.gz", "valid": "valid.tsv", "test": "test.tsv"}
    overrides = [f"data.{split}={real_data}/criteo/{name}" for split, name in files.items()]
    overrides += [f"run_dir={tmp_path}/run", "resources.workers=2", "resources.device=cpu"]
    with Command("train", recipes.folder() / "criteo/sample.yaml", *overrides) as run:
        assert run.end() == 0
    result, test = (
        storage.read_json(f"{tmp_path}/run/result.json"),
        Path(real_data, "criteo/test.tsv"),
    )
    assert result["test"]["rows"] == 14_139
    assert result["test"]["auc"] >= 0.75 and result["test"]["logloss"] <= 0.5
    assert {table["kernel"] for table in result["tables"]} == {"fused"}
    for dtype, loss in (("fp32", 1e-4), ("int8", 1e-3)):
        api.export(tmp_path / "run", tmp_path / dtype, dtype)
        api.predict(tmp_path / dtype, test, tmp_path / f"{dtype}.csv", keep=["label"])
        scored = pd.read_csv(tmp_path / f"{dtype}.csv")
        auc = roc_auc_score(scored.label, scored.score)
        assert auc == pytest.approx(result["test"]["auc"], abs=loss)

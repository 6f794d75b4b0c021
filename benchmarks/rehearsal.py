"""The walk-through of docs/cluster.md in small, on this machine, with the commands that it names.

    python -m benchmarks.rehearsal [terabyte] [sample]

The cluster starts with no worker, and the store takes 20 ms a request. During training the store
is down for 30 s, and then a node is lost. `sample` needs the real rows of CTRDIST_TEST_DATA. It
goes on as docs/daily.md does: with a good update, a day without clicks, and the server.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from benchmarks import workload
from ctrdist import api
from tests.far_store import FarStore
from tests.launch.on_ray.commands import Command
from tests.launch.on_ray.empty_cluster import EmptyCluster
from tests.serve.served import served

OUTAGE_SECONDS = 30
TERABYTE = f"""
extends: recipes/criteo/terabyte.yaml
run_dir: s3://far/run
data:
  train: s3://far/days/day_?.gz
  valid: s3://far/held_out/day_0.gz
features:
  ids: {{hash_size: {[200_000, 1000] * 13}}}
model: {{dim: 8, cross_rank: 32, mlp: {{widths: [128, 64]}}}}
train: {{batch_size: 4096, shuffle_rows: 262144, warmup_steps: 20, compile: true}}
validation: {{every_steps: 200, max_rows: 50000}}
checkpoint: {{every_steps: 100}}
resources: {{workers: [1, 2], device: cpu, cpus_per_worker: 1, resize_seconds: 10}}
"""
SAMPLE = """
extends: recipes/criteo/sample.yaml
run_dir: s3://far/run
data:
  train: s3://far/train.tsv.gz
  valid: s3://far/valid.tsv
  test: s3://far/test.tsv
train: {compile: true}
checkpoint: {every_steps: 30}
resources: {workers: 2, device: cpu}
"""


def ctrdist(*arguments: object, status: int = 0) -> str:
    print("$ ctrdist", *arguments, flush=True)
    with Command(*arguments) as command:
        assert command.end(1200) == status, command.said
        print(command.said, flush=True)
    return command.said


def update_and_serve(bucket: Path, dashboard: str) -> str:
    """The validation rows are the next day. The test rows, without their clicks, are the third."""
    names = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
    rows = pd.read_csv(bucket / "test.tsv", sep="\t", names=names, dtype=str)
    rows.assign(label="0").to_csv(bucket / "broken.tsv", sep="\t", header=False, index=False)
    ctrdist(
        "update", "s3://far/run", "s3://far/valid.tsv", "s3://far/day_2", "--address", dashboard
    )
    result = json.loads((bucket / "day_2/result.json").read_text())
    assert result["compiled"] and result["accepted"] == []
    broken = "s3://far/day_2", "s3://far/broken.tsv", "s3://far/day_3"
    assert "the rate of 'label' is 0%" in ctrdist(
        "update", *broken, "--address", dashboard, status=2
    )
    ctrdist("export", "s3://far/day_3", "refused", status=2)
    ctrdist("export", "s3://far/day_2", "delta", "--since", "bundle")
    ctrdist("patch", "bundle", "delta", "updated")
    scores = []
    with served("updated") as server:
        for start in range(0, len(rows), 2000):
            body = {"rows": json.loads(rows[start : start + 2000].to_json(orient="records"))}
            scores += server.session.post(f"{server.url}/score", json=body).json()["scores"]
    auc = roc_auc_score(rows.label == "1", scores)
    assert abs(auc - result["test"]["auc"]) < 1e-3
    return f"; a day without clicks stopped; {auc:.4f} over HTTP after an update"


def submit_through_failures(store: FarStore, cluster: EmptyCluster, run: Path) -> None:
    def saved_on_two_workers() -> bool:
        files = run.glob("checkpoints/*/rank-1.bin")
        return any(file.with_name("manifest.json").exists() for file in files)

    assert not cluster.worker_nodes()
    print("$ ctrdist submit job.yaml --address", cluster.dashboard, flush=True)
    with Command("submit", "job.yaml", "--address", cluster.dashboard) as job:
        job.until(saved_on_two_workers)
        print(f"(the store is down for {OUTAGE_SECONDS} s)", flush=True)
        store.go_down(OUTAGE_SECONDS)
        time.sleep(OUTAGE_SECONDS)
        print("(a node is lost)", flush=True)
        cluster.lose_a_training_node()
        assert job.end(1200) == 0
    print(job.said)
    assert store.refused and "Waiting for nodes" in job.said and "Resuming from step" in job.said


def rehearse(name: str, folder: Path) -> str:
    (bucket := folder / "store/far").mkdir(parents=True)
    if name == "sample":
        for file in ("train.tsv.gz", "valid.tsv", "test.tsv"):
            shutil.copyfile(Path(os.environ["CTRDIST_TEST_DATA"], "criteo", file), bucket / file)
        job, split, held_out, rows, least_auc = SAMPLE, "test", "test.tsv", 2 * 110_000, 0.755
    else:
        workload.gzip_days(bucket / "days")
        api.synth(folder / "held_out", 100_000, seed=1)
        workload.gzip_days(bucket / "held_out", str(folder / "held_out"))
        job, split, held_out, rows = TERABYTE, "valid", "held_out/day_0.gz", workload.ROWS
        least_auc = 0.7
    with FarStore(bucket.parent) as store, contextlib.chdir(folder):
        os.environ |= store.environment
        ctrdist("recipes", "recipes")
        Path("job.yaml").write_text(job)
        if name == "terabyte":  # the sample's vocabularies have no size until they are counted
            ctrdist("plan", "job.yaml", "--nodes", 2, "--gpus-per-node", 8, "--gpu-memory", 80)
        with EmptyCluster() as cluster:
            os.environ |= cluster.environment
            submit_through_failures(store, cluster, bucket / "run")
            ctrdist("export", "s3://far/run", "bundle", "--dtype", "int8")
            later = update_and_serve(bucket, cluster.dashboard) if name == "sample" else ""
        ctrdist("predict", "bundle", f"s3://far/{held_out}", "scores.csv", "--keep", "label")
        scored = pd.read_csv("scores.csv")
    result = json.loads((bucket / "run/result.json").read_text())
    auc, exported = result[split]["auc"], roc_auc_score(scored.label, scored.score)
    assert result["rows_trained"] == rows and auc >= least_auc and abs(exported - auc) < 1e-3
    assert {table["kernel"] for table in result["tables"]} == {"fused"}
    assert result["compiled"]
    assert (result["precision"] == "bf16") == torch.cpu._is_avx512_bf16_supported()
    figures = f"{split} AUC {auc:.4f}, {exported:.4f} as exported"
    return f"{name}: passed in {result['precision']}; {figures}{later}"


def main() -> None:
    names, report = sys.argv[1:] or ["terabyte", "sample"], []
    if "CTRDIST_TEST_DATA" in os.environ:
        os.environ["CTRDIST_TEST_DATA"] = os.path.abspath(os.environ["CTRDIST_TEST_DATA"])
    elif "sample" in names:
        names.remove("sample")
        report.append("sample: not run, as CTRDIST_TEST_DATA names no folder of real data")
    for name in names:
        with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
            report.append(rehearse(name, Path(folder)))
    print(*report, sep="\n")


if __name__ == "__main__":
    main()

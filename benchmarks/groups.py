"""Requests of 20 rows with a history of 50, with `data.group` and without: shards and steps.

    python -m benchmarks.groups

Both sides have the same rows, model and number of rows a step. The log is tried in two orders, as
LZ4 finds most repeats by itself where a request's rows are neighbours.
"""

import tempfile
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workload
from benchmarks.speed import contender, interleaved
from ctrdist import api, storage
from ctrdist.config.load import changed, check_job, job_text

REQUESTS, GROUP, LENGTH, BATCH, ROUNDS = 10_000, 20, 50, 4000, 7
FEATURES = {
    "user": {"hash_size": 1_000_000},
    "of_user": {"columns": ["age", "city"]},
    "item": {"hash_size": 1_000_000},
    "category": {},
    "history": {"kind": "sequence", "target": "item", "max_length": LENGTH},
}
MODEL = {"name": "nfm", "dim": 32, "mlp": {"widths": [128, 64]}}
"""The default head, for so many rows."""


def rows() -> pa.Table:
    random, count = np.random.default_rng(0), REQUESTS * GROUP
    request = np.arange(count) // GROUP
    user = random.integers(10**6, size=REQUESTS)[request]
    item, past = (random.zipf(1.1, size) % 10**6 + 1 for size in (count, (REQUESTS, LENGTH)))
    history = pa.FixedSizeListArray.from_arrays(past[request].ravel(), LENGTH)
    columns = {"request": request, "user": user, "age": user % 7, "city": user % 500}
    columns |= {"item": item, "category": item % 997, "history": history}
    return pa.table(columns | {"label": random.random(count) < 0.1})


def main() -> None:
    print(workload.hardware())
    table = rows()
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(table, f"{folder}/by request.parquet")
        pq.write_table(
            table.take(np.random.default_rng(0).permutation(len(table))),
            f"{folder}/shuffled.parquet",
        )
        for order in ("shuffled", "by request"):
            data = {"train": f"{folder}/{order}.parquet", "prepared_dir": f"{folder}/prepared"}
            tree = {"run_dir": f"{folder}/run", "data": data, "features": FEATURES, "model": MODEL}
            flat = check_job(
                tree | {"train": {"batch_size": BATCH, "epochs": 1, "compile": False}}, "the job"
            )
            jobs = {"flat": flat, "grouped": changed(flat, {"data.group": "request"})}
            shards = (api.prepare(job).splits["train"].shards for job in jobs.values())
            flat_bytes, grouped_bytes = [
                sum(storage.find(uri)[0].size for uri in uris) / len(table) for uris in shards
            ]
            ratio = grouped_bytes / flat_bytes
            print(f"{order}: {flat_bytes:.1f} and {grouped_bytes:.1f} bytes a row, {ratio:.2f}×")
        for name, job in jobs.items():
            storage.write(f"{folder}/{name}.yaml", job_text(job).encode())
        for layer in ("mean", "din"):
            order = {"kind": "ours", "overrides": [f"model.sequence={layer}"]}
            steps = {
                n: contender(BATCH, [workload.CORES], job=f"{folder}/{n}.yaml", **order)
                for n in jobs
            }
            rates = interleaved(steps, ROUNDS)
            for name, values in rates.items():
                print(f"{layer}, {name}: {workload.spread(values)} rows/s")
            print(f"  ratio: {median(rates['grouped']) / median(rates['flat']):.2f}")


if __name__ == "__main__":
    main()

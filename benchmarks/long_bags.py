"""A step with bags of 500 ids against one with bags of 50.

    python -m benchmarks.long_bags

DeepFM with a small MLP, on a user and one mean-pooled bag, each with a million rows.
"""

import tempfile
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import speed, workload
from ctrdist import storage

BATCH, BATCHES, IDS = 4096, 4, 1_000_000
JOB = {
    "features": {
        "user": {"hash_size": IDS},
        "bag": {"kind": "multi", "pooling": "mean", "hash_size": IDS},
    },
    "model": {"name": "deepfm", "dim": 16, "mlp": {"widths": [128, 64]}},
    "train": {"batch_size": BATCH, "epochs": 32 // BATCHES},
}


def write_rows(path: str, length: int) -> None:
    """Ids are as skewed as clicks are."""
    random, rows = np.random.default_rng(0), BATCH * BATCHES
    ids = (IDS ** random.random(rows * length)).astype(np.int64)
    bags = pa.ListArray.from_arrays(np.arange(rows + 1, dtype=np.int32) * length, ids)
    pq.write_table(pa.table({"label": np.arange(rows) % 2, "user": ids[:rows], "bag": bags}), path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        storage.write_json(job := f"{folder}/job.yaml", JOB)
        contenders = {}
        for length in (50, 500):
            write_rows(rows := f"{folder}/{length}.parquet", length)
            order = {"kind": "ours", "job": job, "overrides": [f"data.train={rows}"]}
            contenders[f"{length} ids"] = speed.contender(BATCH, [workload.CORES], **order)
        rates = speed.interleaved(contenders, 10)
    print(workload.hardware())
    for name, values in rates.items():
        print(f"{name}: {workload.spread(values)} rows/s")
    print(f"ratio: {median(rates['50 ids']) / median(rates['500 ids']):.1f}")


if __name__ == "__main__":
    main()

"""A DIN step on jagged histories, against plain TorchRec with padding.

    python -m benchmarks.histories

Histories of items and their categories, with a mean length of 10 and at most 100. Both sides have
the same batches, layers, fused optimizer, precision and allocator settings, and neither compiles.
"""

import tempfile
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks import workload
from benchmarks.speed import contender, interleaved
from ctrdist import storage
from ctrdist.config.load import check_job, job_text
from ctrdist.launch.resolve import resolve_run
from ctrdist.loading.batch import read_ahead
from ctrdist.prepare.preparation import Preparation
from ctrdist.train.runtime import uses_bf16
from ctrdist.train.spec import RunSpec

BATCH, STEPS, MEAN_LENGTH, MAX_LENGTH, ROUNDS = 4096, 32, 10, 100, 10
TRAINING = {"batch_size": 4096, "epochs": 1, "compile": False}
FEATURES = {
    "item": {"hash_size": 1_000_000},
    "category": {"hash_size": 1000},
    "history": {"kind": "sequence", "target": "item", "max_length": MAX_LENGTH},
    "categories": {"kind": "sequence", "target": "category", "beside": "history"},
}


def rows() -> pa.Table:
    random, count = np.random.default_rng(0), BATCH * STEPS
    lengths = random.geometric(1 / MEAN_LENGTH, count).clip(max=MAX_LENGTH)
    offsets = np.append(0, lengths.cumsum()).astype(np.int32)
    item, past = (random.zipf(1.1, size) % 10**6 for size in (count, offsets[-1]))
    lists = (pa.ListArray.from_arrays(offsets, ids) for ids in (past, past % 997))
    return pa.table(
        [random.integers(2, size=count), item, item % 997, *lists], ["label", *FEATURES]
    )


def store_padded(launch: RunSpec, path: str) -> None:
    """[steps, 2, batch, 1 + MAX_LENGTH]: the candidate and its history, for both tables."""
    ids, labels = np.zeros((STEPS, 2, BATCH, 1 + MAX_LENGTH), np.int64), []
    for padded, batch in zip(ids, read_ahead(launch.reading(0, 1, range(STEPS))), strict=True):
        real = np.arange(MAX_LENGTH) < batch.lengths.reshape(4, BATCH, 1)[2:]
        padded[:, :, 0] = batch.ids[: 2 * BATCH].reshape(2, BATCH)
        padded[:, :, 1:][real] = batch.ids[2 * BATCH :]
        labels.append(batch.labels)
    sizes = list(launch.layout.tables.values())
    np.savez(path, sizes=sizes, ids=ids, numbers=np.zeros((STEPS, 0)), labels=labels)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(rows(), f"{folder}/rows.parquet")
        tree = {"run_dir": f"{folder}/run", "data": {"train": f"{folder}/rows.parquet"}}
        tree["model"] = {"name": "dnn", "sequence": "din", "mlp": {"widths": [128, 64]}}
        job = check_job(tree | {"features": FEATURES, "train": TRAINING}, "the job")
        storage.write(f"{folder}/job.yaml", job_text(job).encode())
        store_padded(resolve_run(job, Preparation.run, print), batches := f"{folder}/batches.npz")
        bf16 = uses_bf16(job, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        orders = {
            "ctrdist": {"kind": "ours", "job": f"{folder}/job.yaml", "overrides": []},
            "TorchRec": {"kind": "din", "batches": batches, "bf16": bf16, "our_allocator": True},
        }
        contenders = {n: contender(BATCH, [workload.CORES], **order) for n, order in orders.items()}
        rates = interleaved(contenders, ROUNDS)
    print(workload.hardware())
    for name, values in rates.items():
        print(f"{name}: {workload.spread(values)} rows/s")
    print(f"ratio: {median(rates['ctrdist']) / median(rates['TorchRec']):.2f}")


if __name__ == "__main__":
    main()

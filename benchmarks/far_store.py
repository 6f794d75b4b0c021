"""Preparing and reading with the files in a store at 20 ms a request, against a local disk.

    python -m benchmarks.far_store

The same files serve both. With the store, the prepared shards go there too. ctrdist has one core,
and the store has another, as it would have machines of its own.
"""

import functools
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import workload
from ctrdist import storage
from ctrdist.base.process import reuse_freed_memory
from ctrdist.config.load import load_job
from ctrdist.launch.resolve import resolve_run
from ctrdist.loading.batch import read_ahead
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.summary import aligned
from ctrdist.storage import source
from tests.far_store import FarStore

ROUNDS = 5
_REMEMBERING = source._known_footer, source._kept_open


def parquet_days(folder: Path) -> None:
    """The reference rows with their types, in Arrow's default row groups."""
    job = workload.reference(str(folder))
    options = csv.ReadOptions(column_names=job.data.columns), csv.ParseOptions(delimiter="\t")
    folder.mkdir()
    for number, file in enumerate(storage.find(job.data.train[0])):
        rows = csv.read_csv(file.uri, *options, csv.ConvertOptions(strings_can_be_null=True))
        pq.write_table(rows, folder / f"day_{number}.parquet")


def preparing(form: str, root: str) -> float:
    reuse_freed_memory()  # as the command does
    job = load_job(workload.RECIPE, [f"data.train={root}/{form}", f"run_dir={root}/scratch"])
    start = time.perf_counter()
    Preparation(job).run()
    seconds = time.perf_counter() - start
    storage.remove(job.run_dir)
    return workload.ROWS / seconds


def reading(root: str, footers: bool = True) -> float:
    """Three shuffled epochs. Without `footers`, as with too many shards to remember any."""
    reuse_freed_memory()  # as a reader's process does
    source._known_footer, source._kept_open = _REMEMBERING if footers else [lambda *key: []] * 2
    job = load_job(workload.RECIPE, [f"data.train={root}/gzip", f"run_dir={root}/run"])
    launch = resolve_run(job, Preparation.run, print)
    start = time.perf_counter()
    batches = read_ahead(launch.reading(0, 1, range(3 * launch.order.steps)))
    return sum(len(batch.labels) for batch in batches) / (time.perf_counter() - start)


def sample_requests(store: FarStore, bucket: Path) -> str:
    if not (data := os.environ.get("CTRDIST_TEST_DATA")):
        return "Set CTRDIST_TEST_DATA to count the requests for the Criteo sample."
    shutil.copyfile(f"{data}/criteo/train.tsv.gz", bucket / "train.tsv.gz")
    changes = ["data.train=s3://far/train.tsv.gz", "data.valid=null", "data.test=null"]
    counts = []
    for run_dir in (f"{bucket}/near", "s3://far/sample"):
        job = load_job(
            Path(workload.RECIPE).with_name("sample.yaml"), [*changes, f"run_dir={run_dir}"]
        )
        store.requests.clear()
        Preparation(job).run()
        counts.append(len(store.requests))
    return "Requests to prepare criteo/train.tsv.gz: {}, or {} with run_dir there too.".format(
        *counts
    )


def main() -> None:
    measures: dict[str, Callable[[str], float]] = {
        "preparing gzip": functools.partial(preparing, "gzip"),
        "preparing Parquet": functools.partial(preparing, "parquet"),
        "one training reader": reading,
        "the same, opening each shard again": functools.partial(reading, footers=False),
    }
    print(workload.hardware())
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        (bucket := Path(folder, "far")).mkdir()
        workload.gzip_days(bucket / "gzip")
        parquet_days(bucket / "parquet")
        os.sched_setaffinity(0, workload.CORES[-1:])
        own_core = {"initializer": os.sched_setaffinity, "initargs": (0, workload.CORES[:1])}
        with FarStore(folder) as store:
            os.environ |= store.environment
            rows = [["rows/s: median (least to most)", "local disk", "far store", "share"]]
            with ProcessPoolExecutor(1, get_context("spawn"), **own_core) as client:
                for name, measure in measures.items():
                    turns = [
                        [
                            client.submit(measure, root).result()
                            for root in (str(bucket), "s3://far")
                        ]
                        for _ in range(1 + ROUNDS)
                    ]
                    near, far = zip(*turns[1:], strict=True)
                    share = f"{median(far) / median(near):.0%}"
                    rows.append([name, workload.spread(near), workload.spread(far), share])
            print(aligned(rows), sample_requests(store, bucket), sep="\n")


if __name__ == "__main__":
    main()

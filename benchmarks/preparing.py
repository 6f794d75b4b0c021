"""Preparing hashed Criteo rows, beside TorchRec's `tsv_to_npys`, on one core and on all.

    python -m benchmarks.preparing

Start-up counts for neither. `tsv_to_npys` gets a process and a file for each core.
"""

import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from statistics import median

from torchrec.datasets.criteo import BinaryCriteoUtils

from benchmarks import workload
from ctrdist import api
from ctrdist.base.process import reuse_freed_memory
from ctrdist.config.job import Resources
from ctrdist.launch.on_ray.cluster import connected
from ctrdist.launch.on_ray.spread import spread
from ctrdist.launch.resolve import resolve_run
from ctrdist.loading.batch import read_ahead
from ctrdist.loading.order import Order
from ctrdist.prepare.engine import Engine, in_process
from ctrdist.prepare.preparation import Preparation

PEER_ROWS, ROUNDS = 200_000, 5


def convert(path: str) -> None:
    with tempfile.TemporaryDirectory() as out:
        BinaryCriteoUtils.tsv_to_npys(path, *(f"{out}/{n}.npy" for n in range(3)))


def theirs(pool: ProcessPoolExecutor, path: str, processes: int) -> float:
    start = time.perf_counter()
    list(pool.map(convert, [path] * processes))
    return processes * PEER_ROWS / (time.perf_counter() - start)


def ours(engine: Engine) -> float:
    with tempfile.TemporaryDirectory(dir=workload.folder()) as run:
        job, start = workload.reference(run, "data.prepared_dir=null"), time.perf_counter()
        Preparation(job).run(engine)
        return workload.ROWS / (time.perf_counter() - start)


def ours_on_one_core() -> float:
    """The in-process engine has threads, which inherit this limit."""
    os.sched_setaffinity(0, workload.CORES[:1])
    try:
        return ours(in_process)
    finally:
        os.sched_setaffinity(0, workload.CORES)


def reading(shuffle: bool) -> float:
    with tempfile.TemporaryDirectory() as run:
        launch = resolve_run(workload.reference(run), lambda preparation: preparation.run(), print)
    order = Order(launch.order.shard_rows, 4096, shuffle=shuffle)
    batches = read_ahead(replace(launch.reading(0, 1, range(order.steps)), order=order))
    start = time.perf_counter()
    return sum(len(batch.labels) for batch in batches) / (time.perf_counter() - start)


def main() -> None:
    reuse_freed_memory()  # as the command does
    cores, rates = len(workload.CORES), {}
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(cores, get_context("spawn"), reuse_freed_memory) as pool,
        connected(Resources()),
    ):
        (path,) = api.synth(folder, PEER_ROWS)
        measures = {
            "one core: ctrdist": ours_on_one_core,
            "one core: tsv_to_npys": lambda: theirs(pool, path, 1),
            "all cores: ctrdist in threads": lambda: ours(in_process),
            "all cores: tsv_to_npys": lambda: theirs(pool, path, cores),
            "all cores: ctrdist on Ray": lambda: ours(spread),
            "all cores: tsv_to_npys again": lambda: theirs(pool, path, cores),
            "reading in one process: shuffled": lambda: reading(True),
            "reading in one process: in order": lambda: reading(False),
        }
        for _ in range(1 + ROUNDS):
            for name, measure in measures.items():
                rates.setdefault(name, []).append(measure())
    print(workload.hardware())
    warm = [(name, values[1:]) for name, values in rates.items()]
    for pair in zip(warm[::2], warm[1::2], strict=True):
        print("\n".join(f"{name}: {workload.spread(values)} rows/s" for name, values in pair))
        print(f"  ratio: {median(pair[0][1]) / median(pair[1][1]):.2f}")


if __name__ == "__main__":
    main()

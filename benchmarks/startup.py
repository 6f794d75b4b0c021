"""The time from `ctrdist train` to the end of its first step, against the last release.

    python -m benchmarks.startup

The reference job on 1 and on 2 workers, with prepared data and no compiling.
"""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks import workload
from ctrdist.prepare.summary import aligned
from ctrdist.stored.history import read_lines

ROUNDS = 5


def imports() -> float:
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-c", "import torch, torchrec"], check=True, capture_output=True
    )
    return time.perf_counter() - start


def first_step(checkout: str, workers: int) -> float:
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryFile() as log:
        keys = [*workload.overrides(), f"run_dir={run}", "train.compile=false", "log.every_steps=1"]
        command = [sys.executable, "-m", "ctrdist", "train", workload.RECIPE, *keys]
        options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": checkout}, "stderr": log}
        start = time.time()
        with subprocess.Popen([*command, f"resources.workers={workers}"], **options) as process:
            while not (lines := read_lines(run)):
                assert process.poll() is None
                time.sleep(0.1)
            process.kill()
        time.sleep(1)  # until its workers have ended
    return lines[0]["time"] - start


def main() -> None:
    checkouts = workload.released(), str(Path(__file__).parents[1])
    for path in checkouts:  # as pip does when it installs
        compileall.compile_dir(f"{path}/ctrdist", quiet=1)
    rows = [["workers", f"{workload.RELEASE}, s", "now, s", "ratio"]]
    for workers in (1, 2):
        turns = [[first_step(path, workers) for path in checkouts] for _ in range(1 + ROUNDS)]
        then, now = zip(*turns[1:], strict=True)  # the first prepares the data
        times = [workload.spread(own, ".1f") for own in (then, now)]
        rows.append([str(workers), *times, f"{median(now) / median(then):.2f}"])
    print(workload.hardware(), aligned(rows), sep="\n")
    print(f"import torch, torchrec: {workload.spread([imports() for _ in range(3)], '.1f')} s")


if __name__ == "__main__":
    main()

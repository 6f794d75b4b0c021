"""The time from `ctrdist train` to the end of its first step.

    python -m benchmarks.startup

The reference job on 1 and on 2 workers, with prepared data and no compiling.
"""

import compileall
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ctrdist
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


def first_step(workers: int) -> float:
    with tempfile.TemporaryDirectory() as run, tempfile.TemporaryFile() as log:
        keys = [*workload.overrides(), f"run_dir={run}", "train.compile=false", "log.every_steps=1"]
        command = [sys.executable, "-m", "ctrdist", "train", workload.RECIPE, *keys]
        start = time.time()
        with subprocess.Popen([*command, f"resources.workers={workers}"], stderr=log) as process:
            while not (lines := read_lines(run)):
                assert process.poll() is None
                time.sleep(0.1)
            process.kill()
        time.sleep(1)  # until its workers have ended
    return lines[0]["time"] - start


def main() -> None:
    compileall.compile_dir(Path(ctrdist.__file__).parent, quiet=1)  # as pip does when it installs
    rows = [["workers", "seconds"]]
    for workers in (1, 2):
        seconds = [first_step(workers) for _ in range(1 + ROUNDS)]
        rows.append([str(workers), workload.spread(seconds[1:], ".1f")])  # the first prepares
    print(workload.hardware(), aligned(rows), sep="\n")
    print(f"import torch, torchrec: {workload.spread([imports() for _ in range(3)], '.1f')} s")


if __name__ == "__main__":
    main()

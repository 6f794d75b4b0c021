"""Whether this checkout prepares, trains or scores one row more slowly than another commit.

    python -m benchmarks.regression COMMIT

Each runs in a process of its own, on the same installed packages, and they take turns.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks import workload
from ctrdist.prepare.summary import aligned

ROOT = Path(__file__).parents[1]
ROWS = 500_000
MEASURES = {
    "prepare": ("`prepare`, hashed ids, rows/s", 25),
    "count_and_prepare": ("`prepare`, with vocabularies, rows/s", 9),
    "train": ("`train` from Parquet, rows/s", 7),
    "train_compiled": ("`train`, compiled, rows/s", 5),
    "score": ("one row, calls/s", 25),
}
"""Each function of `regression_side`, with its title and its number of rounds."""


def checkout_of(commit: str) -> str:
    path = f"{workload.folder()}/{commit}"
    if not os.path.exists(path):
        archive = ["git", "-C", str(ROOT), "archive", f"--prefix={commit}/", commit]
        packed = subprocess.run(archive, check=True, capture_output=True).stdout
        subprocess.run(["tar", "-x", "-C", workload.folder()], input=packed, check=True)
    return path


@contextlib.contextmanager
def side(checkout: str) -> Iterator[Callable[[str], float]]:
    """Gives a function that takes one measure with that checkout's code."""
    script = Path(__file__).with_name("regression_side.py")
    command = [sys.executable, "-P", script, workload.RECIPE, workload.synthetic(ROWS), str(ROWS)]
    with (
        tempfile.TemporaryDirectory(dir=workload.folder()) as scratch,
        open(f"{scratch}/log", "w+") as log,
        subprocess.Popen(
            command,
            cwd=scratch,
            env=os.environ | {"PYTHONPATH": checkout},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        ) as process,
    ):

        def measure(name: str) -> float:
            print(name, file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"{checkout} failed:\n{log.read()[-3000:]}")
            return float(answer)

        yield measure


def main(commit: str, *names: str) -> None:
    rows = [["", commit, "this checkout", "its share of the time"]]
    with side(checkout_of(commit)) as theirs, side(str(ROOT)) as ours:
        for name in names or MEASURES:
            title, rounds = MEASURES[name]
            turns = [(theirs(name), ours(name)) for _ in range(1 + rounds)]
            their_rates, our_rates = zip(*turns[1:], strict=True)  # the first turn warms up
            share = median(their / our for their, our in turns[1:])
            rates = workload.spread(their_rates), workload.spread(our_rates)
            rows.append([title, *rates, f"{share:.2f}"])
    print(workload.hardware(), aligned(rows), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

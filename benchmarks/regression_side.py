"""One side of `benchmarks.regression`. It uses only released names, so any commit can run it.

For each line with the name of a measure, it prints that measure's rate.
"""

import csv
import functools
import glob
import itertools
import os
import sys
import tempfile
import time

from ctrdist import Predictor, api, cli

NUMBERS = [f"I{i}" for i in range(1, 14)]
IDS = [f"C{i}" for i in range(1, 27)]
VOCABULARIES = "features.ids={hash_size: null, min_count: 2}"


def keys(run: str) -> list[str]:
    return [RECIPE, f"data.train={DATA}", f"run_dir={run}", "train.epochs=1"]


def prepare(*overrides: str) -> float:
    with tempfile.TemporaryDirectory(dir=".") as run:
        start = time.perf_counter()
        api.prepare(*keys(run), *overrides)
        return int(ROWS) / (time.perf_counter() - start)


def count_and_prepare() -> float:
    return prepare(VOCABULARIES)


def train(compiled: bool = False) -> float:
    with tempfile.TemporaryDirectory(dir=".") as run:
        result = api.train(*keys(run), "data.prepared_dir=prepared", f"train.compile={compiled}")
    return result["rows_per_second"]


def train_compiled() -> float:
    return train(compiled=True)


@functools.cache
def predictor_and_rows() -> tuple[Predictor, list[dict]]:
    api.train(*keys("run"), VOCABULARIES, "train.compile=false")
    api.export("run", "bundle")
    with open(glob.glob(f"{DATA}/*")[0]) as file:
        lines = csv.DictReader(file, ["label", *NUMBERS, *IDS], delimiter="\t")
        rows = [
            {name: float(line[name]) if line[name] else None for name in NUMBERS}
            | {name: line[name] for name in IDS}
            for line in itertools.islice(lines, 500)
        ]
    return Predictor("bundle"), rows


def score() -> float:
    predictor, rows = predictor_and_rows()
    start = time.perf_counter()
    for row in rows:
        predictor.predict([row])
    return len(rows) / (time.perf_counter() - start)


if __name__ == "__main__":
    RECIPE, DATA, ROWS = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.argv = ["ctrdist", "recipes", "recipes"]
    cli.run()  # any command, for the allocator settings that the entry point makes
    for line in sys.stdin:
        print(globals()[line.strip()](), file=answers, flush=True)

"""What an update's checks add to its time, against df70baf, whose updates have none.

    python -m benchmarks.checking

Both go on from their own chain, with the reference model on vocabularies, for one epoch. That
release already scores the new rows first, so it is also timed without that.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks import workload
from ctrdist import api

DAY_ROWS, ROUNDS = 400_000, 5
GROWING = "features.ids={hash_size: null, min_count: 2}", "train.compile=false"
# It runs in either checkout, and prints the seconds of an update and of its first scoring.
UPDATE = """
import sys, time
from ctrdist import api, process
from ctrdist.run import start, worker
process.reuse_freed_memory()
scoring, evaluate = [0], getattr(start, "evaluate", None)
def timed(*arguments):
    began = time.perf_counter()
    metrics = evaluate(*arguments)
    scoring[0] += time.perf_counter() - began
    return metrics
start.evaluate = timed
began = time.perf_counter()
api.update(*sys.argv[1:])
print(time.perf_counter() - began, scoring[0])
"""


def python(checkout: str, *arguments: str) -> str:
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=checkout, check=True, capture_output=True, text=True).stdout


def main() -> None:
    checkouts = {"old": workload.released("df70baf"), "new": str(Path(__file__).parents[1])}
    ratios: dict[str, list[float]] = {"with": [], "without": []}
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        days = [api.synth(f"{folder}/rows/{day}", DAY_ROWS, day)[0] for day in range(2 + ROUNDS)]
        for name, checkout in checkouts.items():
            keys = f"run_dir={folder}/{name}-0", f"data.train={days[0]}", *GROWING
            python(checkout, "-m", "ctrdist", "train", workload.RECIPE, *keys)
        for day in range(1, len(days)):
            seconds = {}
            for name, checkout in checkouts.items():
                places = f"{folder}/{name}-{day - 1}", days[day], f"{folder}/{name}-{day}"
                seconds[name] = list(map(float, python(checkout, "-c", UPDATE, *places).split()))
            (old, scoring), (new, _) = seconds["old"], seconds["new"]
            print(f"day {day}: {old:.1f} s, of which scoring {scoring:.1f}; with checks {new:.1f}")
            if day > 1:  # the first update has no held-out rows of the day before to train on
                ratios["with"].append(new / old)
                ratios["without"].append(new / (old - scoring))
    print(workload.hardware())
    for name, values in ratios.items():
        print(f"against an update {name} the first scoring: {workload.spread(values, '.2f')}×")
    print(f"the checks add {median(ratios['with']) - 1:.0%}")


if __name__ == "__main__":
    main()

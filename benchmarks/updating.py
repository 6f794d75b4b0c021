"""What `tables.l2` adds to a step, and how an update's time changes with the days before it.

    python -m benchmarks.updating

The updates are of the reference model with vocabularies, whose ids expire after two days.
"""

import tempfile
import time
from statistics import median

from benchmarks import speed, workload
from ctrdist import api, storage
from ctrdist.base.process import reuse_freed_memory
from ctrdist.prepare.summary import aligned

DAYS, DAY_ROWS = 12, 100_000
GROWING = "features.ids={hash_size: null, min_count: 2, expire_after: 2}", "train.compile=false"


def updates() -> list[list[str]]:
    rows = [["day", "rows", "checkpoint, MB", "seconds"]]
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        (first,) = api.synth(f"{folder}/rows/0", DAY_ROWS)
        api.train(workload.RECIPE, f"run_dir={folder}/0", f"data.train={first}", *GROWING)
        for day in range(1, DAYS + 2):
            count = DAY_ROWS * (1 if day <= DAYS else 4)
            data, start = api.synth(f"{folder}/rows/{day}", count, day), time.perf_counter()
            api.update(f"{folder}/{day - 1}", data, run := f"{folder}/{day}")
            seconds = time.perf_counter() - start
            size = sum(file.size for file in storage.find(f"{run}/checkpoints"))
            rows.append([str(day), f"{count:,}", f"{size / 1e6:.1f}", f"{seconds:.1f}"])
    return rows


def main() -> None:
    reuse_freed_memory()
    penalties = {name: f"tables.l2={l2}" for name, l2 in (("without", 0), ("with", 0.1))}
    steps = {name: speed.ours(4096, [workload.CORES], key) for name, key in penalties.items()}
    rates, table = speed.interleaved(steps, 15), updates()
    print(workload.hardware())
    for name, values in rates.items():
        print(f"{name} tables.l2: {workload.spread(values)} rows/s")
    print(f"a step with it costs {median(rates['without']) / median(rates['with']):.2f}×")
    print(aligned(table))


if __name__ == "__main__":
    main()

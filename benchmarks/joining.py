"""`ctrdist prepare` on a log with two side tables, a history and `last_of`, at two sizes.

    python -m benchmarks.joining [EVENTS]

The users grow with the events. In a third log, of twice the smaller size, one user has a million.
"""

import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks import memory, workload

ITEMS, EVENTS_PER_USER, FILE_ROWS = 50_000, 100, 500_000
HISTORY = {"kind": "sequence", "target": "item", "max_length": 20}
FEATURES = {
    "ids": {"columns": ["user", "item", "city", "category"]},
    "history": HISTORY | {"built": {"by": "user", "where": "label"}},
}


def write_log(folder: str, events: int, of_one_user: int) -> None:
    random, users = np.random.default_rng(0), events // EVENTS_PER_USER
    for start in range(0, events, FILE_ROWS):
        count = min(FILE_ROWS, events - start)
        is_of_one_user = random.random(count) < of_one_user / events
        columns = {
            "user": np.where(is_of_one_user, 0, random.integers(users, size=count)),
            "item": random.zipf(1.1, count) % ITEMS,
            "time": 1_700_000_000 + start + random.integers(2 * FILE_ROWS, size=count),
            "label": random.random(count) < 0.3,
        }
        pq.write_table(pa.table(columns), f"{folder}/log-{start}.parquet")
    for key, column, count in (("user", "city", users), ("item", "category", ITEMS)):
        side = pa.table({key: np.arange(count), column: random.integers(500, size=count)})
        pq.write_table(side, f"{folder}/{key}.parquet")


def measure(events: int, of_one_user: int = 0) -> tuple[float, int]:
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        write_log(folder, events, of_one_user)
        data = {
            "train": f"{folder}/log-*",
            "time": "time",
            "join": {key: f"{folder}/{key}.parquet" for key in ("user", "item")},
            "split": {"last_of": "user", "valid": 1},
        }
        with open(f"{folder}/job.yaml", "w") as file:
            yaml.safe_dump({"run_dir": f"{folder}/run", "data": data, "features": FEATURES}, file)
        seconds, peak = memory.watch("prepare", f"{folder}/job.yaml", every=0.2)
    print(f"{events:,} events, {of_one_user:,} of one user: {seconds:.0f} s, {peak / 1e6:,.0f} MB")
    return seconds, peak


def main() -> None:
    events = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    small, large = measure(events), measure(10 * events)
    measure(2 * events, of_one_user=1_000_000)
    print(workload.hardware())
    print(f"time: {large[0] / small[0]:.1f}×, memory: {large[1] / small[1]:.2f}×")


if __name__ == "__main__":
    main()

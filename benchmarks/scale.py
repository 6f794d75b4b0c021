"""Prepare and one epoch on 3 and on 30 million rows: their time, peak memory and disk.

    python -m benchmarks.scale

It needs 11 GB of disk.
"""

import tempfile

from benchmarks import workload
from benchmarks.memory import watch
from ctrdist import api, storage
from ctrdist.prepare.summary import aligned


def measure(rows: int) -> list[float]:
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        api.synth(f"{folder}/rows", rows)
        job = (workload.RECIPE, f"data.train={folder}/rows", f"run_dir={folder}/run")
        prepare, train = watch("prepare", *job), watch("train", *job)
        sizes = [
            sum(f.size for f in storage.find(f"{folder}/{p}")) for p in ("rows", "run/prepared")
        ]
    seconds = [prepare[0], train[0], prepare[0] + train[0]]
    return [*seconds, *(size / 1e9 for size in (prepare[1], train[1], *sizes))]


def main() -> None:
    names = ["prepare, s", "train, s", "both, s", "prepare's peak, GB", "train's peak, GB"]
    columns = zip(
        [*names, "raw, GB", "prepared, GB"], measure(3 * 10**6), measure(3 * 10**7), strict=True
    )
    rows = [[name, f"{a:,.2f}", f"{b:,.2f}", f"{b / a:.2f}×"] for name, a, b in columns]
    print(workload.hardware(), aligned([["", "3M rows", "30M rows", ""], *rows]), sep="\n")


if __name__ == "__main__":
    main()

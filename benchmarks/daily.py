"""Chains of daily updates on KuaiRand with default settings, and the broken days that they stop.

    python -m benchmarks.daily [--last-day 11] [--with-outcomes]

Run it where `data/kuairand` is. The day after the last one is scored by each chain, and by one
`fit` on all days. `--with-outcomes` keeps `long_view` and `is_like`, which give the click away.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import pandas as pd

import ctrdist
from benchmarks import broken_days
from benchmarks.broken_days import LABEL
from ctrdist import api
from ctrdist.errors import Rejected
from ctrdist.prepare.summary import aligned


def write_days(folder: Path, with_outcomes: bool) -> dict[int, Path]:
    days = {number: folder / f"day_{number}.parquet" for number in range(1, 13)}
    for path in days.values():
        rows = pd.read_parquet(f"data/kuairand/{path.name}")
        rows.drop(columns=[] if with_outcomes else ["long_view", "is_like"]).to_parquet(path)
    return days


def from_init(days: dict[int, Path], runs: Path) -> int:
    """Trains the first run, and gives the last day that it has had."""
    api.init(days[1], runs / "job.yaml", label=LABEL)
    api.train(runs / "job.yaml", f"run_dir={runs}/1")
    return 1


def with_a_split_by_time(days: dict[int, Path], runs: Path) -> int:
    split = {"column": "time_ms", "valid_from": int(pd.read_parquet(days[3]).time_ms.min())}
    job = {"data": {"split": split}}
    ctrdist.fit([days[1], days[2], days[3]], label=LABEL, job=job, run_dir=runs / "3")
    return 3


def with_validation_rows(days: dict[int, Path], runs: Path) -> int:
    valid = pd.read_parquet(days[3])
    ctrdist.fit([days[1], days[2]], label=LABEL, valid=valid, run_dir=runs / "2")
    return 2


def is_stopped(run: Path, rows: pd.DataFrame, scratch: Path) -> bool:
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    rows.to_parquet(scratch / "rows.parquet")
    try:
        api.update(run, scratch / "rows.parquet", scratch / "run")
    except Rejected as rejection:
        print(rejection)
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--last-day", type=int, default=11)
    parser.add_argument("--with-outcomes", action="store_true")
    options = parser.parse_args()
    last = options.last_day
    with tempfile.TemporaryDirectory() as scratch:
        days = write_days(folder := Path(scratch), options.with_outcomes)
        whole = ctrdist.fit([days[number] for number in range(1, last + 1)], label=LABEL)
        chains = [["first job", "AUC", "one fit", "95% interval of the difference"]]
        for first in (from_init, with_a_split_by_time, with_validation_rows):
            runs = folder / first.__name__
            for number in range(first(days, runs) + 1, last + 1):  # a stopped day would raise
                api.update(runs / str(number - 1), days[number], runs / str(number))
            auc = api.compare(whole.path, runs / str(last), days[last + 1])["auc"]
            interval = "{:+.4f} to {:+.4f}".format(*auc["interval"])
            chains.append([first.__name__, f"{auc['b']:.4f}", f"{auc['a']:.4f}", interval])
        stopped = [["broken day", "as day 2", f"as day {last}"]]
        for name, broken in (broken_days.KNOWN | broken_days.OTHERS).items():
            stopped.append([name])
            for number in (2, last):
                rows = broken(pd.read_parquet(days[number]), pd.read_parquet(days[number - 1]))
                run = folder / "from_init" / str(number - 1)
                stopped[-1].append("stopped" if is_stopped(run, rows, folder / "bad") else "taken")
    print(aligned(chains), aligned(stopped), sep="\n\n")


if __name__ == "__main__":
    main()

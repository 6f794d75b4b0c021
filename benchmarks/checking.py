"""The share of an update's time that goes to its two checks.

    python -m benchmarks.checking

A chain of the reference model on vocabularies. The first check includes scoring the new rows.
"""

import tempfile
import time
from collections.abc import Callable
from unittest import mock

from benchmarks import workload
from ctrdist import api
from ctrdist.base.process import reuse_freed_memory
from ctrdist.launch import finish, start

DAY_ROWS, ROUNDS = 400_000, 5
GROWING = "features.ids={hash_size: null, min_count: 2}", "train.compile=false"


def share_of_the_checks(run: str, day: str, new_run: str) -> float:
    seconds = []

    def timed(check: Callable) -> Callable:
        def run_check(*arguments: object) -> None:
            began = time.perf_counter()
            check(*arguments)
            seconds.append(time.perf_counter() - began)

        return run_check

    with (
        mock.patch.object(start, "check_day", timed(start.check_day)),
        mock.patch.object(finish, "check_new_model", timed(finish.check_new_model)),
    ):
        began = time.perf_counter()
        api.update(run, day, new_run)
        return sum(seconds) / (time.perf_counter() - began)


def main() -> None:
    reuse_freed_memory()
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        days = [api.synth(f"{folder}/rows/{day}", DAY_ROWS, day)[0] for day in range(2 + ROUNDS)]
        api.train(workload.RECIPE, f"run_dir={folder}/0", f"data.train={days[0]}", *GROWING)
        shares = [
            share_of_the_checks(f"{folder}/{day - 1}", days[day], f"{folder}/{day}")
            for day in range(1, len(days))
        ]
    print(workload.hardware())
    # The first update has no held-out rows of the day before to train on.
    print(f"the checks take {workload.spread(shares[1:], '.0%')} of an update")


if __name__ == "__main__":
    main()

"""Made-up days of a click log, and the chain that `init`'s job begins on them."""

import numpy as np
import pandas as pd

from ctrdist import api

ROWS = 3000
ONE_THREAD = "resources.cpus_per_worker=1"


def rows_of_day(number, rows=ROWS, shift=0.0):
    """About a fifth are clicks. `shift` is added to their logit."""
    random = np.random.default_rng([7, number])
    tastes, appeal = np.random.default_rng(7).normal(size=(2, 200))
    user, item = random.integers(150, size=rows), random.integers(40, size=rows)
    price = random.lognormal(2, 1, rows).round(3)
    logit = tastes[user] + 1.5 * appeal[item] - 0.3 * np.log(price) - 1 + shift
    return pd.DataFrame(
        {
            "time": 1_700_000_000 + 86_400 * number + np.arange(rows),
            "user": [f"u{i}" for i in user],
            "item": [f"i{i}" for i in item],
            "device": random.choice(["phone", "tablet", "desk"], rows),
            "price": price,
            "click": (random.logistic(size=rows) < logit).astype(int),
        }
    )


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows.to_parquet(path, index=False)
    return path


def first_run(folder, *overrides, rows=None):
    data = write(folder / "logs/1/rows.parquet", rows_of_day(1) if rows is None else rows)
    api.init(data, folder / "job.yaml", label="click")
    api.train(folder / "job.yaml", f"run_dir={folder}/runs/1", ONE_THREAD, *overrides)
    return folder / "runs/1"


def update(run, rows, folder, *overrides, accept=False):
    """Gives the result. The rows and the new run go into `folder`."""
    data = write(folder / "rows.parquet", rows)
    return api.update(run, data, folder / "run", *overrides, accept=accept)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

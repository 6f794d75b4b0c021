"""ctrdist, LightGBM and CatBoost with no settings, on the same rows of six real sets.

    pip install catboost lightgbm
    python -m benchmarks.defaults [--data data] [--results runs/defaults.jsonl]

It prints the table of docs/models.md. Each fit is added to the results file as it ends, and one
that is already there is not run again. All of them take three hours on one core.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.real_sets import SETS, RealSet
from benchmarks.trees import catboost_scores, lightgbm_scores

SIZES = ("full", "sample")
_KEY = ["size", "set", "contender", "seed"]


def ctrdist_scores(rows: RealSet, seed: int, threads: int) -> np.ndarray:
    import ctrdist

    job = {
        "data": {"split": {"seed": seed}},
        "train": {"seed": seed},
        "resources": {"device": "cpu", "cpus_per_worker": threads},
    }
    return ctrdist.fit(rows.train, label="label", job=job).predict(rows.test)


CONTENDERS = {"ctrdist": ctrdist_scores, "lightgbm": lightgbm_scores, "catboost": catboost_scores}


def measured(contender: str, rows: RealSet, seed: int, threads: int) -> dict[str, float]:
    """The CPU time is that of all threads, for fitting and scoring. No contender forks."""
    start = time.process_time()
    scores = CONTENDERS[contender](rows, seed, threads)
    seconds = time.process_time() - start
    labels = rows.test.label.astype(int)
    return {
        "auc": roc_auc_score(labels, scores),
        "logloss": log_loss(labels, scores),
        "cpu_seconds": seconds,
    }


def read_results(path: Path) -> pd.DataFrame:
    return pd.read_json(path, lines=True) if path.exists() else pd.DataFrame(columns=_KEY)


def table(results: pd.DataFrame, size: str) -> str:
    """AUC / log loss / CPU seconds. The times are of seed 0, and the rest is the seeds' mean."""
    of_size = results[results["size"] == size]
    cells = of_size.groupby(["contender", "set"])[["auc", "logloss"]].mean()
    cells["seconds"] = of_size[of_size.seed == 0].groupby(["contender", "set"]).cpu_seconds.mean()
    overall = cells.groupby("contender").agg({"auc": "mean", "logloss": "mean", "seconds": "sum"})
    contenders = [name for name in CONTENDERS if name in overall.index]
    rows = {name: cells.xs(name, level="set") for name in SETS if name in set(of_size["set"])}
    lines = [[size, *contenders], ["---"] * (1 + len(contenders))]
    for name, row in (rows | {"mean, and summed time": overall}).items():
        figures = row.reindex(contenders).itertuples(index=False)
        lines.append([name, *("{:.4f} / {:.4f} / {:,.0f}".format(*cell) for cell in figures)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--results", type=Path, default=Path("runs/defaults.jsonl"))
    parser.add_argument("--sets", choices=SETS, nargs="+", default=list(SETS))
    parser.add_argument("--sizes", choices=SIZES, nargs="+", default=SIZES)
    parser.add_argument("--contenders", choices=CONTENDERS, nargs="+", default=list(CONTENDERS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for seed, name in itertools.product(options.seeds, options.sets):
        full = SETS[name](options.data / name)
        for size, contender in itertools.product(options.sizes, options.contenders):
            key = dict(zip(_KEY, (size, name, contender, seed), strict=True))
            if key in read_results(options.results)[_KEY].to_dict("records"):
                continue
            rows = full if size == "full" else full.sample(seed)
            line = json.dumps(key | measured(contender, rows, seed, options.threads))
            print(line, flush=True)
            with options.results.open("a") as results:
                print(line, file=results)
    for size in options.sizes:
        print(f"\n{table(read_results(options.results), size)}")


if __name__ == "__main__":
    main()

"""What the defaults must get right, besides the sets of `benchmarks.defaults`.

    python -m benchmarks.hard_cases [--data data] [interaction] [tasks] [step]

`interaction`: each of ten seeds must find a pattern that no single column shows.
`tasks`: each of KuaiRand's tasks must do as well beside the others as alone.
`step`: on rows like Criteo's, ranked numbers must cost a step little more than plain buckets.
"""

import argparse
import statistics
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import ctrdist
from benchmarks import speed, workload
from benchmarks.real_sets import kuairand_days

TASKS = ["is_click", "long_view", "is_like"]


def interacting_rows(count: int, seed: int) -> pd.DataFrame:
    """Like the tutorial's, but only the pair of user and ad matters. `chance` is the truth."""
    random = np.random.default_rng(seed)
    user, ad = random.integers(300, size=count), random.integers(60, size=count)
    chance = 0.05 + 0.4 * (user % 3 == ad % 3)
    columns = {
        "user": np.char.add("u", user.astype(str)),
        "ad": np.char.add("a", ad.astype(str)),
        "device": random.choice(["phone", "desktop"], count),
        "price": random.uniform(1, 40, count).round(2),
        "clicked": (random.random(count) < chance).astype(int),
    }
    return pd.DataFrame(columns | {"chance": chance})


def interaction(rows: int) -> None:
    test = interacting_rows(20_000, seed=100)
    print(f"The true chances have an AUC of {roc_auc_score(test.clicked, test.chance):.3f}")
    for seed in range(10):
        train = interacting_rows(rows, seed).drop(columns="chance")
        model = ctrdist.fit(train, label="clicked", job={"train": {"seed": seed}})
        print(f"seed {seed}: {roc_auc_score(test.clicked, model.predict(test)):.3f}", flush=True)


def tasks(folder: Path) -> None:
    train, test = kuairand_days(folder, 1, 10), kuairand_days(folder, 11, 12)
    together = ctrdist.fit(train, label=TASKS).evaluate(test)["tasks"]
    for task in TASKS:
        others = [other for other in TASKS if other != task]
        alone = ctrdist.fit(train.drop(columns=others), label=task).evaluate(test)
        print(f"{task}: {together[task]['auc']:.4f} together, {alone['auc']:.4f} alone", flush=True)


def step() -> None:
    """From five million rows on, `init` writes the reference workload's head and batch."""
    rows = workload.overrides(rows=100_000)
    contenders = {
        buckets: speed.contender(
            4096,
            [workload.CORES[:1]],
            kind="ours",
            job=workload.RECIPE,
            overrides=[*rows, f"features.counts.buckets={buckets}"],
        )
        for buckets in ("log_squared", "ranked")
    }
    rates = speed.interleaved(contenders, rounds=9)
    pairs = zip(rates["log_squared"], rates["ranked"], strict=True)
    print(f"A step with ranked numbers takes {statistics.median(a / b for a, b in pairs):.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["interaction", "tasks", "step"])
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--rows", type=int, default=50_000, help="of the interaction")
    options = parser.parse_args()
    if "interaction" in options.cases:
        interaction(options.rows)
    if "tasks" in options.cases:
        tasks(options.data / "kuairand")
    if "step" in options.cases:
        step()


if __name__ == "__main__":
    main()

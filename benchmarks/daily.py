"""KuaiRand's day 12, scored by a chain of daily updates and by one run over the same days.

    python -m benchmarks.daily

Run it where `data/kuairand` is.
"""

import tempfile

from ctrdist import api
from ctrdist.config import recipes

RECIPE, DAYS = recipes.folder() / "kuairand/daily.yaml", "data/kuairand/day_{}.parquet"


def main() -> None:
    with tempfile.TemporaryDirectory() as runs:
        api.train(RECIPE, f"run_dir={runs}/1")
        for day in range(2, 12):
            api.update(f"{runs}/{day - 1}", DAYS.format(day), f"{runs}/{day}")
        days = [DAYS.format(day) for day in range(1, 12)]
        api.train(RECIPE, f"run_dir={runs}/all", f"data.train={days}")
        auc = api.compare(f"{runs}/all", f"{runs}/11", DAYS.format(12))["auc"]
    print(f"one run: {auc['a']:.4f}; daily updates: {auc['b']:.4f}")
    print("95% interval of the difference: {:+.4f} to {:+.4f}".format(*auc["interval"]))


if __name__ == "__main__":
    main()

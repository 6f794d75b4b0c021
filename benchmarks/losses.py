"""What each `train.loss` does to NDCG@10 and to calibration, on real rows.

    python -m benchmarks.losses

Neither set logs its requests. So a list is a KuaiRand user's videos of one day, or an ML-1M user's
ratings of one minute. Each user's newest lists are held out. It needs CTRDIST_TEST_DATA.
"""

import os
from pathlib import Path

import pandas as pd

import ctrdist
from ctrdist import api
from ctrdist.config.training import LOSSES

DATA = Path(os.environ.get("CTRDIST_TEST_DATA", "data"))


def kuairand() -> pd.DataFrame:
    rows = pd.concat(map(pd.read_parquet, sorted(DATA.glob("kuairand/*.parquet"))))
    rows = rows.rename(columns={"user_id": "user", "is_click": "label", "time_ms": "time"})
    rows = rows.drop(columns=["long_view", "is_like", "history"])
    return rows.assign(request=rows.groupby(["user", rows.time // 86_400_000]).ngroup())


def ml1m() -> pd.DataFrame:
    rows = pd.read_csv(DATA / "ml1m/events.csv")
    request = rows.groupby(["user", rows.time // 60]).ngroup()
    return rows.drop(columns="rating").assign(label=rows.rating >= 4, request=request)


def main() -> None:
    for name, read in {"KuaiRand": kuairand, "ML-1M": ml1m}.items():
        rows = read()
        split = {"last_of": "user", "valid": 0.15, "test": 0.15}
        job = {
            "data": {"time": "time", "group": "request", "split": split},
            "validation": {"metric": "ndcg@10"},
        }
        models = {
            loss: ctrdist.fit(rows, label="label", job=job | {"train": {"loss": loss, "epochs": 4}})
            for loss in LOSSES
        }
        baseline = models["pointwise"].path
        for loss, model in models.items():
            paired = api.compare(baseline, model.path, f"{baseline}/held_out/test-*")
            low, high = paired["ndcg@10"]["interval"]
            print(
                f"{name}, {loss}: NDCG@10 {paired['ndcg@10']['b']:.4f} ({low:+.4f} to {high:+.4f}),"
                f" AUC {paired['auc']['b']:.4f}, calibration {paired['calibration']['b']:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

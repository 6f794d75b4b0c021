"""Trains retrieval recipes, and scores what `ctrdist recommend` writes for their test users.

    python -m benchmarks.retrieval RECIPE...      (such as ml1m/hstu, in a folder that has data/)

Each figure is a mean over users. With one test item for each, recall is the hit rate.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from ctrdist import api
from ctrdist.config import recipes
from ctrdist.config.job import Job
from ctrdist.config.load import load_job


def rows_to_test(job: Job) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The rows to recommend for, and the events that are to be found."""
    if job.data.split.test:
        events = pd.concat(map(pd.read_parquet, Path(job.folder.held_out).glob("test-*")))
        return events.drop(columns="item"), events[["user", "item"]]
    events = pd.read_csv(job.data.train[0].replace("train.csv", "test.csv"), dtype=str)
    return events[["user"]].drop_duplicates(), events


def figures(lists: pd.DataFrame, events: pd.DataFrame, top: int) -> str:
    hits = lists.merge(events)
    wanted = events.groupby("user").size()
    recall = (hits.groupby("user").size() / wanted).fillna(0)
    best = (1 / np.log2(np.arange(top) + 2)).cumsum()[wanted.clip(upper=top) - 1]
    gains = (1 / np.log2(hits["rank"] + 1)).groupby(hits.user).sum()
    ndcg = gains.reindex(wanted.index, fill_value=0) / best
    return f"recall@{top} {recall.mean():.4f}, NDCG@{top} {ndcg.mean():.4f}, {len(wanted):,} users"


def main() -> None:
    for name in sys.argv[1:]:
        job = load_job(recipes.folder() / f"{name}.yaml")
        api.train(job)
        rows, events = rows_to_test(job)
        top = job.validation.top or 10
        with tempfile.TemporaryDirectory() as folder:
            api.export(job.run_dir, f"{folder}/bundle")
            api.recommend(f"{folder}/bundle", rows, f"{folder}/lists.parquet", top, keep="user")
            print(f"{name}: {figures(pd.read_parquet(f'{folder}/lists.parquet'), events, top)}")


if __name__ == "__main__":
    main()

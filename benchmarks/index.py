"""The index against the exact search, on a trained model with a million items.

    python -m benchmarks.index [ITEMS]

The log is made up. Users and items are random points in 16 dimensions, with no clusters that would
suit the index, and a user chooses the best of 16 random items. The measured users are not those
that export tunes the index for.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from statistics import median

import numpy as np
import psutil
import pyarrow as pa
import requests
import torch

import ctrdist
from benchmarks import workload
from ctrdist.export.read import open_bundle
from ctrdist.formats.parse import parse
from ctrdist.score.index import NO_PAIRS, TUNED_TOP, ExactSearch, IndexSearch, recall_of
from ctrdist.score.recommender import Recommender
from ctrdist.score.vectors import BundleVectors
from ctrdist.suggest.reading import chunks_to_score
from tests.serve.served import served

USERS, EVENTS, TASTES, QUERIES = 20_000, 1_500_000, 16, 200
FEATURES = {"user": {}, "item": {}, "taste": {"kind": "vector"}}


def write_bundles(folder: str, item_count: int) -> None:
    random = np.random.default_rng(0)
    users, items = (random.standard_normal((n, TASTES), np.float32) for n in (USERS, item_count))
    user = random.integers(USERS, size=EVENTS)
    offers = random.integers(item_count, size=(16, EVENTS))
    best = np.argmax([(users[user] * items[offer]).sum(1) for offer in offers], 0)
    log = pa.table({"user": user, "item": offers[best, np.arange(EVENTS)]})
    tastes = pa.FixedSizeListArray.from_arrays(items.ravel(), TASTES)
    join = {"item": pa.table({"item": np.arange(item_count), "taste": tastes})}
    job = {"features": FEATURES, "train": {"epochs": 1}}
    retrieval = {"task": "retrieval", "retrieval": {"user": "user", "item": "item"}}
    retriever = ctrdist.fit(log, join=join, job=job | retrieval)
    start = time.perf_counter()
    retriever.export(f"{folder}/bundle")
    print(f"export: {time.perf_counter() - start:.0f} s")

    labels = np.arange(100_000) % 2
    item = np.where(labels, log["item"][: len(labels)], offers[0, : len(labels)])
    impressions = pa.table({"user": user[: len(labels)], "item": item, "label": labels})
    ctrdist.fit(impressions, join=join, job=job).export(f"{folder}/ranker")


def milliseconds(call: Callable[[int], object]) -> float:
    times = []
    for query in range(QUERIES):
        start = time.perf_counter()
        call(query)
        times.append(1000 * (time.perf_counter() - start))
    return median(times)


def compare_searches(uri: str) -> None:
    bundle = open_bundle(uri)
    recommender, vectors = Recommender(bundle), BundleVectors(bundle)
    (chunk,) = chunks_to_score({"user": [*range(QUERIES)]}, recommender.job.data, ["user"])
    raw = parse(chunk, recommender.columns.wanted, "")
    users = vectors.of_users(recommender.encode_raw(raw, recommender.drift))
    exact = ExactSearch(vectors.item_blocks())
    index = IndexSearch(exact.items.split(2**13), bundle.index)
    found, nearest = (x.search(users, NO_PAIRS, TUNED_TOP).numbers for x in (index, exact))
    torch.set_num_threads(1)  # as in the server
    fast, slow = (
        milliseconds(lambda i, search=search: search.search(users[i, None], NO_PAIRS, TUNED_TOP))
        for search in (index, exact)
    )
    print(
        f"the index finds {recall_of(found, nearest):.1%} of the top {TUNED_TOP} in {fast:.2f} ms; "
        f"the exact search takes {slow:.1f} ms, {slow / fast:.1f}× as long"
    )


def time_requests(folder: str, options: list[str]) -> None:
    with served(f"{folder}/bundle", options=options) as server:

        def ask(user: int) -> requests.Response:
            answer = server.session.post(f"{server.url}/recommend", json={"rows": [{"user": user}]})
            assert len(answer.json()["items"][0]) == 10
            return answer

        latency = milliseconds(ask)
        memory = psutil.Process(server.process.pid).memory_info()
    print(
        f"{'with' if options else 'without'} a ranker: {latency:.1f} ms a request, "
        f"{(memory.rss - memory.shared) / 1e6:,.0f} MB of private memory"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_bundles(folder, int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
        print(workload.hardware())
        compare_searches(f"{folder}/bundle")
        time_requests(folder, [])
        time_requests(folder, ["--ranker", f"{folder}/ranker"])


if __name__ == "__main__":
    main()

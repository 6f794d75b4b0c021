"""Small requests on the Criteo sample's model: in the predictor, and through `ctrdist serve`.

    python -m benchmarks.latency

It needs CTRDIST_TEST_DATA.
"""

import contextlib
import csv
import http.client
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import workload
from ctrdist import Predictor, api
from ctrdist.base.process import reuse_freed_memory
from ctrdist.config import recipes
from ctrdist.score.drift import Drift
from tests.serve.served import served, switch

ROUNDS, CALLS, CLIENTS, SECONDS, CHANGES = 15, 50, 16, 60, 3
NUMBERS, IDS = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
ITEM = IDS[:6]
"""The fields that differ between one user's candidates."""


def raw_rows(path: str) -> list[dict]:
    with open(path) as file:
        rows = csv.DictReader(file, ["label", *NUMBERS, *IDS], delimiter="\t")
        return [
            {c: float(row[c]) if row[c] else None for c in NUMBERS} | {c: row[c] for c in IDS}
            for row in rows
        ]


def milliseconds(call: Callable[[int], object]) -> float:
    start = time.perf_counter()
    for number in range(CALLS):
        call(number)
    return 1000 * (time.perf_counter() - start) / CALLS


def in_the_predictor(bundle: Path, rows: list[dict], request: dict) -> None:
    predictor, whole = Predictor(bundle), rows[:500]
    (inputs,) = predictor._requests.read(*request.values(), Drift({}))
    calls = {
        "one row": lambda i: predictor.predict([rows[i]]),
        "500 candidates": lambda _: predictor.predict(**request),
        "500 whole rows": lambda _: predictor.predict(whole),
        "the head alone": torch.inference_mode()(lambda _: predictor._forward(*inputs)),
    }
    turns = [list(map(milliseconds, calls.values())) for _ in range(1 + ROUNDS)]
    times = dict(zip(calls, zip(*turns[1:], strict=True), strict=True))
    for name, values in times.items():
        print(f"{name}: {workload.spread(values, '.2f')} ms")
    head = median(times["the head alone"])
    for name in ("500 candidates", "500 whole rows"):
        print(f"{name} / the head alone: {median(times[name]) / head:.2f}")


def under_load(bundle: Path, request: dict, clients: int, seconds: float, changes: int) -> None:
    def client() -> list[tuple[int, float]]:
        connection, found = http.client.HTTPConnection(server.url.removeprefix("http://")), []
        while (start := time.perf_counter()) < end:
            connection.request("POST", "/score", body)
            (response := connection.getresponse()).read()
            found.append((response.status, 1000 * (time.perf_counter() - start)))
        return found

    body, memory = json.dumps(request).encode(), []
    switch(link := bundle.with_name("current"), bundle)
    with served(link) as server, ThreadPoolExecutor(clients) as pool:
        end = time.perf_counter() + seconds
        running = [pool.submit(client) for _ in range(clients)]
        for change in range(1 + changes):
            if change:
                switch(link, shutil.copytree(bundle, tempfile.mkdtemp(dir=bundle.parent) + "/new"))
            time.sleep(seconds / (1 + changes))
            server.wait_for("loaded", change)
            memory.append(f"{server.metrics()['process_resident_memory_bytes'] / 1e6:.0f}")
        statuses, times = np.array([answer for own in running for answer in own.result()]).T
    print(
        f"{clients} client(s), {len(request['rows'])} row(s), {changes} changes of bundle: "
        f"{len(times) / seconds:,.0f} requests/s, {(statuses != 200).sum()} failed; p50 "
        f"{np.median(times):.1f} ms, p99 {np.quantile(times, 0.99):.1f} ms; MB: {' '.join(memory)}"
    )


def main() -> None:
    reuse_freed_memory()
    data = os.path.abspath(os.environ["CTRDIST_TEST_DATA"])
    rows = raw_rows(f"{data}/criteo/valid.tsv")
    request = {
        "rows": [{column: row[column] for column in ITEM} for row in rows[:500]],
        "shared": {column: value for column, value in rows[0].items() if column not in ITEM},
    }
    with tempfile.TemporaryDirectory() as folder:
        os.symlink(data, f"{folder}/data")
        with contextlib.chdir(folder):
            api.train(recipes.folder() / "criteo/sample.yaml", "run_dir=run", "data.test=null")
            api.export("run", "bundle")
        print(workload.hardware())
        in_the_predictor(bundle := Path(folder, "bundle"), rows, request)
        for own in ({"rows": rows[:1]}, request):
            under_load(bundle, own, 1, 10, 0)
            under_load(bundle, own, CLIENTS, SECONDS, CHANGES)


if __name__ == "__main__":
    main()

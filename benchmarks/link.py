"""Two workers on a slow link: the bytes that they send, and the speed that they keep.

    python -m benchmarks.link data/criteo/train.tsv.gz [--against COMMIT] [KEY=VALUE ...]

It needs root and iproute2, to slow down loopback in a network namespace of its own. The contenders
take turns, each on the free link and then on the slow one. The keys change the reference job.
"""

import argparse
import contextlib
import gzip
import itertools
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from statistics import median

import psutil
import torch

from benchmarks import workload
from benchmarks.regression import checkout_of
from benchmarks.speed import Contender, contender, interleaved, stored_batches
from ctrdist import api
from ctrdist.config import recipes
from ctrdist.config.load import load_job
from ctrdist.launch.resolve import resolve_run
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.summary import aligned
from ctrdist.train.runtime import uses_bf16

RATE = "160mbit"
"""Shared by both ranks. For cores of 75 GFLOP/s, it is as slow as 25 GB/s is for H100s."""
BATCH = 2 * 8192
ONE_CORE_EACH = [[core] for core in workload.CORES[:2]]
SAMPLE = str(recipes.folder() / "criteo/sample.yaml")
SMALL_HEAD = ["data.valid=null", "data.test=null", "model.mlp.widths=[8]", "train.precision=fp32"]
OURS = "ctrdist"
PEERS = {"TorchRec, tuned": 0, "the same, small tables replicated": 8192}
"""With the most rows of a table that each replicates."""


@contextlib.contextmanager
def slowed() -> Iterator[None]:
    limit = ["tbf", "rate", RATE, "burst", "256kb", "latency", "4s"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", *limit], check=True)
    yield
    subprocess.run(["tc", "qdisc", "delete", "dev", "lo", "root"], check=True)


def bytes_a_row(measure: Contender) -> float:
    def sent() -> int:
        return psutil.net_io_counters(pernic=True)["lo"].bytes_sent

    before = sent()
    measure()
    return (sent() - before) / measure.rows


def planned_bytes_a_row(job: str, keys: list[str]) -> float:
    return sum(api.plan(job, *keys, nodes=2, gpus_per_node=0).sent_bytes) / BATCH


def full_batches_of(source: str, target: str) -> None:
    with gzip.open(source) as compressed:
        lines = compressed.readlines()
    with open(target, "wb") as file:
        file.writelines(lines[: len(lines) // BATCH * BATCH])


def ours(
    job: str, keys: list[str], cores: list[list[int]], checkout: str | None = None
) -> contextlib.AbstractContextManager[Contender]:
    return contender(BATCH, cores, checkout=checkout, kind="ours", job=job, overrides=keys)


def on_both_links(keys: list[str], options: argparse.Namespace) -> list[list[str]]:
    launch = resolve_run(load_job(workload.RECIPE, keys), Preparation.run, print)
    bf16 = uses_bf16(launch.job, torch.device("cpu"))
    peer = {"kind": "pipelined", "batches": stored_batches(launch), "our_allocator": True}
    starting = {OURS: ours(workload.RECIPE, keys, ONE_CORE_EACH)}
    for name, rows in PEERS.items():
        starting[name] = contender(BATCH, ONE_CORE_EACH, bf16=bf16, replicate_up_to=rows, **peer)
    if options.against:
        old = checkout_of(options.against)
        starting[options.against] = ours(workload.RECIPE, apart(keys), ONE_CORE_EACH, old)
    with contextlib.ExitStack() as stack:
        contenders = {name: stack.enter_context(made) for name, made in starting.items()}
        free = {name: [] for name in contenders}
        slow = {name: [] for name in contenders}
        for number, name in itertools.product(range(options.rounds), contenders):
            free[name].append(contenders[name]())
            if number % 3 == 0:  # a slow link's turns are long, and vary little
                with slowed():
                    slow[name].append(contenders[name]())
        rows = [["rows/s", "bytes a row", "free link", RATE, "kept", "our lead: free", "slow"]]
        for name, measure in contenders.items():
            leads = (f"{median(rates[OURS]) / median(rates[name]):.2f}×" for rates in (free, slow))
            rates = workload.spread(free[name]), workload.spread(slow[name])
            kept = median(slow[name]) / median(free[name])
            rows.append([name, f"{bytes_a_row(measure):,.0f}", *rates, f"{kept:.0%}", *leads])
    return rows


def apart(keys: list[str]) -> list[str]:
    """Another commit may not read the data that this one prepared."""
    return [*keys, "data.prepared_dir=null"]


def on_one_worker(keys: list[str], options: argparse.Namespace) -> str:
    contenders = {
        OURS: ours(workload.RECIPE, keys, [workload.CORES]),
        "old": ours(workload.RECIPE, apart(keys), [workload.CORES], checkout_of(options.against)),
    }
    rates = interleaved(contenders, options.rounds)
    ratio = median(rates[OURS]) / median(rates["old"])
    return f"One worker: {workload.spread(rates[OURS])} rows/s, {ratio:.2f}× {options.against}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", help="Criteo's own rows, in gzip")
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=13)
    options = parser.parse_intermixed_args()
    if set(psutil.net_if_addrs()) != {"lo"}:
        os.execvp("unshare", ["unshare", "--net", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.pop("PYTHONPATH", None)  # each contender imports the checkout that it runs in

    with tempfile.TemporaryDirectory() as scratch:
        full_batches_of(options.rows, f"{scratch}/rows.tsv")
        keys = [f"data.train={scratch}/rows.tsv", f"data.prepared_dir={scratch}/prepared"]
        keys += [f"run_dir={scratch}/run", f"train.batch_size={BATCH}"]
        print(workload.hardware())
        api.prepare(SAMPLE, *keys, *SMALL_HEAD)
        with ours(SAMPLE, keys + SMALL_HEAD, ONE_CORE_EACH) as small:
            measured, planned = bytes_a_row(small), planned_bytes_a_row(SAMPLE, keys + SMALL_HEAD)
        print(f"sample.yaml with an MLP of [8], in fp32: {measured:,.0f} bytes a row", end="; ")
        print(f"the plan says {planned:,.0f}", flush=True)
        keys += options.keys
        print(aligned(on_both_links(keys, options)))
        print(f"The plan says {planned_bytes_a_row(workload.RECIPE, keys):,.0f}", flush=True)
        if options.against:
            print(on_one_worker(keys, options))


if __name__ == "__main__":
    main()

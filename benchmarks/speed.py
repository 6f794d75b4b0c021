"""Rows a second on the reference workload: ours beside the peers, interleaved on the same cores.

    python -m benchmarks.speed [--deepctr PYTHON] [--models NAME ...] [--batch ROWS]

Prints a table, and draws runs/benchmarks/speed.svg.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import workload
from benchmarks.contender import full_batches
from benchmarks.workload import CORES
from ctrdist import storage
from ctrdist.config.job import Resources
from ctrdist.launch.on_ray.cluster import connected
from ctrdist.launch.on_ray.streams import stream
from ctrdist.launch.resolve import resolve_run
from ctrdist.model.network import Network
from ctrdist.prepare.summary import aligned
from ctrdist.tables.machines import Machines
from ctrdist.tables.placement import plan_tables
from ctrdist.tables.stacks import stacked
from ctrdist.train.runtime import uses_bf16
from ctrdist.train.spec import RunSpec

Measure = Callable[[], float]
Rates = dict[str, list[float]]
OURS, END_TO_END = "ctrdist, the step", "ctrdist train, from Parquet"
EIGHT_GPUS = Machines("cuda", 8, 8, 80 * 10**9, 10**11)
TUNED = "TorchRec, tuned"
"""With our precision and allocator settings, a compiled head and fused Adam."""


class Contender(NamedTuple):
    """A `Measure` of rows a second."""

    seconds: Measure
    rows: int
    """Those that it trains on in each measurement."""

    def __call__(self) -> float:
        return self.rows / self.seconds()


@contextlib.contextmanager
def contender(
    batch: int,
    cores: list[list[int]],
    python: str = sys.executable,
    apart: bool = False,
    checkout: str | None = None,
    **order: object,
) -> Iterator[Contender]:
    """A process for each set of cores: ranks of one run or, `apart`, each a run of its own.

    Once warm, each measurement takes about a second. `checkout` has another commit's code.
    """

    def seconds(steps: int) -> float:
        for rank in ranks:
            print(steps, file=rank.stdin, flush=True)
        if not all(answers := [rank.stdout.readline() for rank in ranks]):
            log.seek(0)
            raise SystemExit(f"{order} failed:\n{log.read()[-3000:]}")
        return max(map(float, answers))

    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        log, ranks = stack.enter_context(tempfile.TemporaryFile("w+")), []
        for rank, own in enumerate(cores):
            told = order | {"rank": rank, "world": len(cores), "cores": own, "scratch": scratch}
            if apart:
                told |= {"rank": 0, "world": 1, "scratch": tempfile.mkdtemp(dir=scratch)}
            command = [python, "-m", "benchmarks.contender", json.dumps(told)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            ranks.append(
                stack.enter_context(subprocess.Popen(command, text=True, cwd=checkout, **pipes))
            )
        seconds(5)
        steps = max(2, round(1 / seconds(3)))
        runs = len(cores) if apart else 1
        yield Contender(lambda: steps * seconds(steps), steps * batch * runs)


def ours(
    batch: int, cores: list[list[int]], *more: str, apart: bool = False
) -> contextlib.AbstractContextManager:
    overrides = [*workload.overrides(), f"train.batch_size={batch}", *more]
    order = {"kind": "ours", "job": workload.RECIPE, "overrides": overrides}
    return contender(batch, cores, apart=apart, **order)


def interleaved(contenders: dict, rounds: int, between: dict[str, Measure] | None = None) -> Rates:
    """The slow measurements in `between` are taken in every fifth round."""
    with contextlib.ExitStack() as stack:
        measures = {name: stack.enter_context(made) for name, made in contenders.items()}
        rates: Rates = {}
        for number in range(rounds):
            for name, measure in (measures | (between or {} if number % 5 == 2 else {})).items():
                rates.setdefault(name, []).append(measure())
    return rates


def against_peers(model: str, launch: RunSpec, options: argparse.Namespace) -> Rates:
    batch, device = options.batch, torch.device("cuda" if torch.cuda.is_available() else "cpu")
    bf16 = uses_bf16(launch.job, device)

    def peer(kind: str, **order: object) -> contextlib.AbstractContextManager:
        return contender(batch, [CORES], kind=kind, model=model, batches=batches, **order)

    def end_to_end() -> float:
        with tempfile.TemporaryDirectory() as run:
            keys = [*workload.overrides(), f"run_dir={run}", f"train.batch_size={batch}"]
            command = [sys.executable, "-m", "ctrdist", "train", workload.RECIPE, *keys]
            subprocess.run(command, check=True, capture_output=True)
            return storage.read_json(f"{run}/result.json")["rows_per_second"]

    batches, reference = stored_batches(launch), model == "deepfm"
    contenders = {
        OURS: ours(batch, [CORES], f"model.name={model}"),
        TUNED: peer("torchrec", bf16=bf16, tuned=True, our_allocator=True),
        "TorchRec, eager in fp32": peer("torchrec", bf16=False),
    }
    if reference:
        contenders["the MLP alone"] = peer("mlp", bf16=bf16, our_allocator=True)
    if reference and options.deepctr:
        contenders["DeepCTR-Torch"] = peer("deepctr", python=options.deepctr)
    between = {END_TO_END: end_to_end} if reference and not options.steps_only else {}
    return interleaved(contenders, options.rounds, between)


def stored_batches(launch: RunSpec) -> str:
    """The peers get the very batches that ctrdist trains on."""
    batches = full_batches(launch, 0, 1)
    rows = launch.job.train.batch_size
    np.savez(
        path := f"{workload.folder()}/batches.npz",
        sizes=list(launch.layout.tables.values()),
        ids=[batch.ids.reshape(-1, rows).astype(np.int64) for batch in batches],
        numbers=[batch.numbers.reshape(rows, -1) for batch in batches],
        labels=[batch.labels for batch in batches],
    )
    return path


def scaling(options: argparse.Namespace) -> Rates:
    """CPU workers get one core each. GPU workers share all cores, as NCCL has threads too."""
    batch, world = options.batch, torch.cuda.device_count() or 2
    each = [CORES] * world if torch.cuda.is_available() else [[core] for core in CORES[:world]]
    if len(each) < 2:
        return {}
    contenders = {
        "one": ours(batch, each[:1]),
        f"{world} workers, as many rows each": ours(world * batch, each),
        f"{world} workers, as many rows in all": ours(batch, each),
    }
    if not torch.cuda.is_available():  # cores share caches and memory, whatever runs on them
        contenders[f"{world} lone workers, side by side"] = ours(batch, each, apart=True)
    rates = interleaved(contenders, options.rounds)
    return {f"{world} × one worker": [world * rate for rate in rates.pop("one")], **rates}


def reader(launch: RunSpec) -> list[float]:
    """One reader on Ray Data reads, shuffles and routes. The first of six epochs warms up."""
    job, layout = launch.job, launch.layout
    plan = plan_tables(job, layout, Network(job, layout).widths, EIGHT_GPUS, traffic=None)
    routes, _ = stacked(plan, layout, rank=0)
    order, marks = launch.order, []
    with connected(Resources()):
        batches = stream(launch.reading(0, 1, range(6 * order.steps)), routes, 1, {})
        for step, _ in enumerate(batches, 1):
            marks += [time.perf_counter()] * (step % order.steps == 0)
    return (order.rows / np.diff(marks)).tolist()


def draw(results: dict[str, Rates], path: str) -> None:
    figure = Figure((8, 0.6 + 0.36 * sum(len(r) + 2 for r in results.values())), layout="tight")
    heights = [len(rates) for rates in results.values()]
    panels = figure.subplots(len(results), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, rates) in zip(panels, results.items(), strict=True):
        middle, least, most = (np.array([f(r) for r in rates.values()]) for f in (median, min, max))
        colours = ["tab:blue" if name.startswith("ctrdist") else "darkgray" for name in rates]
        axes.barh(list(rates), middle, xerr=[middle - least, most - middle], color=colours)
        axes.set(title=title, xlabel="rows a second")
        axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--deepctr", metavar="PYTHON", help="of an environment that has it")
    parser.add_argument("--models", nargs="+", default=["deepfm", "ipnn", "dcnv2"])
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps-only", action="store_true", help="leave out all that needs Ray")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as run:
        job = workload.reference(run, f"train.batch_size={options.batch}")
        launch = resolve_run(job, lambda preparation: preparation.run(), print)
    results = {model: against_peers(model, launch, options) for model in options.models}
    draw(results, f"{workload.folder()}/speed.svg")
    print(f"\n{workload.hardware()}; batch {options.batch:,}")
    for title, rates in (results | {"scaling": scaling(options)}).items():
        rows = [[title, "rows/s: median (least to most)", "of the first", "the first's lead"]]
        for name, values in rates.items():
            ratio = median(values) / median(next(iter(rates.values())))
            rows.append([name, workload.spread(values), f"{ratio:.0%}", f"{1 / ratio:.2f}×"])
        print(f"\n{aligned(rows)}" if rates else "")
        if END_TO_END in rates:
            print(f"{END_TO_END}: {median(rates[END_TO_END]) / median(rates[TUNED]):.2f}× {TUNED}")
    if not options.steps_only:
        print(f"\none data worker: {workload.spread(reader(launch))} rows/s")


if __name__ == "__main__":
    main()

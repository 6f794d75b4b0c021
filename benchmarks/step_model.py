"""Where a step's time goes on CPU, and how well a small model of a step predicts that time.

    python -m benchmarks.step_model

The model adds up the host's time, the matrix products at the speed of the MLP alone, and the
lookups at their cost in the reference step. It runs in fp32, on all cores.
"""

import os
import tempfile
import timeit
from dataclasses import dataclass
from statistics import median
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks import contender, peers, workload
from ctrdist.prepare.summary import aligned
from ctrdist.tables.exchange import Exchange

CPU, LOOKUPS, BATCH = torch.device("cpu"), 26, 4096
ROUNDS, STEPS = 15, 4
PRODUCTS = {"aten::mm", "aten::addmm", "aten::bmm"}
REFERENCE, HOST, MLP = ("deepfm", BATCH), ("deepfm", 4), ("the MLP alone", BATCH)
CHECKED = [REFERENCE, ("ipnn", BATCH), ("dcnv2", BATCH), ("deepfm", 512), ("deepfm", 16384)]


@dataclass(frozen=True)
class Profile:
    """One step's FLOPs, and its seconds in matrix products, in the tables and in all."""

    flops: float
    products: float
    tables: float
    seconds: float


def ours(model: str, batch: int, scratch: str) -> peers.Step:
    keys = [f"model.name={model}", f"train.batch_size={batch}", "train.precision=fp32"]
    order = {"job": workload.RECIPE, "overrides": [*workload.overrides(), *keys]}
    return contender.ours(order | {"scratch": f"{scratch}/{model}", "rank": 0, "world": 1}, CPU)


def profile(step: peers.Step) -> Profile:
    marked = {
        name: torch.profiler.record_function("tables")(getattr(Exchange, name))
        for name in ("look_up", "send_gradients", "apply_gradients")
    }
    with mock.patch.multiple(Exchange, **marked), torch.profiler.profile(with_flops=True) as taken:
        timeit.timeit(step, number=STEPS)
    seconds = timeit.timeit(step, number=STEPS)  # without the profiler's overhead
    products = [event for event in taken.events() if event.name in PRODUCTS]
    tables = [event for event in taken.events() if event.name == "tables"]
    return Profile(
        sum(event.flops for event in products) / STEPS,
        sum(event.cpu_time_total for event in products) / 1e6 / STEPS,
        sum(event.cpu_time_total for event in tables) / 1e6 / STEPS,
        seconds / STEPS,
    )


def main() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_flush_denormal(True)  # with 4 rows, Adam's moments become subnormal, which is slow
    with tempfile.TemporaryDirectory() as scratch:
        dist.init_process_group("gloo", f"file://{scratch}/store", rank=0, world_size=1)
        steps = {case: ours(*case, scratch) for case in [*CHECKED, HOST]}
        steps[MLP] = peers.mlp_alone(LOOKUPS + peers.NUMBERS, BATCH, CPU, torch.float32)
        for step in steps.values():
            timeit.timeit(step, number=STEPS)
        turns = [{case: profile(step) for case, step in steps.items()} for _ in range(ROUNDS)]

    def typical(case: tuple[str, int], part: str) -> float:
        return median(getattr(turn[case], part) for turn in turns)

    host, speed = typical(HOST, "seconds"), typical(MLP, "flops") / typical(MLP, "seconds")
    lookup = typical(REFERENCE, "tables") / (BATCH * LOOKUPS)
    rows = [["model", "batch", "MFLOPs a row", "products, ms", "tables", "all", "predicted"]]
    for model, batch in CHECKED:
        flops, *parts = (typical((model, batch), part) for part in Profile.__annotations__)
        parts.append(host + flops / speed + batch * LOOKUPS * lookup)
        milliseconds = (f"{1000 * seconds:.0f}" for seconds in parts)
        rows.append([model, f"{batch:,}", f"{flops / batch / 1e6:.2f}", *milliseconds])
    print(workload.hardware(), aligned(rows), sep="\n")
    print(f"host {host * 1e3:.1f} ms; {speed / 1e9:.0f} GFLOP/s; {lookup * 1e9:.0f} ns a lookup")


if __name__ == "__main__":
    main()

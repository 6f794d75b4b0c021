"""One contender in a process of its own, so that none gains or loses by another's settings.

For each line with a number of steps, it takes them and prints the seconds of one. It imports
ctrdist only to run ctrdist, so a peer's environment need not have it.
"""

import functools
import itertools
import json
import os
import sys
import time
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist

from benchmarks import peers

if TYPE_CHECKING:
    from ctrdist.loading.batch import Batch
    from ctrdist.train.spec import RunSpec

BATCHES = 32
"""After so many steps, a contender's batches repeat."""


def full_batches(launch: "RunSpec", rank: int, world: int) -> list["Batch"]:
    """`BATCHES` of a rank's batches. An epoch's short last one would be counted as full."""
    from ctrdist.loading.batch import read_ahead

    rows, batch_size = launch.order.rows, launch.order.batch_size
    if rows < batch_size:
        raise SystemExit(f"{rows:,} rows don't fill a batch of {batch_size:,}")
    full_steps = range(min(BATCHES, rows // batch_size))
    batches = read_ahead(launch.reading(rank, world, full_steps))
    return list(itertools.islice(itertools.cycle(batches), BATCHES))


def ours(order: dict, device: torch.device) -> peers.Step:
    from ctrdist.base.process import reuse_freed_memory
    from ctrdist.config.load import load_job
    from ctrdist.launch.resolve import resolve_run
    from ctrdist.loading.requests import routed
    from ctrdist.loading.traffic import traffic_of
    from ctrdist.train.feed import feed
    from ctrdist.train.step import Trainer

    job = load_job(order["job"], [*order["overrides"], f"run_dir={order['scratch']}/run"])
    launch = resolve_run(job, lambda preparation: preparation.run(), print)
    reuse_freed_memory()
    rank, world = order["rank"], order["world"]
    traffic = traffic_of(launch.reading(rank, world, range(launch.steps)))
    trainer = Trainer(job, launch.layout, device, gpu_bytes=order.get("gpu_bytes"), traffic=traffic)
    trainer.tables.initialise()
    route = functools.partial(routed, routes=trainer.tables.routes)
    in_memory = full_batches(launch, rank, world)
    # Finding the distinct ids is the readers' work. It counts where it takes the step's own cores.
    if trainer.tables.machines.device == "cuda":
        repeated = itertools.cycle(list(map(route, in_memory)))
    else:
        repeated = map(route, itertools.cycle(in_memory))
    batches = enumerate(feed(repeated, trainer.tables, trainer.clock))

    def step() -> None:
        number, batch = next(batches)
        trainer.step(batch, number, job.train.batch_size)

    return step


def peer(order: dict, device: torch.device) -> peers.Step:
    stored, kind = np.load(order["batches"]), order["kind"]
    parts = (torch.from_numpy(stored[key]) for key in ("ids", "numbers", "labels"))
    sizes, batches = stored["sizes"].tolist(), list(zip(*parts, strict=True))
    if order.get("our_allocator"):
        from ctrdist.base.process import reuse_freed_memory

        reuse_freed_memory()
    if kind == "pipelined":
        rank, world = order["rank"], order["world"]
        own = [
            (ids.chunk(world, 1)[rank], numbers.chunk(world)[rank], labels.chunk(world)[rank])
            for ids, numbers, labels in batches
        ]
        from benchmarks.pipelined_peer import pipelined_torchrec

        return pipelined_torchrec(sizes, own, device, order["bf16"], order["replicate_up_to"])
    if kind == "deepctr":
        return peers.deepctr(sizes, batches, device)
    if kind == "din":
        return peers.padded_din(sizes, batches, device, order["bf16"])
    if kind == "mlp":
        dtype = torch.bfloat16 if order["bf16"] else torch.float32
        return peers.mlp_alone(len(sizes) + peers.NUMBERS, len(batches[0][2]), device, dtype)
    return peers.plain_torchrec(
        order["model"], sizes, batches, device, order["bf16"], "tuned" in order
    )


def main() -> None:
    order, answers = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", order["rank"]) if cuda else torch.device("cpu")
    os.sched_setaffinity(0, order["cores"])
    torch.set_num_threads(1 if cuda else len(order["cores"]))  # a GPU worker's default
    if cuda:
        torch.cuda.set_device(device)
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    place = {"rank": order["rank"], "world_size": order["world"]}
    dist.init_process_group("nccl" if cuda else "gloo", f"file://{order['scratch']}/store", **place)
    step = (ours if order["kind"] == "ours" else peer)(order, device)
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        if cuda:
            torch.cuda.synchronize()
        print((time.perf_counter() - start) / int(line), file=answers, flush=True)


if __name__ == "__main__":
    main()

"""A contender that is rank 0 of many, with the other ranks' answers played back to it.

The ranks first train together, and rank 0 records what its collectives return. Then the others
end. This runs as a script in any checkout, on that checkout's `benchmarks.contender`.
"""

import collections
import itertools
import json
import multiprocessing
import os
import sys
import time
import types
from collections.abc import Callable

import torch
import torch.distributed as dist

import ctrdist.train.step  # noqa: F401, so that the ranks share the imports
from benchmarks import contender

PERIOD = 32
"""The steps after which a contender's batches repeat."""
COLLECTIVES = ("all_to_all_single", "all_reduce")


def warm_rank(order: dict, rank: int) -> Callable[[], object]:
    place = {"rank": rank, "world_size": order["world"]}
    dist.init_process_group("gloo", f"file://{order['scratch']}/store", **place)
    step = contender.ours(order | {"rank": rank}, torch.device("cpu"))
    for _ in range(PERIOD):
        step()
    return step


def other_rank(order: dict, rank: int) -> None:
    step = warm_rank(order, rank)
    for _ in range(PERIOD):
        step()
    dist.barrier()


def pretend(step: Callable[[], object]) -> dict[str, float]:
    """Replaces the collectives. Returns how many of each a step makes."""
    answers, counts = [], collections.Counter()

    def recording(name: str, real: Callable) -> Callable:
        def call(output: torch.Tensor, *arguments: object, **options: object) -> object:
            if work := real(output, *arguments, **options):
                work.wait()
            counts[name] += 1 / PERIOD
            answers.append(None if name == "all_reduce" else output.clone())
            return work

        return call

    def replaying(output: torch.Tensor, *arguments: object, **options: object) -> object:
        if (answer := next(played)) is not None:
            output.copy_(answer)
        return done

    for name in COLLECTIVES:
        setattr(dist, name, recording(name, getattr(dist, name)))
    for _ in range(PERIOD):
        step()
    dist.barrier()
    played, done = itertools.cycle(answers), types.SimpleNamespace(wait=lambda: True)
    for name in COLLECTIVES:
        setattr(dist, name, replaying)
    return counts


def main() -> None:
    order, answers = json.loads(sys.argv[1]), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    # With so few rows, many units die and Adam's moments decay to subnormal numbers. Intel's CPUs
    # take longer over those than over the rest of the step, and a GPU's host never sees them.
    torch.set_flush_denormal(True)
    fork = multiprocessing.get_context("fork")
    others = [fork.Process(target=other_rank, args=(order, r)) for r in range(1, order["world"])]
    for other in others:
        other.start()
    step = warm_rank(order, 0)
    print(json.dumps(pretend(step)), file=answers, flush=True)
    for other in others:
        other.join()
    os.sched_setaffinity(0, order["cores"])
    for line in sys.stdin:
        start = time.perf_counter()
        for _ in range(int(line)):
            step()
        print((time.perf_counter() - start) / int(line), file=answers, flush=True)


if __name__ == "__main__":
    main()

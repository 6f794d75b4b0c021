"""A step's host time and collectives, on 1 and on 8 pretended ranks.

    python -m benchmarks.host_time

The reference model gets 4 rows a rank, so what is left of a step is Python, and the passes over the
head's weights. A GPU would do those passes; an MLP of 3 × 8 shows the step without them. A GPU
would also call FBGEMM and mask the update, which the last column does on CPU.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import workload
from ctrdist.prepare.summary import aligned

ROUNDS, STEPS = 15, 200


@contextlib.contextmanager
def contender(
    world: int, width: int, as_gpu: bool = False
) -> Iterator[tuple[float, Callable[[], float]]]:
    """The collectives of a step, and a function that measures its milliseconds."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        keys = [*workload.overrides(100_000), "tables.sharding=table_wise"]
        keys.append(f"model.mlp.widths={[width] * 3}")
        command = [sys.executable, "-m", "ctrdist", "prepare", workload.RECIPE, *keys]
        options = {"stderr": log}
        subprocess.run([*command, f"run_dir={scratch}/first"], check=True, stdout=log, **options)
        order = {
            "job": workload.RECIPE,
            "overrides": [*keys, f"train.batch_size={4 * world}"],
            "world": world,
            "scratch": scratch,
            "gpu_bytes": 80 * 10**9 if as_gpu else None,
            "cores": workload.CORES[-1:],
        }
        script = Path(__file__).with_name("pretended_ranks.py")
        options |= {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, script, json.dumps(order)], **options) as rank:

            def milliseconds() -> float:
                print(STEPS, file=rank.stdin, flush=True)
                return 1000 * float(rank.stdout.readline())

            if not (counts := rank.stdout.readline()):
                log.seek(0)
                raise SystemExit(f"the ranks failed:\n{log.read()[-3000:]}")
            yield sum(json.loads(counts).values()), milliseconds


def main() -> None:
    rows = [["MLP", "ranks", "collectives", "ms", "a GPU's step, ms"]]
    for width, world in itertools.product((400, 8), (1, 8)):
        with (
            contender(world, width) as (collectives, on_cpu),
            contender(world, width, as_gpu=True) as (_, as_gpu),
        ):
            turns = [(on_cpu(), as_gpu()) for _ in range(ROUNDS)]
        times = (workload.spread(values, ".2f") for values in zip(*turns, strict=True))
        rows.append([f"3 × {width}", str(world), f"{collectives:g}", *times])
    print(workload.hardware(), aligned(rows), sep="\n")


if __name__ == "__main__":
    main()

"""A step's host time and collectives, on 1 and on 8 pretended ranks, against the last release.

    python -m benchmarks.host_time

The reference model gets 4 rows a rank, so what is left of a step is Python, and the passes over the
head's weights. A GPU would do those passes; an MLP of 3 × 8 shows the step without them. A GPU
would also call FBGEMM and mask the update, which the last column does on CPU.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

from benchmarks import workload
from ctrdist.prepare.summary import aligned

ROUNDS, STEPS = 15, 200


@contextlib.contextmanager
def contender(
    checkout: str, world: int, width: int, as_gpu: bool = False
) -> Iterator[tuple[float, Callable[[], float]]]:
    """The collectives of a step, and a function that measures its milliseconds."""
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        keys = [*workload.overrides(100_000), "tables.sharding=table_wise"]
        keys.append(f"model.mlp.widths={[width] * 3}")
        command = [sys.executable, "-m", "ctrdist", "prepare", workload.RECIPE, *keys]
        options = {"cwd": checkout, "env": os.environ | {"PYTHONPATH": checkout}, "stderr": log}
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
                raise SystemExit(f"{checkout} failed:\n{log.read()[-3000:]}")
            yield sum(json.loads(counts).values()), milliseconds


def main() -> None:
    rows = [["MLP", "ranks", f"{workload.RELEASE}, ms", "collectives", "now, ms", "ratio"]]
    rows[0] += ["collectives", "a GPU's step, ms", "ratio"]
    here = str(Path(__file__).parents[1])
    for width, world in itertools.product((400, 8), (1, 8)):
        with contextlib.ExitStack() as stack:
            kinds = (workload.released(), False), (here, False), (here, True)
            made = [stack.enter_context(contender(path, world, width, gpu)) for path, gpu in kinds]
            turns = [[measure() for _, measure in made] for _ in range(ROUNDS)]
        then, *others = zip(*turns, strict=True)
        now, as_gpu = (
            (workload.spread(own, ".2f"), f"{median(own) / median(then):.2f}") for own in others
        )
        before, after, _ = (f"{count:g}" for count, _ in made)
        label = f"3 × {width}", str(world)
        rows.append([*label, workload.spread(then, ".2f"), before, *now, after, *as_gpu])
    print(workload.hardware(), aligned(rows), sep="\n")


if __name__ == "__main__":
    main()

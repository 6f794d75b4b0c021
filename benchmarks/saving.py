"""How long a save holds up training, against one that is waited for, with 1 GB of tables.

python -m benchmarks.saving
"""

import itertools
import tempfile
import time
from statistics import median

import torch

from benchmarks import workload
from ctrdist.base.process import reuse_freed_memory
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.save import Saver
from ctrdist.launch.resolve import resolve_run
from ctrdist.loading.requests import read_routed
from ctrdist.train.feed import feed
from ctrdist.train.step import Trainer
from tests.ranks import device, on_ranks

ROUNDS, STEPS = 5, 50


def measure(launch, threads: int) -> tuple[int, dict[str, list[float]]]:
    torch.set_num_threads(threads)
    reuse_freed_memory()
    trainer = Trainer(launch.job, launch.layout, device())
    trainer.tables.initialise()
    reading = launch.reading(0, 1, range(16))
    in_memory = list(read_routed(reading, trainer.tables.routes))
    batches = feed(itertools.cycle(in_memory), trainer.tables, trainer.clock)
    saver, numbers = Saver(launch.origin, trainer.state_to_save, {}), itertools.count(1)

    def save() -> None:
        saver.save(Progress(next(numbers)))

    def steps() -> None:
        for batch in itertools.islice(batches, STEPS):
            trainer.step(batch, 0, launch.job.train.batch_size)
        saver.wait()

    parts = {
        "a save that is waited for": lambda: (save(), saver.wait()),
        f"{STEPS} steps": steps,
        "a save in the background": save,
        f"{STEPS} steps beside it": steps,
    }
    seconds: dict[str, list[float]] = {name: [] for name in parts}
    for _, (name, part) in itertools.product(range(1 + ROUNDS), parts.items()):
        start = time.perf_counter()
        part()
        seconds[name].append(time.perf_counter() - start)
    size = sum(shard.tensor.nbytes for shard in trainer.tables.slices())
    return size, {name: values[1:] for name, values in seconds.items()}


def report(threads: int) -> None:
    with tempfile.TemporaryDirectory(dir=workload.folder()) as run:
        job = workload.reference(run, "model.dim=43", "train.compile=false")
        launch = resolve_run(job, lambda preparation: preparation.run(), print)
        ((size, seconds),) = on_ranks(1, lambda: measure(launch, threads))
    print(f"\n{size / 1e9:.2f} GB of tables, trained on {threads} of the cores")
    for name, values in seconds.items():
        print(f"{name}: {workload.spread(values, '.3f')} s")
    waited, alone, background, beside = map(median, seconds.values())
    print(f"Training stands still for {background / waited:.1%} of the blocking save's time.")
    lost = background + beside - alone
    print(f"With any slower steps beside it, it loses {lost / waited:.0%}.")


if __name__ == "__main__":
    print(workload.hardware())
    for threads in filter(None, (len(workload.CORES) - 1, len(workload.CORES))):
        report(threads)

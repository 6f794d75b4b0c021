"""An HSTU step on packed histories, against a padded one in plain PyTorch.

    python -m benchmarks.next_item

The users have ML-1M's numbers of events if CTRDIST_TEST_DATA has that set, and else numbers like
them. The model is the paper's: length 200, dimension 50, 2 blocks, 128 histories and 128 negatives.
Both sides have the same histories, blocks, precision and allocator, and take turns, eagerly and
then compiled. The peer's loss also skips the padding, and its batch also shares its negatives.
"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import normalize

from benchmarks import workload
from ctrdist.base.process import reuse_freed_memory
from ctrdist.config.load import changed, check_job
from ctrdist.launch.resolve import resolve_run
from ctrdist.loading.batch import Batch, by_lookup
from ctrdist.loading.requests import routed
from ctrdist.model.retrievers.hstu import HSTU
from ctrdist.objectives.retrieval import Candidates, sampled_softmax_losses
from ctrdist.prepare.preparation import Preparation
from ctrdist.train import runtime
from ctrdist.train.feed import feed
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

LENGTH, HISTORIES, NEGATIVES, ITEMS, STEPS, ROUNDS = 200, 128, 128, 3706, 4, 7
MODEL = {"name": "hstu", "dim": 50, "layers": 2, "attention_heads": 1, "dropout": 0.2}
HISTORY = {"kind": "sequence", "target": "item", "max_length": LENGTH, "built": {"by": "user"}}
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def launch_in(folder: str) -> RunSpec:
    """Of each user's newest events, as the paper trains on."""
    random = np.random.default_rng(0)
    real = Path(os.environ.get("CTRDIST_TEST_DATA", "data"), "ml1m/events.csv")
    counts = 20 + random.lognormal(4.3, 1.2, 6040).astype(int)
    if real.exists():
        counts = pd.read_csv(real).user.value_counts(sort=False).to_numpy()
    counts = counts[:2000].clip(max=LENGTH)
    users = np.arange(len(counts)).repeat(counts)
    events = pd.DataFrame({"user": users, "item": random.integers(ITEMS, size=len(users))})
    events.to_parquet(f"{folder}/events.parquet")
    tree = {
        "run_dir": f"{folder}/run",
        "task": "retrieval",
        "retrieval": {"user": "user", "item": "item", "in_batch": 0, "sampled": NEGATIVES},
        "data": {"train": f"{folder}/events.parquet"},
        "features": {"item": {}, "history": HISTORY},
        "model": MODEL,
        "train": {"batch_size": round(HISTORIES * counts.mean()), "epochs": 1},
    }
    return resolve_run(check_job(tree, "the job"), Preparation.run, print)


def ours(launch: RunSpec, batches: list[Batch], compiles: bool) -> Callable[[], None]:
    """It includes finding the distinct ids and packing, which in a run the readers do."""
    trainer = Trainer(changed(launch.job, {"train.compile": compiles}), launch.layout, DEVICE)
    trainer.tables.initialise()

    def steps() -> None:
        requested = (routed(batch, trainer.tables.routes) for batch in batches)
        for number, batch in enumerate(feed(requested, trainer.tables, trainer.clock)):
            trainer.step(batch, number, launch.job.train.batch_size)

    return steps


def padded(launch: RunSpec, batches: list[Batch], compiles: bool) -> Callable[[], None]:
    job = launch.job
    table = nn.Embedding(launch.layout.tables["item"], job.model.dim, device=DEVICE)
    hstu = HSTU(job.model, LENGTH).to(DEVICE)
    optimizer = torch.optim.Adam([*table.parameters(), *hstu.parameters()], fused=True)
    places = torch.arange(LENGTH, device=DEVICE)[None]
    bf16 = runtime.uses_bf16(job, DEVICE)

    def loss_of(histories, real_cells, item_ids, candidates):
        with torch.autocast(DEVICE.type, torch.bfloat16, bf16):
            users = hstu(table(histories), places).flatten(0, 1).index_select(0, real_cells)
        items = normalize(table(item_ids)) / job.model.temperature
        return sampled_softmax_losses(normalize(users.float()), items, candidates).mean()

    def tensors_of(batch: Batch):
        items, history = by_lookup(batch, launch.layout)
        is_real = np.arange(LENGTH) < batch.group_sizes[:, None]
        histories = np.zeros(is_real.shape, np.int64)
        histories[:, 1:][is_real[:, 1:]] = history.ids
        arrays = (histories, np.flatnonzero(is_real), items.ids, *batch.candidates)
        *inputs, dense, chosen, log_chances = (torch.tensor(x, device=DEVICE) for x in arrays)
        return *inputs, Candidates(dense, chosen, log_chances)

    inputs = list(map(tensors_of, batches))
    fast_loss = torch.compile(loss_of) if compiles else loss_of

    def steps() -> None:
        for tensors in inputs:
            optimizer.zero_grad()
            fast_loss(*tensors).backward()
            optimizer.step()

    return steps


def seconds(steps: Callable[[], None]) -> float:
    start = time.perf_counter()
    steps()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    reuse_freed_memory()
    dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        launch = launch_in(folder)
        batches = launch.reading(0, 1, range(STEPS)).read(0)
    events = sum(len(batch.labels) for batch in batches)
    print(f"{workload.hardware()}; {events / STEPS / HISTORIES:.0f} events in a history")
    for compiles in (False, True):
        sides = [side(launch, batches, compiles) for side in (ours, padded)]
        rounds = [[events / seconds(steps) for steps in sides] for _ in range(1 + ROUNDS)]
        packed_rates, padded_rates = zip(*rounds[1:], strict=True)
        print(
            f"{'compiled' if compiles else 'eager'}: {workload.spread(packed_rates)} against "
            f"{workload.spread(padded_rates)} events/s, "
            f"{median(packed_rates) / median(padded_rates):.2f}×",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Small rows with every kind of field, a job for them, and a way to train it without Ray."""

import csv
import json
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

from ctrdist import storage
from ctrdist.base.clock import Clock
from ctrdist.checkpoint.load import load, use_outcome
from ctrdist.config.load import check_job, job_text, with_key
from ctrdist.launch.resolve import resolve_run
from ctrdist.launch.worker import work
from ctrdist.loading.batch import read_ahead
from ctrdist.loading.requests import routed
from ctrdist.model.network import Network
from ctrdist.tables.machines import Machines
from ctrdist.tables.placement import plan_tables
from ctrdist.tables.stacks import stacked
from ctrdist.train.feed import feed
from ctrdist.train.step import Trainer
from tests.ranks import device, on_ranks

FEATURES = {
    "user": {},
    "item": {"hash_size": 23},
    "price": {"kind": "numeric"},
    "age": {"kind": "numeric", "buckets": [25, 40]},
    "tags": {"kind": "multi", "value_separator": ":", "pooling": "mean"},
}


def make_rows(count, seed=0):
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        user, item, price = random.integers(12), random.integers(30), random.exponential(5)
        tags = random.choice(9, random.integers(4), replace=False)
        logit = 2.5 * (user % 2) - 1.5 * (item % 3 == 0) - 0.15 * price
        rows.append(
            {
                "label": int(random.logistic() < logit),
                "user": f"u{user}",
                "item": int(item),
                "price": round(price, 2) if random.random() < 0.9 else None,
                "age": int(random.integers(15, 60)),
                "tags": "|".join(f"t{tag}:{1 + tag % 3}" for tag in tags),
            }
        )
    return rows


def write_csv(path, rows, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), **{"lineterminator": "\n"} | options)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


def make_job(folder, changes=None, rows=200, run="run"):
    """`changes` holds dotted keys. The rows are written unless the folder has some."""
    for seed, (split, count) in enumerate({"train": rows, "valid": 101}.items()):
        if not (folder / f"{split}.csv").exists():
            write_csv(folder / f"{split}.csv", make_rows(count, seed))
    changes = dict(changes or {})
    tree = {
        "run_dir": str(folder / run),
        "data": {"train": str(folder / "train.csv"), "valid": str(folder / "valid.csv")},
        "features": changes.pop("features", FEATURES),
        "model": {"dim": 6, "init_std": 0.1, "mlp": {"widths": [8, 4]}},
        "train": {"batch_size": 32, "epochs": 1, "precision": "fp32", "lr": 0.01},
        "tables": {"lr": 0.05},
        "log": {"every_steps": 1},
    }
    for key, value in changes.items():
        tree = with_key(tree, key, value)
    return check_job(tree, "job.yaml")


def job_file(job, path):
    path.write_text(job_text(job))
    return str(path)


def launch_of(job):
    return resolve_run(job, lambda preparation: preparation.run(), print)


def routes_of(job, layout, world, rank=0):
    machines = Machines("cpu", world, 1, 0, 10**12)
    plan = plan_tables(job, layout, Network(job, layout).widths, machines, traffic=None)
    return stacked(plan, layout, rank)[0]


def fed(batches, tables, clock=None):
    """The batches as a step takes them."""
    requested = (routed(batch, tables.routes) for batch in batches)
    return feed(requested, tables, clock or Clock(tables.device))


def train(job, world=1, stream=read_ahead, before=lambda: None, nodes=1, gpu_bytes=None):
    """What `ctrdist train` does, on plain processes. Returns `result.json`.

    The ranks pretend to be on this many nodes and, with `gpu_bytes`, on GPUs of that size.
    """

    def routed_stream(reading, routes):
        return (routed(batch, routes) for batch in stream(reading))

    def run():
        before()
        work(launch, device(), routed_stream, f"node-{dist.get_rank() * nodes // world}", gpu_bytes)

    if not (launch := launch_of(job)).finished:
        on_ranks(world, run)
    return storage.read_json(f"{job.run_dir}/result.json")


def poisoned(steps):
    """A stream in which the last rank's labels are not finite at these steps."""

    def stream(reading):
        for step, batch in enumerate(read_ahead(reading)):
            bad = step in steps and reading.rank == reading.world - 1
            yield batch._replace(labels=batch.labels + np.inf) if bad else batch

    return stream


def notes_of(job):
    return "\n".join(storage.read_json(f"{job.run_dir}/status.json")["notes"])


def logged(job):
    return [json.loads(line) for line in storage.read(f"{job.run_dir}/metrics.jsonl").splitlines()]


def tensors_of(run, prefixes=("network/", "tables/", "optimizer/")):
    def read(checkpoint):
        return {n: checkpoint.tensor(n) for n in checkpoint.tensors if n.startswith(prefixes)}

    return use_outcome(str(run), read, print)


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def trainer_scores(job, world):
    """The trainer's own scores for the validation rows, in their order."""
    launch = launch_of(job)

    def score():
        trainer = Trainer(job, launch.layout, device())
        use_outcome(job.run_dir, lambda checkpoint: load(checkpoint, trainer.state()), print)
        batches = launch.held_out("valid", trainer.rank, world)
        (batch,) = fed(batches, trainer.tables)
        return trainer.network.scores(trainer.logits(batch)).squeeze(1).cpu().numpy()

    return np.concatenate(on_ranks(world, score))

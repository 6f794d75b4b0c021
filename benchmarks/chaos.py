"""Kills a worker, a data worker or the driver at random moments, and checks what the runs end with.

    python -m benchmarks.chaos [--runs 3] [--kills 10] [--seed 0]

Each run must end with the unbroken run's weights, bit for bit, which one row lost or repeated
would spoil. A last run changes its number of workers twice, from 2 to 3 to 1.
"""

import argparse
import contextlib
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from ctrdist import api, storage
from ctrdist.base.console import log
from ctrdist.checkpoint import stored
from ctrdist.config.job import Job
from ctrdist.config.load import load_job
from tests.jobs import assert_same, job_file, logged, tensors_of
from tests.launch.on_ray.commands import Command

ROWS, EPOCHS, STEPS = 100_000, 2, 782
TITLES = {"worker": "RayTrainWorker", "data worker": "Reader"}
JOB = """
run_dir: {folder}/{name}
data:
  train: {folder}/train
  valid: {folder}/valid
  columns: [label, I1..I13, C1..C26]
  prepared_dir: {folder}/prepared
features:
  counts: {{kind: numeric, columns: I1..I13}}
  ids: {{columns: C1..C26, hash_size: 20000}}
model: {{dim: 8, mlp: {{widths: [64, 64], dropout: 0.2, batch_norm: true}}}}
train: {{batch_size: 256, epochs: 2, shuffle_rows: 2048, decay: linear}}
checkpoint: {{every_steps: 20}}
log: {{every_steps: 1}}
resources: {{workers: 2, max_restarts: 100}}
"""


def make_job(folder: str, name: str) -> tuple[Job, str]:
    (path := Path(folder, f"{name}.yaml")).write_text(JOB.format(folder=folder, name=name))
    return load_job(path), job_file(load_job(path), path)


def is_saving(job: Job) -> bool:
    steps = job.folder.checkpoint_steps()
    return bool(steps) and not storage.exists(stored.manifest_file(job.folder.checkpoint(steps[0])))


def run_with_kills(job: Job, path: str, kills: int, dice: random.Random, tally: Counter) -> None:
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(Command("train", path))
        for step in sorted(dice.sample(range(5, STEPS - 150), kills)):
            victim, moment = dice.choice([*TITLES, "driver"]), dice.choice(["save", "step", "any"])
            if moment == "any":  # most of these fall in the start that follows the last kill
                time.sleep(dice.uniform(0, 6))
            else:
                run.until_step(job.run_dir, step)
            while moment == "save" and not is_saving(job) and run.running():
                time.sleep(0.002)
            if victim == "driver":
                saving = is_saving(job)
                run.process.kill()
                assert run.left_behind() == []
                storage.remove(f"{job.run_dir}/status.json")
                run = stack.enter_context(Command("train", path))
            else:
                saving = kill_one(run, TITLES[victim], dice, job)
            tally[victim, "in a save" if saving else "outside saves"] += 1
            log(f"{job.run_dir}: killed a {victim}; {sum(tally.values())} so far")
        assert run.end(900) == 0, run.said


def kill_one(run: Command, title: str, dice: random.Random, job: Job) -> bool:
    while True:
        run.until(lambda: run.named(title))
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            dice.choice(run.named(title)).kill()
            return is_saving(job)


def run_with_other_workers(job: Job, path: str) -> None:
    for workers, step in ((2, STEPS // 3), (3, 2 * STEPS // 3), (1, None)):
        with Command("train", path, f"resources.workers={workers}") as run:
            if step:
                run.until_step(job.run_dir, step)
                run.process.terminate()
            assert run.end() == bool(step), run.said


def checked_result(job: Job) -> dict:
    result = storage.read_json(f"{job.run_dir}/result.json")
    assert result["rows_trained"] == ROWS * EPOCHS
    assert [line["step"] for line in logged(job)] == list(range(1, STEPS + 1))
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in (("--runs", 3), ("--kills", 10), ("--seed", 0)):
        parser.add_argument(option, type=int, default=default)
    options, tally = parser.parse_args(), Counter()
    dice = random.Random(options.seed)
    with tempfile.TemporaryDirectory() as folder:
        api.synth(f"{folder}/train", ROWS)
        api.synth(f"{folder}/valid", 20_000, seed=1)
        api.train(unbroken := make_job(folder, "unbroken")[0])
        for number in range(options.runs):
            job, path = make_job(folder, f"run-{number}")
            run_with_kills(job, path, options.kills, dice, tally)
            checked_result(job)
            assert_same(tensors_of(job.run_dir), tensors_of(unbroken.run_dir))
        job, path = make_job(folder, "resized")
        run_with_other_workers(job, path)
        resized, expected = (checked_result(run)["valid"]["auc"] for run in (job, unbroken))
    for (victim, moment), count in sorted(tally.items()):
        print(f"{count:3} kills of a {victim} {moment}")
    print(f"All {options.runs} runs ended with the unbroken run's weights, bit for bit.")
    print(f"On 2, 3 and 1 workers: AUC {resized:.4f}; unbroken: {expected:.4f}")
    assert abs(resized - expected) < 0.002


if __name__ == "__main__":
    main()

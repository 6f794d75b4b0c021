"""Trains on over 2³¹ made-up rows, on Ray with 2 workers, and checks that each was trained once.

    python -m benchmarks.billions [--rows 2200000000] [--only-prepare]

A worker is killed after a third of the steps, and the whole run near the end, past row 2³¹. The
input is hard links to one Parquet file, each in a partition folder that gives it a number, so a
row is known by its file and line. The head adds each row's stamp to both tables (see
`benchmarks/stamps.py`), and the last checkpoint must hold the sum of all rows' stamps. A wrong
number of rows always fails. Rows trained in place of others pass about one time in a billion.

The input and the prepared rows stay in `runs/benchmarks/billions`, and are used again. Training
always starts afresh.
"""

import argparse
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from benchmarks import workload
from benchmarks.memory import Usage
from benchmarks.stamps import STAMP_WIDTH, stamps_in, sum_of_stamps
from ctrdist import storage
from ctrdist.base.console import log
from ctrdist.checkpoint import stored
from ctrdist.prepare.summary import aligned
from ctrdist.stored.run_folder import RunFolder
from ctrdist.tables.slices import Part
from tests.launch.on_ray.commands import Command

FILE_ROWS = 4_000_037
"""Odd, so that the last batch is short, and under 2²⁴, so that float32 holds each line number."""
USERS, ITEMS = 50_000, 4096
"""Enough that no id comes 2²⁴ times, past which float32 could not count it."""
BATCH_SIZE = 2**16
TABLES_LR = 256
"""A power of two, which scales the stamps without rounding them."""
SAVE_STEPS = 100
LEAST_ROWS = 30_000_000
"""Fewer leave no room for two kills, each with a checkpoint of its own before it."""
SAMPLE_SECONDS = 3


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def write_job(folder: Path) -> Path:
    job = {
        "run_dir": f"{folder}/run",
        "data": {"train": f"{folder}/rows", "prepared_dir": f"{folder}/prepared"},
        "features": {
            "user": {"hash_size": 2**16},
            "item": {"hash_size": 2**13},
            "place": {"kind": "numeric", "columns": ["file", "line"], "scale": "none"},
        },
        "model": {
            "head": "benchmarks.stamps:StampingMLP",
            "dim": 4 + STAMP_WIDTH,
            "mlp": {"widths": [8]},
            "options": {"file_rows": FILE_ROWS},
        },
        "train": {
            "batch_size": BATCH_SIZE,
            "epochs": 1,  # if left out, some rows are held out for validation
            "shuffle_rows": 32 * BATCH_SIZE,
            "lr": 0.003,
            "compile": False,  # the head is a small part of a step
            # Stamps add up exactly only in float32, and at a constant rate.
            "precision": "fp32",
            "warmup_steps": 0,
            "decay": "none",
        },
        "tables": {"optimizer": "sgd", "lr": TABLES_LR},
        "checkpoint": {"every_steps": SAVE_STEPS},
        "resources": {"workers": 2},
    }
    path = folder / "job.yaml"
    path.write_text(yaml.safe_dump(job, sort_keys=False))
    return path


def write_rows(folder: Path, files: int) -> None:
    """Writes `folder/rows`, unless it is there."""
    if (folder / "rows").exists():
        return
    random = np.random.default_rng(0)
    user, item = (random.integers(count, size=FILE_ROWS) for count in (USERS, ITEMS))
    logit = random.normal(size=USERS)[user] + random.normal(size=ITEMS)[item] - 3
    rows = pa.table(
        {
            "label": (random.logistic(size=FILE_ROWS) < logit).astype(np.int32),
            "user": pa.array(user).cast(pa.string()),
            "item": pa.array(item).cast(pa.string()),
            "line": np.arange(FILE_ROWS, dtype=np.int32),
        }
    )
    unfinished = folder / "rows.part"
    shutil.rmtree(unfinished, ignore_errors=True)
    paths = [unfinished / f"file={number}/rows.parquet" for number in range(files)]
    for path in paths:
        path.parent.mkdir(parents=True)
    pq.write_table(rows, paths[0])
    for path in paths[1:]:
        path.hardlink_to(paths[0])
    unfinished.rename(folder / "rows")


def prepare(folder: Path, job: Path) -> tuple[Cost, bool]:
    """What preparing cost, and whether that was paid by an earlier call."""
    record, prepared = folder / "prepare.json", folder / "prepared"
    if not record.exists():  # going on from an unfinished `prepare` would give too short a time
        shutil.rmtree(prepared, ignore_errors=True)
    before, usage = set(prepared.glob("*/prepared.json")), Usage()
    seconds = usage.run("prepare", job, every=SAMPLE_SECONDS)
    is_reused = set(prepared.glob("*/prepared.json")) == before
    if not is_reused:
        cost = Cost(seconds, usage.cpu_seconds, usage.peak_bytes)
        storage.write_json(str(record), cost._asdict())
    return Cost(**storage.read_json(str(record))), is_reused


class Training:
    """One run of the job, from its first step, through both kills."""

    def __init__(self, job: Path, run: RunFolder, steps: int) -> None:
        self._job = job
        self._run = run
        self._steps = steps
        self._usage = Usage()
        self._sampled_at = 0.0
        self._logged_percent = 0
        self.kills: list[str] = []

    def run(self) -> Cost:
        start = time.perf_counter()
        with Command("train", self._job) as command:
            self._until_between_saves(command, self._steps // 3)
            command.named("RayTrainWorker")[-1].kill()
            self._record_kill("a worker")
            self._until_between_saves(command, self._steps - 3 * SAVE_STEPS // 2)
            command.process.kill()
            self._record_kill("the whole run")
            if left := command.left_behind():
                raise SystemExit(f"the killed run left processes behind: {left}")
        with Command("train", self._job) as command:
            self._until(command, lambda: storage.exists(self._run.result))
            if command.end():
                raise SystemExit("ctrdist train failed")
        return Cost(time.perf_counter() - start, self._usage.cpu_seconds, self._usage.peak_bytes)

    def _step(self) -> int:
        return (storage.read_json(self._run.status) or {}).get("step", 0)

    def _until_between_saves(self, command: Command, about: int) -> None:
        """So that a kill loses some steps, which must be trained again and count only once."""
        step = about - about % SAVE_STEPS + SAVE_STEPS // 3
        self._until(command, lambda: self._step() >= step and any(stored.committed(self._run.uri)))

    def _until(self, command: Command, condition: Callable[[], bool]) -> None:
        while not condition():
            if command.process.poll() is not None:
                raise SystemExit(f"ctrdist train ended early, at step {self._step():,}")
            if time.monotonic() - self._sampled_at > SAMPLE_SECONDS:
                self._sampled_at = time.monotonic()
                command.running()  # notes its processes, to end them if this script fails
                self._usage.sample(command.process.pid)
                self._log_progress()
            time.sleep(0.2)

    def _log_progress(self) -> None:
        status = storage.read_json(self._run.status) or {}
        percent = 100 * status.get("step", 0) // self._steps
        if percent >= self._logged_percent + 5:
            self._logged_percent = percent
            log(f"{percent}%: {status.get('summary', '')}")

    def _record_kill(self, victim: str) -> None:
        saved = stored.open_checkpoint(next(stored.committed(self._run.uri))).progress.step
        self.kills.append(
            f"Killed {victim} at step {self._step():,} of {self._steps:,}, with a checkpoint at "
            f"step {saved:,} (row {saved * BATCH_SIZE:,})."
        )
        log(self.kills[-1])


def check(run: RunFolder, rows: int) -> None:
    result = run.read_result()
    if result["rows_trained"] != rows:
        raise SystemExit(f"FAILED: {result['rows_trained']:,} rows were trained, of {rows:,}")
    checkpoint = stored.open_checkpoint(run.checkpoint(result["steps"]))
    expected = sum_of_stamps(rows)
    for table in ("user", "item"):
        found = stamps_in(checkpoint.tensor(Part.TABLES.tensor(table)), TABLES_LR)
        if found != expected:
            raise SystemExit(
                f"FAILED: the stamps in the table {table} add up to {found}, and those of the "
                f"input to {expected}. The first number counts the rows."
            )


def disk_bytes(folder: Path) -> int:
    """Counts a file once, however many hard links it has."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum({file.st_ino: file.st_size for file in files}.values())


def cost_line(name: str, cost: Cost, written: Path) -> list[str]:
    minutes = [f"{seconds / 60:,.1f}" for seconds in (cost.seconds, cost.cpu_seconds)]
    gigabytes = [f"{size / 1e9:,.2f}" for size in (cost.peak_bytes, disk_bytes(written))]
    return [name, *minutes, *gigabytes]


def print_result(result: dict[str, Any]) -> None:
    seconds = sum(result["seconds"].values())
    shares = [f"{phase} {spent / seconds:.0%}" for phase, spent in result["seconds"].items()]
    print(f"After the last kill: {result['rows_per_second']:,.0f} rows/s; {', '.join(shares)}.")
    print(f"AUC on a sample of the training rows: {result['training_sample']['auc']:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=2_200_000_000, help="rounded up to whole files")
    parser.add_argument("--only-prepare", action="store_true", help="stop before training")
    options = parser.parse_args()
    if options.rows < LEAST_ROWS:
        parser.error(f"--rows must be at least {LEAST_ROWS}, to leave room for the kills")
    files = math.ceil(options.rows / FILE_ROWS)
    rows = files * FILE_ROWS
    folder = Path(workload.folder(), "billions", str(rows))
    write_rows(folder, files)
    job, run = write_job(folder), RunFolder(f"{folder}/run")
    storage.remove(run.uri)
    preparing, is_reused = prepare(folder, job)
    name = "prepare (measured earlier)" if is_reused else "prepare"
    costs = [
        ["", "minutes", "CPU minutes", "peak memory, GB", "disk, GB"],
        cost_line(name, preparing, folder / "prepared"),
    ]
    if options.only_prepare:
        print(aligned(costs))
        return

    training = Training(job, run, math.ceil(rows / BATCH_SIZE))
    costs.append(cost_line("train, with both kills", training.run(), folder / "run"))
    print(workload.hardware())
    print(f"The input: {files:,} links to a file of {disk_bytes(folder / 'rows') / 1e6:,.0f} MB.")
    print(aligned(costs), *training.kills, sep="\n")
    print_result(run.read_result())
    check(run, rows)
    print(f"Each of the {rows:,} rows was trained once: both tables hold the sum of their stamps.")


if __name__ == "__main__":
    main()

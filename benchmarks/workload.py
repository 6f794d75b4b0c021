"""The reference workload that the benchmarks share, kept in `runs/benchmarks/`."""

import gzip
import os
import re
import shutil
import statistics
from collections.abc import Sequence
from pathlib import Path

import torch

from ctrdist import api, storage
from ctrdist.config import recipes
from ctrdist.config.job import Job
from ctrdist.config.load import load_job

CORES = sorted(os.sched_getaffinity(0))
RECIPE = str(recipes.folder() / "criteo/reference.yaml")
ROWS = 3_000_000


def folder() -> str:
    os.makedirs(path := storage.absolute("runs/benchmarks"), exist_ok=True)
    return path


def synthetic(rows: int) -> str:
    """The folder of so many made-up rows. Makes them, unless they are there."""
    if not storage.find(data := f"{folder()}/synth-{rows}"):
        api.synth(f"{data}.part", rows)
        os.rename(f"{data}.part", data)
    return data


def overrides(rows: int = ROWS) -> list[str]:
    return [f"data.train={synthetic(rows)}", f"data.prepared_dir={folder()}/prepared"]


def reference(run_dir: str, *more: str, rows: int = ROWS) -> Job:
    return load_job(RECIPE, [*overrides(rows), f"run_dir={run_dir}", *more])


def gzip_days(target: Path, source: str | None = None) -> None:
    """Each file of `source`, by default the reference rows, as `day_N.gz`."""
    target.mkdir()
    for number, file in enumerate(storage.find(source or reference(folder()).data.train[0])):
        with open(file.uri, "rb") as text, gzip.open(target / f"day_{number}.gz", "wb", 1) as day:
            shutil.copyfileobj(text, day)


def hardware() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    bf16 = "with" if torch.cpu._is_avx512_bf16_supported() else "without"
    text = f"{len(CORES)} cores of {cpu[1] if cpu else 'a CPU'}, {bf16} bf16"
    if torch.cuda.is_available():
        text += f"; {torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    return f"{text}; torch {torch.__version__}"


def spread(values: Sequence[float], form: str = ",.0f") -> str:
    """The median, and the least and the most."""
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"

"""Whether this installation can train, and with what arithmetic."""

import shutil
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError

SUPPORTED = {"2.13": ("1.8.0", "1.8.0"), "2.11": ("1.6.0", "1.6.1")}
"""For each torch: the FBGEMM and the TorchRec that go with it."""
COMPILE_FROM_ROWS = 5_000_000
_HERE = "this machine"


def installed() -> dict[str, str | None]:
    """The versions that matter, and under `driver` the CUDA that torch can use here, if any."""

    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    names = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")
    driver = torch.version.cuda if torch.cuda.is_available() else None
    return {name: version(name) for name in names} | {"driver": driver}


def check_versions(found: dict[str, str | None], device: str, where: str = _HERE) -> None:
    """Looks at versions alone: importing a wrong pair ends in a linker error."""

    def minor(version: str | None) -> str:
        return ".".join((version or "").split(".")[:2])

    series = minor(found["torch"]) if minor(found["torch"]) in SUPPORTED else next(iter(SUPPORTED))
    fbgemm, torchrec = SUPPORTED[series]
    # The CUDA build of FBGEMM also runs on CPU, but can be imported only where there is a driver.
    cuda = device == "cuda" or bool(found["driver"] and found["fbgemm-gpu"])
    build, other = ("fbgemm-gpu", "fbgemm-gpu-cpu") if cuda else ("fbgemm-gpu-cpu", "fbgemm-gpu")
    wanted = {"torch": f"{series}.0", build: fbgemm, "torchrec": torchrec}
    wrong = [name for name, version in wanted.items() if minor(found[name]) != minor(version)]
    if not wrong and not found[other]:
        return
    pip = f"{sys.executable if where == _HERE else 'python'} -m pip"
    commands = [f"{pip} uninstall -y {build} {other}"] if found[other] else []
    extras = " iopath pyre-extensions tensordict torchmetrics==1.0.3" * (not found["torchrec"])
    commands.append(f"{pip} install torch=={series}.0 {build}=={fbgemm}{extras}")
    commands.append(f"{pip} install --no-deps torchrec=={torchrec}")
    shown = [*wanted, other] if found[other] else wanted
    has = ", ".join(f"{name} {found[name] or 'missing'}" for name in shown)
    needs = ", ".join(f"{name} {version}" for name, version in wanted.items())
    raise RunError(
        f"{where} has {has}, but training needs {needs}. Run:\n  {' && '.join(commands)}"
    )


def check_this_machine(job: Job) -> None:
    found, asked = installed(), job.resources.device
    if asked == "cuda" and not found["driver"]:
        raise JobError("resources.device: this machine has no GPU that torch can use")
    device = "cuda" if found["driver"] and asked != "cpu" else "cpu"
    check_device(job, device)
    check_versions(found, device)


def check_device(job: Job, device: str) -> None:
    if device == "cpu" and job.tables.optimizer == "adam":
        raise JobError(
            "tables.optimizer: fused adam needs CUDA; on CPU the choices are rowwise_adagrad, "
            "adagrad and sgd, or replicate the tables (tables.replicate_up_to)"
        )
    if device == "cpu" and any(
        kind.startswith("table_") and kind != "table_wise" for kind in job.tables.kinds
    ):
        raise JobError("tables: table_row_wise and table_column_wise sharding need CUDA")


def uses_bf16(job: Job, device: torch.device) -> bool:
    if job.train.precision != "auto":
        return job.train.precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def compiles(job: Job, rows: int, device: torch.device) -> bool:
    """With a cold cache, compiling takes half a minute, which a short run can't win back.

    On CPU, torch 2.13's compiled dropout is slower than the plain one.
    """
    pays = rows >= COMPILE_FROM_ROWS and (device.type == "cuda" or not job.model.mlp.dropout)
    wanted = pays if job.train.compile == "auto" else job.train.compile
    return bool(wanted and shutil.which("g++"))


def compiled(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """With CUDA graphs on a GPU."""
    mode = "reduce-overhead" if device.type == "cuda" else None
    return torch.compile(function, dynamic=False, mode=mode)

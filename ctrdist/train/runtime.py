"""Whether this installation can train, in which precision, and whether it compiles."""

import shutil
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError

SUPPORTED = {"2.13": ("1.8.0", "1.8.0"), "2.11": ("1.6.0", "1.6.1")}
"""For each torch version: the matching versions of FBGEMM and TorchRec."""
KERNELS = dict.fromkeys(("1.8.0", "1.6.0"), ("sm_80", "sm_90a", "sm_100a"))
"""What PyPI's wheels of fbgemm-gpu are compiled for. They hold no PTX for other cards. Other
builds, such as 1.8.0+cu126, are not listed, and no card is refused for them."""
COMPILE_FROM_ROWS = 5_000_000
NCCL_ENVIRONMENT = {"TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
"""NCCL's watchdog would abort the process on a CUDA error, which then looks like a lost worker."""
_HERE = "this machine"


def installed() -> dict[str, Any]:
    """The versions of the packages that training needs. `driver` is the CUDA version that torch
    can use here, if any, and `cards` lists each GPU as (name, major, minor compute capability)."""

    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    names = ("torch", "fbgemm-gpu", "fbgemm-gpu-cpu", "torchrec")
    driver = torch.version.cuda if torch.cuda.is_available() else None
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if driver else 0))
    cards = [(gpu.name, gpu.major, gpu.minor) for gpu in gpus]
    return {name: version(name) for name in names} | {"driver": driver, "cards": cards}


def check_versions(versions: dict[str, Any], device: str, where: str = _HERE) -> None:
    """Refuses packages that don't go together, and GPUs that FBGEMM has no kernels for."""
    _check_packages(versions, device, where)
    if device == "cuda":
        _check_cards(versions["fbgemm-gpu"], versions["cards"], where)


def check_own_card(device: torch.device, where: str) -> None:
    """A node with mixed cards passes `check_versions`, so each worker checks the one it got."""
    if device.type == "cuda":
        versions = installed()
        _check_cards(versions["fbgemm-gpu"], [versions["cards"][device.index]], where)


def _check_cards(fbgemm: str, cards: list[tuple[str, int, int]], where: str) -> None:
    def has_kernels(major: int, minor: int) -> bool:
        # Code for sm_80 also runs on later 8.x cards. Code for sm_100a runs on 10.0 alone.
        fitting = {f"sm_{major}{minor}a", *(f"sm_{major}{older}" for older in range(minor + 1))}
        return not fitting.isdisjoint(KERNELS[fbgemm])

    if fbgemm in KERNELS and cards and not any(has_kernels(*card[1:]) for card in cards):
        name, major, minor = cards[0]
        raise RunError(
            f"{where} has the GPU {name} (sm_{major}{minor}), but fbgemm-gpu {fbgemm} has kernels "
            f"only for {', '.join(KERNELS[fbgemm])}. Use a card such as an A100, A10, L4, H100 or "
            "B200, install a build of FBGEMM for this card, or set resources.device=cpu"
        )


def _check_packages(versions: dict[str, Any], device: str, where: str) -> None:
    """Compares version numbers, because importing a mismatched pair ends in a linker error."""

    def minor(version: str | None) -> str:
        return ".".join((version or "").split(".")[:2])

    series = (
        minor(versions["torch"]) if minor(versions["torch"]) in SUPPORTED else next(iter(SUPPORTED))
    )
    fbgemm, torchrec = SUPPORTED[series]
    # The CUDA build of FBGEMM also runs on CPU, but can be imported only where there is a driver.
    cuda = device == "cuda" or bool(versions["driver"] and versions["fbgemm-gpu"])
    build, other = ("fbgemm-gpu", "fbgemm-gpu-cpu") if cuda else ("fbgemm-gpu-cpu", "fbgemm-gpu")
    wanted = {"torch": f"{series}.0", build: fbgemm, "torchrec": torchrec}
    wrong = [name for name, version in wanted.items() if minor(versions[name]) != minor(version)]
    if not wrong and not versions[other]:
        return
    pip = f"{sys.executable if where == _HERE else 'python'} -m pip"
    commands = [f"{pip} uninstall -y {build} {other}"] if versions[other] else []
    extras = (
        "" if versions["torchrec"] else " iopath pyre-extensions tensordict torchmetrics==1.0.3"
    )
    commands.append(f"{pip} install torch=={series}.0 {build}=={fbgemm}{extras}")
    commands.append(f"{pip} install --no-deps torchrec=={torchrec}")
    shown = [*wanted, other] if versions[other] else wanted
    has = ", ".join(f"{name} {versions[name] or 'missing'}" for name in shown)
    needs = ", ".join(f"{name} {version}" for name, version in wanted.items())
    if versions["fbgemm-gpu"] and not cuda:
        needs += (
            ", as torch finds no NVIDIA driver here. If this environment is meant for GPUs, leave "
            "it and use a machine that has one"
        )
    verb = "Otherwise run" if versions["fbgemm-gpu"] and not cuda else "Run"
    raise RunError(
        f"{where} has {has}, but training needs {needs}. {verb}:\n  {' && '.join(commands)}"
    )


def check_this_machine(job: Job) -> None:
    versions, asked = installed(), job.resources.device
    if asked == "cuda" and not versions["driver"]:
        raise JobError("resources.device: this machine has no GPU that torch can use")
    device = "cuda" if versions["driver"] and asked != "cpu" else "cpu"
    check_device(job, device)
    check_versions(versions, device)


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
    """With a cold cache, compiling takes half a minute, more than a short run would gain.

    On CPU, torch 2.13's compiled dropout is slower than eager dropout.
    """
    pays = rows >= COMPILE_FROM_ROWS and (device.type == "cuda" or not job.model.has_dropout)
    wanted = pays if job.train.compile == "auto" else job.train.compile
    return bool(wanted and shutil.which("g++"))


def compiled(
    function: Callable[..., Any], device: torch.device, any_rows: bool = False
) -> Callable[..., Any]:
    """Compiles for fixed shapes, and on a GPU into CUDA graphs; or else for `any_rows`.

    A `torch.autograd.grad` in `function` joins the forward pass's graph, so both are one launch.
    """
    mode = "reduce-overhead" if device.type == "cuda" and not any_rows else None
    with_backward = torch._dynamo.config.patch(trace_autograd_ops=True)
    return with_backward(torch.compile(function, dynamic=any_rows, mode=mode))

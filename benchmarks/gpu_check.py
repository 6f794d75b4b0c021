"""The tests on CUDA and the speed benchmark, most important first. It prints as it goes.

    python -m benchmarks.gpu_check [PART ...]

A test that needs more GPUs than there are is skipped, with that reason. With several GPUs the
tests run over NCCL, and the benchmark adds its scaling.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import workload

PYTEST = "pytest -v -rs --tb=short --no-header"
SPEED = "benchmarks.speed --models deepfm --steps-only --rounds 5 --batch"
PARTS = {
    "parity": f"{PYTEST} tests/train/test_parity.py",  # includes fused Adam
    "exchange": f"{PYTEST} tests/tables/test_exchange.py tests/tables/test_coding.py",
    "default-device": f"{PYTEST} tests/launch/on_ray/test_train.py -k default_device",
    # One worker trains without Ray, as above, unless it has Ray Train's callbacks, as here.
    "ray": f"{PYTEST} tests/launch/on_ray/test_library.py -k ray_worker_gives_the_same_bits",
    "compiled": f"{PYTEST} tests/train/test_compiled.py",  # bf16, dropout and batch norm
    "resume": f"{PYTEST} tests/checkpoint/test_resume.py",
    "plans": f"{PYTEST} tests/tables/test_cuda_plans.py",  # includes host-memory tables
    "syncs": f"{PYTEST} tests/train/test_syncs.py",
    "rankers": f"{PYTEST} tests/train/test_rankers.py",  # histories, tasks and vectors
    "groups": f"{PYTEST} tests/objectives/test_grouped.py",
    "retrieval": f"{PYTEST} tests/objectives/test_retrieval.py",  # all three models
    "speed-65536": f"{SPEED} 65536",
    "steps": f"{PYTEST} tests/tables/test_tables.py tests/train/test_step.py",
    "memory": f"{PYTEST} tests/tables/test_memory.py tests/tables/test_torchrec_internals.py",
    "export": f"{PYTEST} tests/export/test_agreement.py -k deepfm",
    "export-crosses": f"{PYTEST} tests/export/test_agreement.py -k crosses",
    "speed-4096": f"{SPEED} 4096",
    "speed-histories": "benchmarks.histories",
    "speed-hstu": "benchmarks.next_item",
}


def verdict_of(command: str) -> str:
    """Runs a part. It is "ok" only if nothing in it failed or was skipped."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        environment = os.environ | {
            "CTRDIST_TEST_DEVICE": "cuda",
            "PYTHONUNBUFFERED": "1",
            "PYTEST_ADDOPTS": f"--junitxml={report}",
        }
        if subprocess.call([sys.executable, "-m", *command.split()], env=environment):
            return "FAILED"
        if not report.exists():  # a benchmark
            return "ok"
        counts = ElementTree.parse(report).getroot()[0].attrib
    return "ok" if counts["skipped"] == "0" else f"{counts['skipped']} of {counts['tests']} skipped"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of: {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part {', '.join(sorted(unknown))}; the parts are {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        print("torch finds no GPU, so nothing was checked.")
        return 1
    print(workload.hardware(), flush=True)
    verdicts, failed = [], False
    for name in names:
        print(f"\n## {name}", flush=True)
        began = time.monotonic()
        verdict = verdict_of(PARTS[name])
        failed |= verdict == "FAILED"
        verdicts.append(f"{name}: {verdict}, {time.monotonic() - began:.0f} s")
        print(verdicts[-1], flush=True)
    print("\n## Summary", *verdicts, sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

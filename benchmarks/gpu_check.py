"""The parity, resume and export tests on CUDA, and the speed benchmark. Prints a report.

    python -m benchmarks.gpu_check

Tests that need more GPUs than there are skip themselves. With several, they run over NCCL, and the
benchmark adds its scaling. The parts run side by side, but for the benchmark.
"""

import itertools
import os
import subprocess
import sys
import time

import torch

from benchmarks import workload

TESTS = {
    "parity": "tests/train/test_parity.py",
    "tables and steps": "tests/train/test_tables.py tests/train/test_step.py",
    "resume": "tests/checkpoint/test_resume.py",
    "export": "tests/export/test_agreement.py -k deepfm",
    "crosses and bags": "tests/export/test_agreement.py -k crosses",
    "Ray": "tests/on_ray/test_train.py -k default_device",
}
SPEED = "--models deepfm --steps-only --rounds 5 --batch"


def main() -> int:
    if not torch.cuda.is_available():
        print("torch finds no GPU, so nothing was checked.")
        return 1
    began, environment = time.monotonic(), os.environ | {"CTRDIST_TEST_DEVICE": "cuda"}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}

    def start(module: str, arguments: str) -> subprocess.Popen:
        return subprocess.Popen(
            [sys.executable, "-m", module, *arguments.split()], env=environment, **output
        )

    report, failed = [workload.hardware()], False
    tests = {name: start("pytest", f"-q --tb=short {paths}") for name, paths in TESTS.items()}
    workload.overrides()
    speeds = ((f"batch {n}", start("benchmarks.speed", f"{SPEED} {n}")) for n in (4096, 65_536))
    for name, process in itertools.chain(tests.items(), speeds):
        said = process.communicate()[0].strip()
        failed |= bool(process.returncode)
        whole = process.returncode or name not in tests
        report.append(f"{name}: {'FAILED' if process.returncode else 'ok'}")
        report.append(said if whole else said.splitlines()[-1])
    print(*report, f"{time.monotonic() - began:.0f} s in all.", sep="\n")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

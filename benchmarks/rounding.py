"""What it does to a model's quality that two workers exchange their gradients as bytes.

    python -m benchmarks.rounding JOB [KEY=VALUE ...]

It compares the validation metric under `train.precision: auto` and `fp32`, seed by seed.
"""

import sys
import tempfile

import numpy as np

from ctrdist.config.load import load_job
from ctrdist.prepare.summary import aligned
from tests.jobs import train

SEEDS = range(3)


def main(path: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:

        def metric(precision: str, seed: int) -> float:
            keys = [f"run_dir={scratch}/{precision}-{seed}", f"data.prepared_dir={scratch}/rows"]
            keys += [f"train.precision={precision}", f"train.seed={seed}", "data.test=null"]
            job = load_job(path, [*overrides, *keys])
            return train(job, world=2)["valid"][job.metric]

        exact, rounded = (
            np.array([metric(precision, seed) for seed in SEEDS]) for precision in ("fp32", "auto")
        )
    rows = [["", *(f"seed {seed}" for seed in SEEDS), "mean"]]
    for name, values in {"fp32": exact, "auto": rounded, "change": rounded - exact}.items():
        rows.append([name, *(f"{value:.5f}" for value in (*values, values.mean()))])
    print(aligned(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])

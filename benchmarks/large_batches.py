"""Compares a batch of 32,768 rows with one of 1,024, on MovieLens-1M as clicks.

python -m benchmarks.large_batches [--data data/ml1m] [--seeds 0 1] [--cases small large]

The folder has train.csv, valid.csv and test.csv: see "The data" in docs/models.md. The job is the
one that `ctrdist init` writes. A run takes two or three minutes on one core.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from ctrdist import api

CASES = {
    "small": ["train.batch_size=1024"],
    "large": ["train.batch_size=32768"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/ml1m"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = f"{folder}/job.yaml"
        api.init(options.data / "train.csv", job, label="label")
        data = [
            f"data.valid={options.data}/valid.csv",
            f"data.test={options.data}/test.csv",
            "data.split.valid=0",
            f"data.prepared_dir={folder}/prepared",
        ]
        for case in options.cases:
            test_aucs = []
            for seed in options.seeds:
                run = [f"run_dir={folder}/{case}-{seed}", f"train.seed={seed}"]
                result = api.train(job, *data, *run, *CASES[case])
                test_aucs.append(result["test"]["auc"])
                print(
                    f"{case}, seed {seed}: {result['steps']:,} steps, "
                    f"valid AUC {result['valid']['auc']:.4f}, test AUC {test_aucs[-1]:.4f}",
                    flush=True,
                )
            print(f"{case}: mean test AUC {statistics.mean(test_aucs):.4f}", flush=True)


if __name__ == "__main__":
    main()

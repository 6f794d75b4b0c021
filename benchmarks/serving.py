"""The predictor on the reference model: rows/s from raw TSV beside training's.

python -m benchmarks.serving
"""

import tempfile
import time
from statistics import median

from benchmarks import speed, workload
from ctrdist import api, storage
from tests.jobs import train


def main() -> None:
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        train(job := workload.reference(f"{folder}/run", "train.compile=false", rows=100_000))
        api.export(job.run_dir, bundle := f"{folder}/bundle")
        raw = storage.find(workload.reference(folder).data.train[0])[0].uri

        def scoring() -> float:
            start = time.perf_counter()
            rows = api.predict(bundle, raw, f"{folder}/scores.parquet", overwrite=True)
            return rows / (time.perf_counter() - start)

        step = speed.ours(job.train.batch_size, [workload.CORES])
        rates = speed.interleaved({"the training step": step}, 25, {"predict, from TSV": scoring})
        print(workload.hardware())
        for name, values in rates.items():
            print(f"{name}: {workload.spread(values)} rows/s")
        print(
            f"ratio: {median(rates['predict, from TSV']) / median(rates['the training step']):.2f}"
        )


if __name__ == "__main__":
    main()

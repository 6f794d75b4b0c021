"""What each id of a bag adds to the peak memory of `prepare`.

    python -m benchmarks.bags

One Parquet file of 30,000 rows, which is read as one chunk, with 400 ids a row against one.
"""

import subprocess
import sys
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workload
from ctrdist.prepare.summary import aligned

ROWS, LENGTH = 30_000, 400
FEATURES = {
    "a vocabulary": "{kind: multi}",
    "a vocabulary, mean": "{kind: multi, pooling: mean}",
    "hashed, mean": "{kind: multi, pooling: mean, hash_size: 1000000}",
}
PEAK = """
import re, sys
from ctrdist import cli
assert cli.run() == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def peak_bytes(length: int, kind: pa.DataType, feature: str) -> int:
    ids = pa.array(np.random.default_rng(0).integers(100_000, size=ROWS * length)).cast(kind)
    history = pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32) * length, ids)
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"label": np.arange(ROWS) % 2, "ids": history}), f"{folder}/rows")
        with open(job := f"{folder}/job.yaml", "w") as file:
            file.write(f"run_dir: {folder}/run\ndata: {{train: {folder}/rows}}\n")
            file.write(f"features: {{ids: {feature}}}\n")
        command = [sys.executable, "-c", PEAK, "prepare", job]
        said = subprocess.run(command, check=True, capture_output=True).stdout
    return 1024 * int(said.split()[-1])


def main() -> None:
    kinds = pa.int64(), pa.string()
    rows = [["bytes an id", *map(str, kinds)]]
    for name, feature in FEATURES.items():
        added = (peak_bytes(LENGTH, k, feature) - peak_bytes(1, k, feature) for k in kinds)
        rows.append([name, *(f"{size / (ROWS * (LENGTH - 1)):.0f}" for size in added)])
    print(workload.hardware(), aligned(rows), sep="\n")


if __name__ == "__main__":
    main()

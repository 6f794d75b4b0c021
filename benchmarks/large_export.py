"""Exports a table of over 2³¹ elements, and checks its rows and the export's private memory.

    python -m benchmarks.large_export

It needs 11 GB of memory to make the checkpoint, and 27 GB of disk.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks import workload
from benchmarks.memory import private, watch
from ctrdist import Predictor
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.save import Saver
from ctrdist.export.onnx import onnx_inputs
from ctrdist.model.network import Network
from ctrdist.tables.slices import Part, TensorSlice, replicated_slice
from tests.jobs import launch_of, make_job
from tests.ranks import on_ranks

ROWS, WIDTH = 2**27 + 1000, 16
MARKED = [0, 1, 2**26, 2**27 - 1, 2**27, ROWS - 1]


def marks(rows: list[int]) -> np.ndarray:
    return np.array([np.random.default_rng(row).random(WIDTH, np.float32) for row in rows])


def save(launch) -> None:
    """One rank's half of the table, through the trainer's own saver. It copies what it saves, so
    the table here is one row seen many times, and the marks go into that copy."""
    rank, half = torch.distributed.get_rank(), ROWS // 2
    table = torch.full((1, WIDTH), 0.01).expand(half, WIDTH)
    dense = Network(launch.job, launch.layout).state_dict()
    shards = [TensorSlice(Part.TABLES.tensor("item"), (ROWS, WIDTH), table, rank * half)]
    shards += [
        replicated_slice(Part.NETWORK.tensor(name), tensor) for name, tensor in dense.items()
    ]
    saver = Saver(launch.origin, lambda: shards, {})
    shards[0] = shards[0]._replace(tensor=saver._buffers[0].copy_(table))
    own = [row for row in MARKED if row // half == rank]
    shards[0].tensor[[row % half for row in own]] = torch.from_numpy(marks(own))
    saver.save(Progress(1))
    saver.wait()


def main() -> None:
    with tempfile.TemporaryDirectory(dir=workload.folder()) as folder:
        changes = {
            "features": {"item": {"hash_size": ROWS}},
            "model": {"name": "dnn", "dim": WIDTH},
        }
        launch = launch_of(make_job(Path(folder), changes))
        on_ranks(2, lambda: save(launch))
        export = ("export", f"{folder}/run", f"{folder}/bundle", "--onnx")
        seconds, peak = watch(*export, count=private, every=0.01)
        predictor = Predictor(f"{folder}/bundle")
        assert np.array_equal(
            predictor.table_rows("item", np.array(MARKED, np.int32)), marks(MARKED)
        )
        session = onnxruntime.InferenceSession(f"{folder}/bundle/onnx/model.onnx")
        assert list(onnx_inputs(predictor, {"item": 1})) == ["ids"]
        (scores,) = session.run(None, {"ids": np.array(MARKED)[:, None]})
        with torch.no_grad():
            logits = predictor.network(
                torch.zeros(6, 0), {"fields": torch.from_numpy(marks(MARKED))[:, None]}
            )[:, 0]
        assert np.allclose(scores, logits.sigmoid(), atol=1e-6) and scores.std() > 1e-3
    print(
        f"{ROWS * WIDTH:,} elements in {seconds:.0f} s, with {peak / 1e9:.2f} GB of private memory."
    )
    print("The first, middle and last rows are right, in the bundle and through ONNX Runtime.")


if __name__ == "__main__":
    main()

"""What the model of a step predicts for H100s, from the bytes of plans for real rows.

    python -m benchmarks.prediction data/criteo/train.tsv.gz

Nothing is measured here. docs/performance.md has the model, and where its constants come from.
"""

import sys
import tempfile

from benchmarks import workload
from ctrdist.config.load import changed, load_job
from ctrdist.launch.resolve import resolve_run
from ctrdist.loading.traffic import traffic_of
from ctrdist.model.network import Network
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.summary import aligned
from ctrdist.tables.machines import Machines
from ctrdist.tables.placement import plan_tables

PER_NODE = 8
HOST_SECONDS = 2.6e-3
ROW_SECONDS = 2.96e6 / 200e12 + 26 * 0.5e-9
"""DeepFM's products at 200 TFLOP/s, and its 26 lookups with their updates."""
IN_A_NODE, BETWEEN_NODES = 200e9, 25e9


def network_seconds(sent_bytes: int, world: int) -> float:
    """None of it is taken to be hidden behind other work."""
    to_other_nodes = (world - PER_NODE) / (world - 1)
    return sent_bytes * (to_other_nodes / BETWEEN_NODES + (1 - to_other_nodes) / IN_A_NODE)


def main(source: str) -> None:
    rows = [
        ["rows a GPU", "GPUs", "MB a rank: mean", "most", "million rows/s", "if the host kept up"]
    ]
    for share in (4096, 65536):
        with tempfile.TemporaryDirectory() as run:
            keys = [f"data.train={source}", f"run_dir={run}", f"train.batch_size={share}"]
            launch = resolve_run(load_job(workload.RECIPE, keys), Preparation.run, print)
            traffic = traffic_of(launch.reading(0, 1, range(launch.steps)))
        widths = Network(launch.job, launch.layout).widths
        for world in (8, 16, 64):
            job = changed(launch.job, {"train.batch_size": share * world})
            machines = Machines("cuda", world, PER_NODE, 80 * 10**9, 10**11)
            sent = plan_tables(job, launch.layout, widths, machines, traffic).sent_bytes
            device_seconds = share * ROW_SECONDS + network_seconds(max(sent), world)
            rates = (
                world * share / seconds
                for seconds in (max(HOST_SECONDS, device_seconds), device_seconds)
            )
            figures = [figure / 1e6 for figure in (sum(sent) / world, max(sent), *rates)]
            rows.append([f"{share:,}", str(world), *(f"{figure:,.2f}" for figure in figures)])
    print(aligned(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Each worker's stream of batches, which Ray Data's actors read, shuffle and pack."""

import itertools
import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ctrdist.base.process import reuse_freed_memory
from ctrdist.base.threads import in_background
from ctrdist.errors import JobError
from ctrdist.launch.on_ray.nodes import live_nodes
from ctrdist.launch.on_ray.ray_internals import SleepWhenAhead
from ctrdist.loading.batch import ROUNDS_AT_ONCE, Batch, Reading

_ROUNDS_PER_EXECUTION = 4096
"""Rounds per Ray Data execution. Starting one takes seconds, and longer with more rounds."""


def stream(reading: Reading, readers: int, placement: dict[str, Any]) -> Iterator[Batch]:
    """Yields a worker's batches from `readers` actors, each of which packs whole rounds.

    The worker reads its first round itself, and trains on it while the actors start.
    """
    if not reading.rounds:
        return
    first, later = reading.read(reading.rounds[0]), _from_actors(reading, readers, placement)
    starting = in_background(lambda: list(itertools.islice(later, 1)))
    while first:
        yield first.pop(0)
    yield from starting.result()
    yield from later


def _from_actors(reading: Reading, readers: int, placement: dict[str, Any]) -> Iterator[Batch]:
    """All rounds but the first. One Ray Data execution can span many epochs.

    Readers reserve no CPU: if they did, one rank's readers could take the last CPU and starve
    another rank's.
    """
    for first in range(1, len(reading.rounds), _ROUNDS_PER_EXECUTION):
        rounds = reading.rounds[first : first + _ROUNDS_PER_EXECUTION]
        yield from _execution(reading, rounds, readers, placement)


def _execution(
    reading: Reading, rounds: range, readers: int, placement: dict[str, Any]
) -> Iterator[Batch]:
    class Reader:
        """An actor, not a task: Ray would kill a task's idle process between two rounds."""

        def __call__(self, block: pa.Table) -> pa.Table:
            reuse_freed_memory()
            try:
                return _as_block(reading.read(block["round"][0].as_py()))
            except (JobError, OSError) as error:  # Ray would wrap it in pages of traceback
                return pa.table({"error": [cloudpickle.dumps(error)]})

    logging.getLogger("ray.data").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # until Ray 2.64
    dataset = ray.data.from_blocks([pa.table({"round": [number]}) for number in rounds])
    context, options = dataset.context, dataset.context.execution_options
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None
    context.custom_execution_callback_classes = [SleepWhenAhead]
    row_bytes = 8 * int(sum(reading.layout.embeddings_per_row) + reading.layout.dense_width)
    round_bytes = reading.order.round_steps * reading.order.share(reading.world) * row_bytes
    memory = 4 * (readers + 1) * round_bytes
    options.resource_limits = options.resource_limits.copy(object_store_memory=memory)
    options.preserve_order = True
    pool = ray.data.ActorPoolStrategy(
        size=readers,
        max_tasks_in_flight_per_actor=ROUNDS_AT_ONCE + 1,
        max_concurrent_calls_per_actor=ROUNDS_AT_ONCE,
        enable_true_multi_threading=True,
    )
    blocks = dataset.map_batches(
        Reader, batch_size=None, batch_format="pyarrow", num_cpus=0, compute=pool, **placement
    )
    for block in blocks.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if "error" in block.column_names:
            raise cloudpickle.loads(block["error"][0].as_py())
        yield from _as_batches(block)


def reader_placement(cpus_wanted: int) -> dict[str, Any]:
    """Keeps readers on their worker's node if it has `cpus_wanted` CPUs, for workers and readers.

    Otherwise they spread over all nodes, including those that join later, except nodes without
    CPUs, such as the head node.
    """
    cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in live_nodes()}
    if cpus[here := ray.get_runtime_context().get_node_id()] >= cpus_wanted:
        return {"scheduling_strategy": NodeAffinitySchedulingStrategy(here, soft=True)}
    without = ",".join(node for node, count in cpus.items() if not count)
    selector = {"label_selector": {"ray.io/node-id": f"!in({without})"}} if without else {}
    return {"scheduling_strategy": "SPREAD", **selector}


def _as_block(batches: Sequence[Batch]) -> pa.Table:
    """One Arrow row per batch, which the worker maps from the object store without decoding."""
    columns = {}
    for name, arrays in zip(Batch._fields, zip(*batches, strict=True), strict=True):
        offsets = np.cumsum([0, *(0 if array is None else len(array) for array in arrays)])
        values = np.concatenate([a for a in arrays if a is not None] or [np.zeros(0, np.int32)])
        absent = pa.array([array is None for array in arrays])
        columns[name] = pa.LargeListArray.from_arrays(offsets, values, mask=absent)
    return pa.table(columns)


def _as_batches(block: pa.Table) -> Iterator[Batch]:
    for cells in zip(*block.columns, strict=True):
        yield Batch._make(cell.values.to_numpy() if cell.is_valid else None for cell in cells)

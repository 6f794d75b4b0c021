"""Each worker's stream of batches, which Ray Data's actors read, shuffle, pack and route."""

import itertools
import logging
import pickle
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray import cloudpickle

from ctrdist.base.process import reuse_freed_memory
from ctrdist.base.threads import in_background
from ctrdist.errors import JobError
from ctrdist.launch.on_ray.nodes import live_nodes, preferably_on
from ctrdist.launch.on_ray.pace import Pace
from ctrdist.loading.batch import ROUNDS_AT_ONCE, Reading
from ctrdist.loading.requests import RoutedBatch, routed_round
from ctrdist.loading.routes import RankRoutes

_ROUNDS_PER_EXECUTION = 4096
"""Rounds per Ray Data execution. Starting one takes seconds, and longer with more rounds."""
_TASKS_PER_READER = ROUNDS_AT_ONCE + 1
"""One more than a reader works on, so that it never waits for Ray Data to send the next."""


def stream(
    reading: Reading, routes: RankRoutes, readers: int, placement: dict[str, Any]
) -> Iterator[RoutedBatch]:
    """Yields a worker's batches from `readers` actors, each of which packs whole rounds.

    The worker reads its first round itself, and trains on it while the actors start.
    """
    if not reading.rounds:
        return
    first_round = routed_round(reading, routes, reading.rounds[0])
    later_batches = _from_actors(reading, routes, readers, placement)
    next_batch = in_background(lambda: list(itertools.islice(later_batches, 1)))
    while first_round:
        yield first_round.pop(0)  # frees each batch once it is trained on
    yield from next_batch.result()
    yield from later_batches


def _from_actors(
    reading: Reading, routes: RankRoutes, readers: int, placement: dict[str, Any]
) -> Iterator[RoutedBatch]:
    """All rounds but the first. One Ray Data execution can span many epochs.

    Readers reserve no CPU: if they did, one rank's readers could take the last CPU and starve
    another rank's.
    """
    for first in range(1, len(reading.rounds), _ROUNDS_PER_EXECUTION):
        rounds = reading.rounds[first : first + _ROUNDS_PER_EXECUTION]
        yield from _execution(reading, routes, rounds, readers, placement)


def _execution(
    reading: Reading, routes: RankRoutes, rounds: range, readers: int, placement: dict[str, Any]
) -> Iterator[RoutedBatch]:
    """The readers wait for the worker, and Ray Data holds nothing back. If it did, its executor,
    a thread of the worker's process, would spin and take the GIL from the step."""
    pace = Pace(lead=4 * (readers + 1))

    class Reader:
        """An actor, not a task: Ray would kill a task's idle process between two rounds."""

        def __init__(self) -> None:
            reuse_freed_memory()
            self._at_once = threading.Semaphore(ROUNDS_AT_ONCE)

        def __call__(self, block: pa.Table) -> pa.Table:
            number = block["number"][0].as_py()
            pace.wait_for_turn(rounds.index(number))
            try:
                with self._at_once:
                    return _as_block(routed_round(reading, routes, number))
            except (JobError, OSError) as error:  # Ray would wrap it in pages of traceback
                return pa.table({"error": [cloudpickle.dumps(error)]})

    # All of a reader's tasks may be waiting for their turn. The spare thread lets it read an
    # earlier round again, which the worker needs if that round was lost with a node.
    pool = ray.data.ActorPoolStrategy(
        size=readers,
        max_tasks_in_flight_per_actor=_TASKS_PER_READER,
        max_concurrent_calls_per_actor=_TASKS_PER_READER + 1,
        enable_true_multi_threading=True,
    )
    blocks = _dataset_of(rounds).map_batches(
        Reader, batch_size=None, batch_format="pyarrow", num_cpus=0, compute=pool, **placement
    )
    for block in blocks.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        if "error" in block.column_names:
            raise cloudpickle.loads(block["error"][0].as_py())
        yield from _as_batches(block)
        pace.take()
    pace.close()


def numbered_blocks(numbers: range) -> "ray.data.Dataset":
    """A quiet dataset with a block for each number, and whose blocks are never split."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated")  # until Ray 2.64
    dataset = ray.data.from_blocks([pa.table({"number": [number]}) for number in numbers])
    context = dataset.context
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.target_max_block_size = None
    return dataset


def _dataset_of(rounds: range) -> "ray.data.Dataset":
    dataset = numbered_blocks(rounds)
    context = dataset.context
    context.execution_options.preserve_order = True
    context.op_resource_reservation_enabled = False  # these two turn off Ray Data's backpressure
    context.downstream_capacity_backpressure_ratio = None
    # A reader that waits for its turn is not hung. The worker's watchdog finds real hangs.
    context.execution_no_progress_timeout_s = -1
    context.issue_detectors_config.detectors = []
    return dataset


def reader_placement(cpus_wanted: int) -> dict[str, Any]:
    """Keeps readers on their worker's node if it has `cpus_wanted` CPUs, for workers and readers.

    Otherwise they spread over all nodes, including those that join later, except nodes without
    CPUs, such as the head node.
    """
    cpus = {node.id: node.cpus for node in live_nodes()}
    this_node = ray.get_runtime_context().get_node_id()
    if cpus[this_node] >= cpus_wanted:
        return {"scheduling_strategy": preferably_on(this_node)}
    placement: dict[str, Any] = {"scheduling_strategy": "SPREAD"}
    without_cpus = [node_id for node_id, count in cpus.items() if count == 0]
    if without_cpus:
        placement["label_selector"] = {"ray.io/node-id": f"!in({','.join(without_cpus)})"}
    return placement


def _as_block(batches: list[RoutedBatch]) -> pa.Table:
    """A row for each array, which the worker maps from the object store, and one for the rest."""
    arrays: list[pickle.PickleBuffer] = []
    rest = pickle.dumps(batches, protocol=5, buffer_callback=arrays.append)
    # `pa.array` would take these memory views as they are, and then never free their arrays.
    parts = [*(array.raw() for array in arrays), memoryview(rest)]
    offsets = np.cumsum([0, *map(len, parts)])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(parts))]
    return pa.table({"part": pa.Array.from_buffers(pa.large_binary(), len(parts), buffers)})


def _as_batches(block: pa.Table) -> list[RoutedBatch]:
    *arrays, rest = (part.as_buffer() for part in block["part"])
    return pickle.loads(rest, buffers=arrays)

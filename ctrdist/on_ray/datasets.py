"""Ray Data: the engine that spreads work on files, and each worker's stream of batches."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray import cloudpickle
from ray.data._internal.execution.execution_callback import ExecutionCallback

from ctrdist.allocator import reuse_freed_memory
from ctrdist.data.batch import Batch, Reading
from ctrdist.data.engine import Result
from ctrdist.errors import JobError, RunError

_FAULTS = (JobError, RunError, OSError)
"""These travel as values, as Ray would wrap them in pages of its own traceback."""


def spread(
    items: Sequence[Any], expand: Callable[[Any], Iterable[Any]], work: Callable[[Any], Result]
) -> Iterator[Result]:
    """An `Engine` in two stages, so that the pieces of one huge file go to every core."""

    def first(block: pa.Table) -> Iterator[pa.Table]:
        reuse_freed_memory()
        try:
            for number in block["id"].to_pylist():
                yield from map(_boxed, expand(ray.get(shared)[number]))
        except _FAULTS as fault:
            yield _boxed(fault)

    def second(block: pa.Table) -> Iterator[pa.Table]:
        reuse_freed_memory()
        try:
            yield from (_boxed(work(thing)) for thing in _unboxed(block))
        except _FAULTS as fault:
            yield _boxed(fault)

    shared, cpus = ray.put(items), int(ray.cluster_resources().get("CPU", 1))
    dataset = _numbers(len(items), memory=cpus * 2**27, block_bytes=2**20)
    dataset = _mapped(dataset, first, 0, ray.data.TaskPoolStrategy(max(1, cpus // 2)))
    dataset = _mapped(dataset, second, 1, ray.data.TaskPoolStrategy())
    for block in _blocks(dataset):
        yield from _unboxed(block)


def stream(reading: Reading, readers: int, reader_cpus: int) -> Iterator[Batch]:
    """One execution serves all epochs. A reader reads, shuffles and packs a round at a time."""

    class Reader:
        """An actor: between two rounds, Ray would end a task's process for being idle."""

        def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
            reuse_freed_memory()
            try:
                for number in block["id"].to_pylist():
                    yield _as_block(reading.read(reading.rounds[number]))
            except _FAULTS as fault:
                yield _boxed(fault)

    row_bytes = 8 * (len(reading.layout.lookups) + len(reading.layout.numbers))
    round_bytes = reading.order.round_steps * reading.order.share(reading.world) * row_bytes
    dataset = _numbers(len(reading.rounds), memory=4 * (readers + 1) * round_bytes)
    dataset.context.execution_options.preserve_order = True
    dataset.context.custom_execution_callback_classes = [_Rest]
    pool = ray.data.ActorPoolStrategy(size=readers, max_tasks_in_flight_per_actor=2)
    for block in _blocks(_mapped(dataset, Reader, reader_cpus, pool)):
        yield from _unboxed(block) if "boxed" in block.column_names else _as_batches(block)


class _Rest(ExecutionCallback):
    """Once it is far enough ahead, Ray 2.61's executor spins, and takes the GIL from the step.
    This has it sleep until the worker takes a block."""

    def on_execution_step(self, executor: Any) -> None:
        queue, until = executor._output_node[1].output_queue, time.monotonic() + 0.5
        waiting = queue.num_blocks
        while waiting and queue.num_blocks == waiting and time.monotonic() < until:
            time.sleep(0.02)


def _numbers(count: int, memory: int, block_bytes: int | None = None) -> "ray.data.Dataset":
    """A block for each number. What is made of them may hold about `memory` bytes at a time."""
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    dataset = ray.data.from_blocks([pa.table({"id": [number]}) for number in range(count)])
    context = dataset.context
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = block_bytes
    limits = context.execution_options.resource_limits
    context.execution_options.resource_limits = limits.copy(object_store_memory=memory)
    return dataset


def _mapped(dataset: "ray.data.Dataset", function: Any, cpus: int, pool: Any) -> "ray.data.Dataset":
    return dataset.map_batches(
        function, batch_size=None, batch_format="pyarrow", num_cpus=cpus, compute=pool
    )


def _blocks(dataset: "ray.data.Dataset") -> Iterator[pa.Table]:
    return iter(dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0))


def _boxed(thing: Any) -> pa.Table:
    content = pa.py_buffer(cloudpickle.dumps(thing))
    offsets = pa.py_buffer(np.array([0, content.size], np.int64))
    return pa.table(
        {"boxed": pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, content])}
    )


def _unboxed(block: pa.Table) -> Iterator[Any]:
    for box in block["boxed"]:
        if isinstance(thing := cloudpickle.loads(box.as_buffer()), Exception):
            raise thing
        yield thing


def _as_block(batches: Sequence[Batch]) -> pa.Table:
    """A row for each batch. The worker maps it from the object store, with nothing to decode."""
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

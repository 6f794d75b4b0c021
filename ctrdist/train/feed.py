"""Copies each batch to the device, and sends each id to the rank that holds its embedding.

These are the stages of TorchRec's `TrainPipelineSparseDist`. That class can't be used, because it
runs the backward pass itself. On CUDA the stages run on a side stream, two batches ahead.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.loading.batch import Batch
from ctrdist.tables.exchange import Ids
from ctrdist.tables.sharded import ShardedTables

T = TypeVar("T")


class DeviceBatch(NamedTuple):
    ids: Ids
    """The ids from all ranks that this worker's shards must look up."""
    dense_features: Tensor
    labels: Tensor
    """[rows, tasks]"""
    weights: Tensor | None
    bag_counts: list[int]
    """See `Routing.bag_counts`."""
    history_lengths: list[Tensor]
    """[rows] for each history."""


def feed(batches: Iterable[Batch], tables: ShardedTables, clock: Clock) -> Iterator[DeviceBatch]:
    device, layout = tables.device, tables.layout
    routing, exchange = tables.routing, tables.exchange
    side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
    on_side: Any = functools.partial(torch.cuda.stream, side) if side else contextlib.nullcontext
    tasks, dense_width = len(layout.labels), layout.dense_width

    def copy(array: np.ndarray | None) -> Any:
        if array is None:
            return None
        tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
        return tensor.pin_memory().to(device, non_blocking=True) if side else tensor

    def start(batch: Batch) -> DeviceBatch:
        clock.lap("data")
        rows = len(batch.labels) // tasks
        with on_side():
            return DeviceBatch(
                exchange.send_ids(batch, copy),
                copy(batch.numbers.reshape(rows, dense_width)),
                copy(batch.labels.reshape(rows, tasks)),
                copy(batch.weights),
                routing.bag_counts(batch),
                [copy(routing.lengths(batch)[h.lookups[0], :rows]) for h in layout.histories],
            )

    def stage(wait: Callable[[Ids], Ids], earlier: Iterator[DeviceBatch]) -> Iterator[DeviceBatch]:
        for batch in _one_ahead(earlier):
            with on_side():
                ids = wait(batch.ids)
            clock.lap("exchange")
            yield batch._replace(ids=ids)

    sent = map(start, batches)
    sized = stage(exchange.wait_for_sizes, sent)
    for batch in stage(exchange.wait_for_ids, sized):
        if side:
            current = torch.cuda.current_stream()
            current.wait_stream(side)
            dense = batch.dense_features, batch.labels, batch.weights, *batch.history_lengths
            for part in (*batch.ids.parts, *dense):
                if part is not None:
                    part.record_stream(current)
        yield batch


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yields each item only after the next one has been produced."""
    for item, _ in itertools.pairwise(itertools.chain(items, [None])):
        assert item is not None
        yield item

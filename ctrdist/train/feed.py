"""Copies each batch to the device, and sends its distinct ids to the ranks that hold them.

The ranks exchange the ids' counts two batches ahead, and the ids one batch ahead. On CUDA, a thread
pins the batches, and the copies and the ids go on a side stream.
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
from ctrdist.base.threads import prefetched
from ctrdist.loading.packing import Packing
from ctrdist.loading.requests import RoutedBatch, SharedHistory
from ctrdist.objectives.grouped import Grouping
from ctrdist.objectives.retrieval import Candidates
from ctrdist.tables.exchange import Arriving, Ids
from ctrdist.tables.sharded import ShardedTables

T = TypeVar("T")


class DeviceBatch(NamedTuple):
    """A `RoutedBatch` of tensors, whose requests have been sent."""

    ids: Ids
    dense_features: Tensor
    labels: Tensor
    """[rows, tasks]"""
    weights: Tensor | None
    history_lengths: tuple[Tensor, ...]
    """[rows] for each history."""
    grouping: Grouping | None
    shared_histories: tuple[SharedHistory, ...]
    candidates: Candidates | None
    packing: Packing | None


def feed(
    batches: Iterable[RoutedBatch], tables: ShardedTables, clock: Clock
) -> Iterator[DeviceBatch]:
    device, exchange = tables.device, tables.exchange
    side = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def send_counts(batch: RoutedBatch) -> tuple[RoutedBatch, Arriving]:
        clock.lap("data")
        return batch, exchange.send_counts(batch.requests)

    def send_ids(batch: RoutedBatch, counts: Arriving) -> DeviceBatch:
        with torch.cuda.stream(side) if side else contextlib.nullcontext():
            if side:
                batch = _with_each(batch, lambda tensor: tensor.to(device, non_blocking=True))
            ids = exchange.send_ids(batch.requests, counts)
        clock.lap("exchange")
        return DeviceBatch(ids, *batch[1:])

    as_tensor = functools.partial(_pinned, device) if side else _shared
    on_host: Iterable[RoutedBatch] = (_with_each(batch, as_tensor) for batch in batches)
    if tables.machines.device == "cuda":
        on_host = prefetched(on_host)
    counted = _one_ahead(map(send_counts, on_host))
    for batch in _one_ahead(itertools.starmap(send_ids, counted)):
        if side:
            _hand_over(batch, side)
        yield batch


def _hand_over(batch: DeviceBatch, side: torch.cuda.Stream) -> None:
    """The step's stream waits for the copies, and their memory isn't reused until it is done."""
    current = torch.cuda.current_stream()
    current.wait_stream(side)
    _with_each(batch, lambda tensor: tensor.record_stream(current))


def _shared(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def _pinned(device: torch.device, array: np.ndarray) -> Tensor:
    with torch.cuda.device(device):  # a new thread starts on GPU 0
        return _shared(array).pin_memory()


def _with_each(parts: Any, change: Callable[[Any], Any]) -> Any:
    """Nested tuples, with `change` applied to each array or tensor in them."""
    if isinstance(parts, np.ndarray | Tensor):
        return change(parts)
    if not isinstance(parts, tuple):
        return parts
    changed = [_with_each(part, change) for part in parts]
    return tuple(changed) if type(parts) is tuple else type(parts)(*changed)


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yields each item only after the next one has been produced."""
    for item, _ in itertools.pairwise(itertools.chain(items, [None])):
        assert item is not None
        yield item

"""Retrieval's evaluation: each held-out event's item against all others, on the sharded tables.

A rank keeps the vectors of some of its rows, while the catalogue passes by in blocks.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from ctrdist.loading.batch import Batch, empty_batch
from ctrdist.loading.candidates import with_candidates
from ctrdist.loading.requests import routed
from ctrdist.metrics.places import BLOCK_ITEMS, PlaceCounter
from ctrdist.model.towers import Towers
from ctrdist.side.catalogue import Catalogue
from ctrdist.train.feed import DeviceBatch, feed
from ctrdist.train.step import Trainer

_BATCHES_AT_ONCE = 64


def placed_batches(
    trainer: Trainer, catalogue: Catalogue, batches: Iterable[Batch]
) -> Iterator[tuple[DeviceBatch, Tensor]]:
    """Each batch, with its logits as `JobMetrics` takes them. All ranks need as many batches."""
    batches = iter(batches)
    while some := list(itertools.islice(batches, _BATCHES_AT_ONCE)):
        events = [batch.events for batch in some if batch.events]
        seen = pa.concat_arrays([of_batch.seen for of_batch in events])
        own = catalogue.findable(np.concatenate([of_batch.items for of_batch in events]), seen)
        left_out = catalogue.pairs(seen, own)
        on_device, users, own_items = zip(*vectors_of_rows(trainer, catalogue, some), strict=True)
        counter = PlaceCounter(torch.cat(users), torch.cat(own_items), left_out)
        for _, _, items in _vectors(trainer, _blocks(trainer, catalogue)):
            counter.add(items)
        logits = counter.logits(catalogue.popular_places(own, left_out))
        yield from zip(on_device, logits.split(list(map(len, users))), strict=True)


def vectors_of_rows(
    trainer: Trainer, catalogue: Catalogue, batches: Sequence[Batch]
) -> list[tuple[DeviceBatch, Tensor, Tensor]]:
    """Each batch, with [rows, dim] for its users and for their own items."""

    def with_own_items(batch: Batch) -> Batch:
        assert batch.events
        numbers = catalogue.numbers(batch.events.items).clip(0)
        layout = trainer.tables.layout
        return with_candidates(batch, layout, catalogue, numbers, np.arange(len(numbers)))

    return list(_vectors(trainer, map(with_own_items, batches)))


def _blocks(trainer: Trainer, catalogue: Catalogue) -> Iterator[Batch]:
    layout = trainer.tables.layout
    for start in range(0, len(catalogue), BLOCK_ITEMS):
        numbers = np.arange(start, min(start + BLOCK_ITEMS, len(catalogue)))
        yield with_candidates(empty_batch(layout), layout, catalogue, numbers, numbers[:0])


def _vectors(
    trainer: Trainer, batches: Iterable[Batch]
) -> Iterator[tuple[DeviceBatch, Tensor, Tensor]]:
    """Each batch, with the vectors of its users and of its candidates."""
    requested = (routed(batch, trainer.tables.routes) for batch in batches)
    for batch in feed(requested, trainer.tables, trainer.clock):
        assert batch.candidates
        looked_up = trainer.look_up(batch)
        with _as_in_scoring(trainer) as towers:
            users = towers.users(batch.dense_features, looked_up, batch.packing)
            items = towers.items(batch.candidates.dense, looked_up)
        yield batch, users, items


@contextlib.contextmanager
def _as_in_scoring(trainer: Trainer) -> Iterator[Towers]:
    assert isinstance(trainer.network, Towers)
    with torch.no_grad():
        yield trainer.network.eval()
    trainer.network.train()

"""What a worker is given."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ctrdist.checkpoint.stored import RunMetadata
from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.features.layout import Layout
from ctrdist.loading.batch import Batch, Reading, read_turns
from ctrdist.loading.candidates import SamplingReading
from ctrdist.loading.order import Order, turns_of
from ctrdist.prepare.catalogue import read_catalogue
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.shards import AS_BEFORE, Prepared
from ctrdist.side.catalogue import Catalogue

_EVALUATION_ROWS = 4096
"""The smallest batch, over all workers, in which held-out rows are scored."""


@dataclass(frozen=True)
class Update:
    """What the workers of an update need."""

    checkpoint: str
    fresh_rows: dict[str, np.ndarray]
    """For each table with a vocabulary, the sorted rows that new ids get."""
    added: list[str]
    """The features that it adds."""
    drops_a_feature: bool


@dataclass(frozen=True)
class RunSpec:
    """Everything that is sent to a worker."""

    origin: RunMetadata
    prepared: Prepared
    layout: Layout
    finished: bool = False
    update: Update | None = None

    @property
    def job(self) -> Job:
        return self.origin.job

    @property
    def steps(self) -> int:
        """Of all epochs."""
        return self.origin.epoch_steps * self.job.train.epochs

    @property
    def rows(self) -> int:
        """Of all epochs."""
        return self.prepared.splits["train"].rows * self.job.train.epochs

    @property
    def order(self) -> Order:
        """The reading order of the training rows."""
        return training_order(self.job, self.prepared)

    def reading(self, rank: int, world: int, steps: range) -> Reading:
        return training_reading(self.job, self.prepared, self.layout, rank, world, steps)

    def catalogue(self, split: str) -> Catalogue:
        """Encoded as the rows of this split are."""
        return read_catalogue(PreparedFolder(self.prepared.base).catalogue(split in AS_BEFORE))

    def held_out(
        self, split: str, rank: int, world: int, max_rows: int | None = None
    ) -> Iterator[Batch]:
        """Held-out batches. The worker reads them itself, as Ray Data takes seconds to start."""
        rows = self.prepared.splits[split]
        most = None if max_rows is None else rows.records_of(max_rows)
        turns = turns_of(tuple(rows.shards.values()), most, rank, world)
        share = -(-rows.records_of(max(self.job.train.batch_size, _EVALUATION_ROWS)) // world)
        return read_turns(tuple(rows.shards), self.layout, turns, share)


def training_reading(
    job: Job, prepared: Prepared, layout: Layout, rank: int, world: int, steps: range
) -> Reading:
    shards = tuple(prepared.splits["train"].shards)
    rows = (shards, layout, training_order(job, prepared), rank, world, steps)
    if not job.retrieval:
        return Reading(*rows)
    item = job.retrieval.item_field(fields_of(job.features))
    learns_new_items = item.counted and len(layout.item_fields) > 1
    return SamplingReading(
        *rows,
        catalogue_uri=PreparedFolder(prepared.base).catalogue(),
        in_batch=job.retrieval.in_batch,
        sampled=job.retrieval.sampled,
        hidden_lookup=layout.field_lookups[item.name][0] if learns_new_items else None,
    )


def training_order(job: Job, prepared: Prepared) -> Order:
    split = prepared.splits["train"]
    return Order(
        tuple(split.shards.values()),
        split.records_of(job.train.batch_size),
        job.train.seed,
        job.train.shuffle,
        split.records_of(job.train.shuffle_rows),
    )

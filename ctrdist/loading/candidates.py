"""The items of a retrieval batch: the step's negatives, and the rows' own.

The negatives follow from the seed and the step. Every rank draws the same ones, and for those from
the batch it reads the batch's first lane itself. So the loss needs no collective.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from ctrdist.features.events import ITEM_KEY
from ctrdist.features.layout import Layout
from ctrdist.features.vocabulary import UNSEEN
from ctrdist.loading.batch import Batch, Reading, fill_dense, lookups_in
from ctrdist.loading.order import LANE
from ctrdist.objectives.retrieval import Candidates
from ctrdist.prepare.catalogue import read_catalogue
from ctrdist.prepare.draws import uniform
from ctrdist.prepare.shards import read_row_groups
from ctrdist.side.catalogue import Catalogue

_HIDDEN_SHARE = 0.1
_NO_NEGATIVES = np.zeros(0, np.float32)


def with_candidates(
    batch: Batch,
    layout: Layout,
    catalogue: Catalogue,
    numbers: np.ndarray,
    chosen: np.ndarray,
    log_chances: np.ndarray = _NO_NEGATIVES,
) -> Batch:
    """`numbers` are the candidates' in the catalogue. For the others, see `Candidates`."""
    items = catalogue.encoded.take(numbers)
    columns = {name: items[name].combine_chunks() for name in items.column_names}
    dense = np.zeros((len(numbers), layout.dense_width), np.float32)
    fill_dense(dense, columns, layout)
    return batch._replace(
        candidates=Candidates(dense, chosen, log_chances),
        item_lookups=lookups_in(columns, layout, len(numbers)),
    )


@dataclass(frozen=True)
class SamplingReading(Reading):
    catalogue_uri: str
    in_batch: int
    sampled: int
    hidden_lookup: int | None
    """That of the item's id, if some candidates are to be without it. From those the model learns
    to place a new item by its attributes."""

    def read(self, round: int) -> list[Batch]:
        catalogue = read_catalogue(self.catalogue_uri)
        numbered = enumerate(self._first_lanes(round), self.order.first_step(round))
        lanes = [(step, keys) for step, keys in numbered if step in self.steps]
        return [
            self._with_negatives(batch, catalogue, step, catalogue.numbers(keys))
            for batch, (step, keys) in zip(super().read(round), lanes, strict=True)
        ]

    def _first_lanes(self, round: int) -> list[np.ndarray]:
        """For each of a round's steps, the item keys of its first records."""
        row_groups, records, counts = self.order.read_between(round, 0, max(LANE, self.in_batch))
        places = ((self.shards[shard], group) for shard, group in row_groups)
        column = read_row_groups(places, [ITEM_KEY])[ITEM_KEY].take(records)
        by_step = [
            column[stop - n : stop] for stop, n in zip(np.cumsum(counts), counts, strict=True)
        ]
        if self.layout.is_grouped:
            by_step = list(map(pc.list_flatten, by_step))
        return [keys.to_numpy() for keys in by_step]

    def _with_negatives(
        self, batch: Batch, catalogue: Catalogue, step: int, of_batch: np.ndarray
    ) -> Batch:
        assert batch.events
        random = np.random.default_rng([self.order.seed, step])
        negatives, chances = self._negatives(random, catalogue, of_batch)
        own = catalogue.numbers(batch.events.items)
        numbers = np.concatenate([negatives, np.setdiff1d(own, negatives)])
        order = np.argsort(numbers)
        chosen = order[numbers.searchsorted(own, sorter=order)]
        log_chances = np.log(chances).astype(np.float32)
        batch = with_candidates(batch, self.layout, catalogue, numbers, chosen, log_chances)
        if self.hidden_lookup is None:
            return batch
        draws = uniform(catalogue.keys[numbers] ^ random.integers(2**63), "hiding")
        lookups = dict(batch.item_lookups or {})
        ids = np.where(draws < _HIDDEN_SHARE, np.int32(UNSEEN), lookups[self.hidden_lookup].ids)
        lookups[self.hidden_lookup] = lookups[self.hidden_lookup]._replace(ids=ids)
        return batch._replace(item_lookups=lookups)

    def _negatives(
        self, random: np.random.Generator, catalogue: Catalogue, of_batch: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Their distinct numbers, and the chance that each had to be among them."""
        # An item without events could only be a negative, so new items would never be found.
        items = catalogue.with_events
        in_batch = random.choice(of_batch, min(self.in_batch, len(of_batch)), replace=False)
        sampled = random.choice(items, min(self.sampled, len(items)), replace=False)
        negatives = np.union1d(in_batch, sampled)
        missed_by_batch = (1 - catalogue.event_shares[negatives]) ** len(in_batch)
        return negatives, 1 - missed_by_batch * (1 - len(sampled) / len(items))

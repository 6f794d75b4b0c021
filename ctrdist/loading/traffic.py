"""How many distinct ids a rank asks of each table in a step, counted in the prepared rows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctrdist.features.layout import Layout
from ctrdist.loading.batch import Batch, Reading, by_lookup

_SAMPLED_STEPS = 4


@dataclass(frozen=True)
class Traffic:
    layout: Layout
    batch_rows: int
    """Those of one rank."""
    samples: Sequence[dict[str, np.ndarray]] = ()
    """For a few of a rank's batches: each table's distinct ids, sorted."""

    def distinct(self, table: str, first_row: int, rows: int) -> float:
        """The mean number of ids within these rows of a table.

        Without samples, it is as if no id repeated until the table has no other.
        """
        if self.samples:
            bounds = [
                np.searchsorted(ids[table], [first_row, first_row + rows]) for ids in self.samples
            ]
            return float(np.diff(bounds).mean())
        lookups = zip(self.layout.lookups, self.layout.embeddings_per_row, strict=True)
        ids = self.batch_rows * sum(count for lookup, count in lookups if lookup.table == table)
        return rows * min(ids / self.layout.tables[table], 1)


def traffic_of(reading: Reading) -> Traffic:
    """Counts the first few full batches of the reading's rank, whichever its own steps are."""
    order = reading.order
    full_steps = order.rows // order.batch_size
    first_steps = dataclasses.replace(reading, steps=range(min(max(full_steps, 1), _SAMPLED_STEPS)))
    layout, batches = reading.layout, first_steps.read(0)
    rows = order.share(reading.world)
    if layout.is_grouped:  # the order counts groups
        rows = max(len(batch.labels) for batch in batches) // len(layout.labels)
    return Traffic(layout, rows, [_distinct_ids(batch, layout) for batch in batches])


def _distinct_ids(batch: Batch, layout: Layout) -> dict[str, np.ndarray]:
    by_table: dict[str, list[np.ndarray]] = {}
    for lookup, part in zip(layout.lookups, by_lookup(batch, layout), strict=True):
        by_table.setdefault(lookup.table, []).append(part.ids)
    return {table: np.unique(np.concatenate(parts)) for table, parts in by_table.items()}

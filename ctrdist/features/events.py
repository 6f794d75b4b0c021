"""What retrieval reads of a row besides its features: its item, and those that its user has had.

Both are keys, as a vocabulary holds them. They become numbers in whichever catalogue is used.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.config.markers import field_markers
from ctrdist.features import cells
from ctrdist.features.bags import ListSyntax, as_lists, items_of
from ctrdist.features.cells import Cells
from ctrdist.formats.raw import Raw

SEEN = "seen_items"
"""The raw column of the user's earlier items. It is built for held-out rows."""
MOST_SEEN = 5000
ITEM_KEY, SEEN_KEYS = "item", "seen"
"""The encoded columns."""


class Pairs(NamedTuple):
    """Distinct pairs of a row and an item's number in the catalogue, in the order of the rows."""

    rows: np.ndarray
    items: np.ndarray

    def within(self, rows: range, items: range) -> "Pairs":
        """Those in a tile, counted from its corner."""
        start, stop = self.rows.searchsorted([rows.start, rows.stop])
        numbers = self.items[start:stop]
        is_inside = (items.start <= numbers) & (numbers < items.stop)
        owners = self.rows[start:stop][is_inside]
        return Pairs(owners - rows.start, numbers[is_inside] - items.start)


def item_keys(column: Cells, job: Job) -> np.ndarray:
    """0 for a missing item."""
    assert job.retrieval
    fields = fields_of(job.features)
    markers = field_markers(job, fields)[job.retrieval.item_field(fields).name]
    return cells.keys(column, markers, respelled=True).keys


def seen_keys(
    raw: Raw, job: Job, columns: Sequence[str] = (SEEN,), stored: pa.Array | None = None
) -> pa.Array:
    """For each row, the items in those of the columns that `raw` has, and in `stored`."""
    separators = {field.column: field.feature.separator for field in fields_of(job.features)}
    lists = [cells.cells(raw, name) for name in columns if name in raw.columns]
    if stored is not None:
        lists.append(Cells(raw, SEEN, stored))
    rows, keys = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    for column in lists:
        items = items_of(column, ListSyntax(separators.get(column.column, "|"), True))
        rows.append(items.rows)
        keys.append(item_keys(items, job))
    all_rows = np.concatenate(rows)
    by_row = np.concatenate(keys)[np.argsort(all_rows, kind="stable")]
    return as_lists(by_row, np.bincount(all_rows, minlength=len(raw.lines)))


def with_event_columns(encoded: pa.Table, raw: Raw, job: Job, seen: pa.Array) -> pa.Table:
    keys = item_keys(cells.cells(raw, job.all_tasks[0].label), job)
    return encoded.append_column(ITEM_KEY, [keys]).append_column(SEEN_KEYS, [seen])

"""The shards of a job with `data.group`, in which what a group shares is stored once.

A shard's *record* is then a whole group. Each column has a list for it: of one cell if all its rows
have the same, and otherwise of a cell for each row. The first label always has one for each row.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.features.bags import as_lists
from ctrdist.features.layout import Layout
from ctrdist.formats.arrays import equal_cells, flattened


class UnfoldedRows(NamedTuple):
    columns: dict[str, pa.Array]
    """A cell for each row, except that a shared history is empty in all but its first row."""
    sizes: np.ndarray
    """[groups]: the number of rows."""
    history_rows: list[np.ndarray]
    """[rows] for each history: the row that holds this row's."""


def folded(rows: pa.Table, sizes: np.ndarray, layout: Layout) -> pa.Table:
    """From encoded rows, whose groups are consecutive and have these sizes."""
    starts = sizes.cumsum() - sizes
    firsts = starts.repeat(sizes)
    columns = {name: rows[name].combine_chunks() for name in rows.column_names}
    is_shared = {
        name: np.logical_and.reduceat(equal_cells(column, column.take(firsts)), starts)
        for name, column in columns.items()
    }
    is_shared[layout.labels[0]][:] = False
    for names in _history_columns(layout):  # sequences side by side stay aligned
        all_are_shared = np.logical_and.reduce([is_shared[name] for name in names])
        for name in names:
            is_shared[name] = all_are_shared
    is_first = firsts == np.arange(len(rows))
    return pa.table(
        {
            name: as_lists(
                column.filter(is_first | ~is_shared[name].repeat(sizes)),
                np.where(is_shared[name], 1, sizes),
            )
            for name, column in columns.items()
        }
    )


def unfolded(groups: dict[str, pa.Array], layout: Layout) -> UnfoldedRows:
    """From the columns of some records."""
    sizes, _ = flattened(groups[layout.labels[0]])
    rows = np.arange(sizes.sum(), dtype=np.int32)
    firsts = (sizes.cumsum(dtype=np.int32) - sizes).repeat(sizes)
    histories = _history_columns(layout)
    sequences = {name for names in histories for name in names}
    columns = {}
    holders = {}
    for name, column in groups.items():
        counts, cells = flattened(column)
        holders[name] = np.where((counts < sizes).repeat(sizes), firsts, rows)
        is_stored = holders[name] == rows
        if len(cells) == len(rows):
            columns[name] = cells
        elif name in sequences:
            stored_lengths, ids = flattened(cells)
            lengths = np.zeros(len(rows), np.int32)
            lengths[is_stored] = stored_lengths
            columns[name] = as_lists(ids, lengths)
        else:
            columns[name] = cells.take(is_stored.cumsum() - 1)
    return UnfoldedRows(columns, sizes, [holders[names[0]] for names in histories])


def _history_columns(layout: Layout) -> list[list[str]]:
    return [[layout.lookup_columns[i].ids for i in history.lookups] for history in layout.histories]

"""Parses histories: lists of ids in time order, oldest first, which may stand side by side."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from ctrdist.config.features import SEQUENCE_LENGTH, Field
from ctrdist.config.markers import Markers
from ctrdist.features import cells
from ctrdist.features.bags import items_of, places_in_row
from ctrdist.features.cells import Keys
from ctrdist.features.padding import Padding, unpadded
from ctrdist.formats.parse import Raw


def history(
    raw: Raw, fields: Sequence[Field], markers: Mapping[str, Markers], padding: Padding
) -> dict[str, Keys]:
    """The keys of a sequence and of those beside it, which follow it in `fields`.

    A position is dropped from all of them if the first one's id is missing there, or is padding.
    """
    first, count = fields[0], len(raw.lines)
    found = [_keys(raw, field, markers[field.name]) for field in fields]
    rows = found[0].rows
    assert rows is not None
    lengths = np.bincount(rows, minlength=count)
    chosen = unpadded(np.flatnonzero(found[0].keys), found[0].keys, rows, padding)
    present = np.bincount(rows[chosen], minlength=count)
    limit = first.feature.max_length or SEQUENCE_LENGTH
    chosen = chosen[places_in_row(rows[chosen]) >= (present - limit)[rows[chosen]]]
    histories = {}
    for field, own in zip(fields, found, strict=True):
        assert own.rows is not None
        own_lengths = np.bincount(own.rows, minlength=count)
        uneven = own_lengths != lengths
        # As text, a list of one missing id is an empty cell. An old client lacks an added column.
        problem = f"does not have one id for each id in {first.column!r}"
        may_be_empty = (lengths <= 1) | field.feature.added | field.feature.dropped
        if not first.feature.dropped:
            raw.reject(uneven & ~(may_be_empty & (own_lengths == 0)), field.column, problem)
        aligned = [own.keys, own.as_given]
        for i, keys in enumerate(aligned):
            if keys is not None:
                aligned[i] = spread = np.zeros(len(rows), keys.dtype)
                spread[~uneven[rows]] = keys[~uneven[own.rows]]
        keys, as_given = (x if x is None else x[chosen] for x in aligned)
        assert keys is not None
        histories[field.name] = Keys(keys, rows[chosen], None, present > limit, as_given)
    return histories


def _keys(raw: Raw, field: Field, missing: Markers) -> Keys:
    column = cells.cells(raw, field.column)
    if pa.types.is_map(column.array.type):
        raise column.refusal("a sequence is a list of ids, oldest first")
    items = items_of(column, field.feature)
    found = cells.keys(items, missing, field.counted)
    return Keys(found.keys, items.rows, as_given=found.as_given)

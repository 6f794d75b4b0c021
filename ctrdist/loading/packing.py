"""Lays jagged histories end to end in *slots* of the longest one's length, for causal attention.

So a next-item model's layers take one dense tensor, of which a few percent are padding.
"""

from typing import Any, NamedTuple

import numpy as np

from ctrdist.base.compiled import compiled
from ctrdist.features.bags import places_in_row


class Packing(NamedTuple):
    """Arrays or tensors."""

    sources: Any
    """[slots, length]: each cell's position in the jagged histories, from 1. Padding has 0."""
    steps: Any
    """[slots, length]: how many cells before it are of the same history."""
    outputs: Any
    """[rows]: the cell of the event before each row's own, in all slots. Padding if it has none."""


def packing_of(lengths: np.ndarray, group_sizes: np.ndarray | None = None) -> Packing:
    """`lengths` is [rows]. The history of a group's last row ends with the other rows' items."""
    with_padding = np.append(lengths, 1).astype(np.int64)
    width = int(with_padding.max())
    starts, slots = _first_cells(with_padding, width)
    owners = np.arange(len(lengths)).repeat(lengths)
    places = places_in_row(owners)
    sources, steps = np.zeros((2, slots * width), np.int64)
    sources[starts[owners] + places] = 1 + np.arange(len(owners))
    steps[starts[owners] + places] = places

    rows = np.arange(len(lengths))
    lasts = rows if group_sizes is None else (group_sizes.cumsum() - 1).repeat(group_sizes)
    earlier_events = lengths[lasts] - (lasts - rows)
    outputs = np.where(earlier_events > 0, starts[lasts] + earlier_events - 1, starts[-1])
    return Packing(sources.reshape(slots, width), steps.reshape(slots, width), outputs)


@compiled(nogil=True)
def _first_cells(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Fills each slot with the longest histories that still fit. Also gives the number of slots."""
    by_length = np.argsort(lengths, kind="mergesort")
    bounds = np.searchsorted(lengths[by_length], np.arange(width + 2))
    next_of_length = bounds[:-1].copy()
    starts = np.zeros(len(lengths), np.int64)
    left = len(lengths) - bounds[1]
    slots = 0
    while left:
        slots += 1
        room = length = width
        while length:
            if next_of_length[length] == bounds[length + 1]:
                length -= 1
                continue
            starts[by_length[next_of_length[length]]] = slots * width - room
            next_of_length[length] += 1
            left -= 1
            room -= length
            length = min(length, room)
    return starts, slots

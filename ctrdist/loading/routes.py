"""Where each id's vector lies. The plan makes the routes, and the readers follow them."""

from dataclasses import dataclass

import numpy as np

from ctrdist.features.layout import Layout

BLOCK = np.dtype(
    [(name, np.int64) for name in ("first_key", "rows", "stack", "rank", "start", "stride")]
)
"""Consecutive rows of one strip of a table, which lie on one rank. They are that rank's rows
`start`, `start + stride` and so on of the route's stack with the number `stack`."""


def key_of(strip: int | np.ndarray, row: int | np.ndarray) -> np.ndarray:
    """One number for a row of a strip. The strips of a route are counted table by table."""
    return np.asarray(strip, np.int64) * 2**32 + row


@dataclass(frozen=True)
class Route:
    """The way to all tables of one width.

    A *stack* is several shards end to end, which a rank looks up as one table. A *strip* is a run
    of a table's columns. It is all of them, unless a table of the route is sharded by column.
    """

    tables: tuple[str, ...]
    groups: dict[str, list[int]]
    """The lookups of each group that reads those tables."""
    strips: int
    """How many each table has."""
    stacks: int
    """How many each rank has."""
    blocks: np.ndarray
    """Of `BLOCK`, sorted by their keys."""


@dataclass(frozen=True)
class RankRoutes:
    """One rank's routes. They differ only in that each rank reads its own replicated tables."""

    layout: Layout
    world: int
    each: tuple[Route, ...]

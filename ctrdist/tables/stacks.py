"""Lays the planned shards out in stacks, and makes the routes to them.

A *stack* is a rank's shards of one width and kernel, end to end. It is looked up as one table, so
the ids that arrive from all ranks need no sorting by table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ctrdist.errors import JobError
from ctrdist.features.layout import Layout
from ctrdist.loading.routes import BLOCK, RankRoutes, Route, key_of
from ctrdist.tables.memory import padded
from ctrdist.tables.plan import Plan, Shard

MAX_ROWS = 2**31 - 1
"""Of a stack. Ids travel in 32 bits, and FBGEMM's backward pass on CPU holds them so too."""


class StackedShard(NamedTuple):
    table: str
    shard: Shard
    rows: slice
    """Its place in the stack."""


@dataclass
class Stack:
    """What each rank has in one of its stacks."""

    kernel: str
    table_width: int
    """That of its tables, without their padding."""
    width: int
    """That of its own rows: a strip's."""
    sizes: list[int]
    """Each rank's number of rows."""
    shards: list[StackedShard] = field(default_factory=list)

    @property
    def is_replicated(self) -> bool:
        return self.kernel == "dense"

    @property
    def sent_floats(self) -> int:
        """Of each row. The padding holds only zeros, and stays behind."""
        return self.table_width if self.width == padded(self.table_width) else self.width

    def sizes_with(self, shards: Sequence[Shard]) -> list[int]:
        sizes = list(self.sizes)
        for shard in shards:
            sizes[shard.rank] += shard.rows * shard.columns // self.width
        return sizes

    def add(self, table: str, shard: Shard) -> None:
        start = self.sizes[shard.rank]
        self.sizes = self.sizes_with([shard])
        self.shards.append(StackedShard(table, shard, slice(start, self.sizes[shard.rank])))


def stacked(plan: Plan, layout: Layout, rank: int) -> tuple[RankRoutes, list[Stack]]:
    """This rank's routes, and the stacks of each in turn. It has replicated tables itself."""
    world = len(plan.host_bytes)
    routes = []
    all_stacks = []
    for width in sorted({table.width for table in plan.tables}):
        kernels = {table.table: table.kernel for table in plan.tables if table.width == width}
        stacks = _stacks(plan, kernels, width, world)
        routes.append(_route(layout, tuple(kernels), stacks, rank))
        all_stacks += stacks
    return RankRoutes(layout, world, tuple(routes)), all_stacks


def _stacks(plan: Plan, kernels: dict[str, str], table_width: int, world: int) -> list[Stack]:
    """For the tables of one width, given with their kernels."""
    width = math.gcd(*(shard.columns for table in kernels for shard in plan.shards[table]))
    stacks: list[Stack] = []
    for table, kernel in kernels.items():
        shards = plan.shards[table]
        empty = Stack(kernel, table_width, width, [0] * world)
        with_room = [
            stack
            for stack in (*stacks, empty)
            if stack.kernel == kernel and max(stack.sizes_with(shards)) <= MAX_ROWS
        ]
        if not with_room:
            raise JobError(f"the table {table!r} is too large for one rank; shard it by row")
        if with_room[0] is empty:
            stacks.append(empty)
        for shard in shards:
            with_room[0].add(table, shard)
    return stacks


def _route(layout: Layout, tables: tuple[str, ...], stacks: list[Stack], rank: int) -> Route:
    width = stacks[0].width
    strips = padded(stacks[0].table_width) // width
    blocks = []
    for number, stack in enumerate(stacks):
        for table, shard, rows in stack.shards:
            if stack.is_replicated and shard.rank != rank:
                continue
            first_strip = tables.index(table) * strips + shard.column // width
            stride = shard.columns // width
            for strip in range(stride):
                key = int(key_of(first_strip + strip, shard.row))
                blocks.append((key, shard.rows, number, shard.rank, rows.start + strip, stride))
    groups: dict[str, list[int]] = {}
    for i, lookup in enumerate(layout.lookups):
        if lookup.table in tables:
            groups.setdefault(lookup.group, []).append(i)
    return Route(tables, groups, strips, len(stacks), np.array(sorted(blocks), BLOCK))

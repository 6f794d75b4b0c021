"""Where each table lies, and what that asks of each rank's memory and of the network."""

from dataclasses import dataclass
from typing import NamedTuple


class Shard(NamedTuple):
    """A rectangle of a table, whose columns include the padding."""

    rank: int
    row: int
    column: int
    rows: int
    columns: int


class PlacedShard(NamedTuple):
    rank: int
    size: int
    """The bytes of its weights and optimizer state."""


@dataclass(frozen=True)
class PlacedTable:
    table: str
    rows: int
    width: int
    sharding: str
    kernel: str
    shards: list[PlacedShard]


@dataclass(frozen=True)
class Plan:
    tables: list[PlacedTable]
    device_bytes: list[int]
    """Each rank's estimated GPU memory: shards or their caches, the batch, and the head."""
    host_bytes: list[int]
    """Each rank's estimated host memory, save buffers included."""
    shards: dict[str, list[Shard]]
    """By table. A replicated table has one on each rank."""
    head_bytes: int
    """The bytes that each rank reserves for the head. On a GPU this includes CUDA's overhead."""
    save_bytes: list[int]
    """The part of each rank's host memory that is save buffers."""
    sent_bytes: list[int]
    """What each rank sends to the others in a step of training."""
    counted_ids: bool
    """Whether that rests on prepared rows. If not, it is as if ids seldom repeated."""

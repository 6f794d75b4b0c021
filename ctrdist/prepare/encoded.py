"""The receipts of the second pass, and their sum."""

from collections.abc import Iterable
from typing import NamedTuple

from pydantic import BaseModel

from ctrdist.features.sources import CARRIED
from ctrdist.prepare.labels import LabelSums
from ctrdist.prepare.manifest import PreparedManifest, StoredProfile, StoredTally
from ctrdist.prepare.passes import Receipt, source_of
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.tally import Tally


class WrittenShard(BaseModel):
    split: str
    name: str
    """Its path within the folder."""
    rows: int
    groups: int | None = None
    """With `data.group`."""
    weight: float
    """The sum of its rows' weights."""
    labels: list[LabelSums]
    """For each task."""
    check: int
    """A checksum of its values."""


class EncodedPiece(BaseModel):
    """The part of a receipt that is kept in memory until the pass ends."""

    name: str
    shards: list[WrittenShard]
    held_out: list[str]
    """The names of the files that hold its held-out raw rows."""
    absent: dict[str, str]
    """For each column that some of its files lack, the first of those."""
    bad: int
    rows: int
    """The number of raw rows, including bad ones."""
    negatives: list[tuple[str, int]]
    """As `Examples.negatives`."""


class PieceStatistics(BaseModel):
    """The rest of a receipt. It is large, so it is added up as it arrives."""

    tally: StoredTally
    profile: StoredProfile


def receipt_of(piece: EncodedPiece, statistics: PieceStatistics) -> Receipt:
    return piece.model_dump(mode="json") | statistics.model_dump(mode="json")


class JoiningTotals(NamedTuple):
    """What joining found in the raw files, as `PassTotals` has it."""

    bad_rows: int
    bad_lists: list[str]
    absent: dict[str, str]
    unmatched: dict[str, int]


class PassTotals:
    """What the receipts of all pieces add up to."""

    def __init__(self, sources: Iterable[str], receipts: Iterable[Receipt]) -> None:
        self.tally = Tally()
        self.profiles = {source: Profile() for source in sources if source != CARRIED}
        self.pieces: list[EncodedPiece] = []
        for receipt in receipts:
            piece = EncodedPiece.model_validate(receipt)
            statistics = PieceStatistics.model_validate(receipt)
            self.pieces.append(piece)
            self.tally.add(dict(statistics.tally))
            source = source_of(piece.name)
            if source in self.profiles:
                self.profiles[source].add(statistics.profile)
        self.pieces.sort(key=lambda piece: piece.name)
        self.bad_rows = sum(piece.bad for piece in self.pieces)
        self.rows_read = sum(piece.rows for piece in self.pieces)
        self.held_out = [name for piece in self.pieces for name in piece.held_out]
        self.bad_lists = [piece.name for piece in self.pieces if piece.bad]
        """The names under which bad rows are listed."""
        self.unmatched: dict[str, int] = {}
        self.absent: dict[str, str] = {}
        for piece in reversed(self.pieces):  # so that the first file is the one that is named
            self.absent |= piece.absent

    def add_joining(self, joining: JoiningTotals) -> None:
        self.bad_rows += joining.bad_rows
        self.rows_read += joining.bad_rows
        self.bad_lists = joining.bad_lists + self.bad_lists
        self.absent |= joining.absent
        self.unmatched = joining.unmatched

    def add_base(self, base: PreparedManifest) -> None:
        """Adds the base folder's rows to the totals, but not to `pieces`."""
        self.tally.add(dict(base.tally))
        self.profiles = base.profiles | self.profiles
        self.bad_rows += base.bad_rows
        self.rows_read += base.rows_read or 0
        self.held_out += base.held_out
        self.absent |= base.absent

    def shards_of(self, split: str) -> list[WrittenShard]:
        """In the order of the input."""
        return [shard for piece in self.pieces for shard in piece.shards if shard.split == split]

    def negatives_in(self, source: str, label: str) -> set[int]:
        """The numbers with which that column says "no click": 0, −1 or both."""
        return {
            number
            for piece in self.pieces
            for column, number in piece.negatives
            if column == label and source_of(piece.name) == source
        }

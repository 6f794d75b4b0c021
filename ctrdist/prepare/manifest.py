"""`prepared.json`, which is written last and lists a folder's shards. See docs/data.md."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, with_config
from typing_extensions import TypedDict  # before Python 3.12, pydantic takes no other

from ctrdist.features.shares import Shares
from ctrdist.prepare.profile import Profile
from ctrdist.stored.formats import PREPARED
from ctrdist.stored.json_file import JsonFile


def _as_profile(profile: Profile | dict) -> Profile:
    return profile if isinstance(profile, Profile) else Profile.from_stored(profile)


StoredProfile = Annotated[Profile, PlainValidator(_as_profile), PlainSerializer(Profile.stored)]
Statistic = Literal["missing", "unseen", "ids", "cut"]


@with_config(ConfigDict(extra="allow"))
class FieldSummary(TypedDict, total=False):
    """A field has those keys that apply to it."""

    kind: str
    table_rows: int | None
    missing: float
    """The share of the training rows in which it is empty."""
    values: int
    """The number of its distinct values. For a hashed field, an estimate."""
    unseen: float
    """The share of the held-out ids that its vocabulary lacks."""
    collisions: float
    """The share of its values that share a row with another."""
    cut_rows: int
    """The number of rows whose list was too long."""
    mean_length: float


def tally_key(split: str, statistic: str, field: str) -> str:
    return f"{split}/{statistic}/{field}"


class StoredTally(BaseModel):
    """As `Tally.stored` gives it."""

    counts: dict[str, int | float]
    """Version 1 of the manifest had only shares, from which fractional counts are made."""
    sketches: dict[str, str]

    def count(self, split: str, statistic: Statistic, field: str) -> float:
        return self.counts.get(tally_key(split, statistic, field), 0)


class SplitEntry(BaseModel):
    shards: dict[str, int]
    """Each shard's number of records, by its path within the folder, in the order of the input."""
    checks: list[int] = []
    """A checksum of each shard."""
    rows: int
    label_mean: float | None
    """That of the first task."""
    label_means: list[float | None]
    label_deviations: list[float]
    in_base: bool = False
    """Whether the shards are in the base folder."""


class PreparedManifest(JsonFile):
    format = PREPARED

    base: str | None
    """The name of the folder beside this one that has the encoder and the training rows."""
    fingerprint: str
    training_fingerprint: str | None
    task: str
    tasks: dict[str, str]
    splits: dict[str, SplitEntry]
    fields: dict[str, FieldSummary]
    tally: StoredTally
    profiles: dict[str, StoredProfile]
    """By source."""
    held_out: list[str]
    """The names of the files that hold the held-out raw rows."""
    bad_rows: int
    rows_read: int | None
    absent: dict[str, str]
    unmatched: dict[str, int] = Field(default_factory=dict)
    """By each side table's key: the number of events that it has no row for."""

    def shares_in(self, split: str) -> dict[str, Shares]:
        """Of each field that reads a column."""
        rows = self.splits[split].rows
        shares = {}
        for field, summary in self.fields.items():
            if "missing" not in summary:
                continue
            unseen = None
            if "unseen" in summary:
                ids = self.tally.count(split, "ids", field)
                unseen = self.tally.count(split, "unseen", field) / max(ids, 1)
            shares[field] = Shares(rows, self.tally.count(split, "missing", field) / rows, unseen)
        return shares

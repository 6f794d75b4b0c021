"""How often a field's values are missing, and how often they are out of vocabulary."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shares:
    rows: int
    missing: float
    """The fraction of rows in which the field is empty."""
    unseen: float | None = None
    """The fraction of ids that are out of vocabulary. None for a field with no vocabulary."""

"""Which of a field's values are missing, and which are out of vocabulary."""

from dataclasses import dataclass

import numpy as np

from ctrdist.config.features import Field
from ctrdist.features.cells import Keys
from ctrdist.features.vectors import Vectors
from ctrdist.features.vocabulary import UNSEEN


@dataclass(frozen=True)
class Shares:
    rows: int
    missing: float
    """The fraction of rows in which the field is empty."""
    unseen: float | None = None
    """The fraction of ids that are out of vocabulary. None for a field with no vocabulary."""


def marks(
    field: Field, held: Keys | Vectors | np.ndarray, ids: np.ndarray | None, chosen: np.ndarray
) -> dict[str, np.ndarray]:
    """Masks within the `chosen` rows: `missing` and `cut` by row, `ids` and `unseen` by id."""
    if isinstance(held, np.ndarray):
        return {"missing": np.isnan(held) & chosen}
    if isinstance(held, Vectors):
        return {"missing": (held.lengths == 0) & chosen}
    empty = (
        held.keys == 0 if held.rows is None else np.bincount(held.rows, minlength=len(chosen)) == 0
    )
    found = {"missing": empty & chosen, "ids": held.of(chosen)}
    if field.counted:
        found["unseen"] = (ids == UNSEEN) & found["ids"]
    if held.cut is not None:
        found["cut"] = held.cut & chosen
    return found

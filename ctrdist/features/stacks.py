"""What the fast path for small requests needs to know of a field. See `features.stacked`."""

import dataclasses
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrdist.config.features import Field, Markers
from ctrdist.features.cells import NumberSyntax
from ctrdist.features.numeric import Scaling
from ctrdist.features.vocabulary import Vocabulary


class StackedId(NamedTuple):
    field: Field
    markers: Markers
    vocabulary: Vocabulary
    tries_as_given: bool
    """Whether an id is hashed, or first sought in the vocabulary, as it is written."""


class StackedBuckets(NamedTuple):
    field: Field
    syntax: NumberSyntax
    bounds: np.ndarray
    snaps: bool
    """Whether `buckets.snapped` applies."""
    ranks: np.ndarray | None
    """For each id, if the model gets a rank too."""


class StackedNumber(NamedTuple):
    field: Field
    syntax: NumberSyntax
    scaling: Scaling


@dataclass
class Stacks:
    ids: list[StackedId] = dataclasses.field(default_factory=list)
    buckets: list[StackedBuckets] = dataclasses.field(default_factory=list)
    numbers: list[StackedNumber] = dataclasses.field(default_factory=list)
    crosses: list[Field] = dataclasses.field(default_factory=list)
    others: list[Field] = dataclasses.field(default_factory=list)
    """These are read one by one, as in a large request."""

"""What a metric is: a name, a direction, a state that can be merged, and a value from that state.

Metrics use only the methods of the tensors that they are given, so importing one loads no torch.
"""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class Scored(NamedTuple):
    """Scored rows of one task: [rows] each, finite and in float64."""

    logits: "Tensor"
    scores: "Tensor"
    labels: "Tensor"
    """A row with the rate y counts as y of a positive and 1 − y of a negative."""
    weights: "Tensor"
    """0 for a row without a label."""


class State(Protocol):
    """A vector of sums over rows. Two sets of rows are merged by adding their vectors.

    Metrics whose states are equal share one vector.
    """

    @property
    def size(self) -> int: ...

    def add(self, sums: "Tensor", rows: Scored) -> None:
        """Adds the rows to `sums` in place, without waiting for the device."""


class Undefined(Exception):
    """The rows leave a metric undefined. The message says why."""


class Metric:
    name: str
    """Its key in `result.json` and its value in `validation.metric`."""
    title: str
    """Its name in a sentence."""
    higher_is_better: bool | None
    """None if it is best at some value, and so can't choose a checkpoint."""
    state: State
    is_headline = True
    """Whether commands print it, and `compare` and the report show it. It needs an `influence`."""

    def value(self, sums: np.ndarray) -> float:
        """Raises `Undefined` if there is none. The rows have some weight."""
        raise NotImplementedError

    def influence(self, sums: np.ndarray, rows: Scored) -> np.ndarray:
        """[rows]: how far each of these rows, which are among those in `sums`, moves the value for
        each unit of its weight. To first order, the sampling error is the sum of the influences."""
        raise NotImplementedError

    def gain(self, difference: float) -> float:
        """A difference between two values, signed so that a gain is positive."""
        return difference if self.higher_is_better else -difference

    def tolerance(self, value: float) -> float:
        """How much worse than `value` an updated model may be, however clear the difference is."""
        return 0.01 * value


Term = Callable[[Scored], "Tensor"]
"""A value for each row."""


@dataclass(frozen=True)
class WeightedSums:
    """A `State`: the sum of the weights, and then the weighted sum of each term."""

    terms: tuple[Term, ...]

    @property
    def size(self) -> int:
        return 1 + len(self.terms)

    def add(self, sums: "Tensor", rows: Scored) -> None:
        sums[0] += rows.weights.sum()
        for place, term in enumerate(self.terms, 1):
            sums[place] += term(rows).dot(rows.weights)


class MeanMetric(Metric):
    """The weighted mean of one term."""

    state: WeightedSums

    def value(self, sums: np.ndarray) -> float:
        weight, total = sums
        return float(total / weight)

    def influence(self, sums: np.ndarray, rows: Scored) -> np.ndarray:
        (term,) = self.state.terms
        weight, total = sums
        return (term(rows).numpy() - total / weight) / weight


def load_metrics(*places: str) -> tuple[Metric, ...]:
    """Each place is `module:Class`, within this package."""
    return tuple(pkgutil.resolve_name(f"{__package__}.{place}")() for place in places)

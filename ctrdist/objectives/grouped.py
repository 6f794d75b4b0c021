"""What a loss over groups is. `train.loss` names one, which is added to each binary task's own.

Each is least where the scores are the true probabilities, as the log loss is, so the sum of both
keeps them calibrated. A group is whole on one rank, so no loss needs a collective.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Grouping(NamedTuple):
    """The groups of a batch, whose rows are consecutive: [rows] each, as arrays or tensors."""

    firsts: Any
    """The first row of each row's group."""
    sizes: Any
    """The number of rows in its group."""


GroupLoss = Callable[["Tensor", "Tensor", "Tensor", Grouping], "Tensor"]
"""From the logits, labels and weights to each row's weighted loss: [rows] each. A row without a
label has the weight 0."""


def no_losses(logits: "Tensor", labels: "Tensor", weights: "Tensor", _: Grouping) -> "Tensor":
    return logits.new_zeros(logits.shape)


def softplus(x: "Tensor") -> "Tensor":
    """ln (1 + eˣ), without importing torch."""
    return x.logaddexp(x.new_zeros(()))

"""A number, trained on the squared error."""

from typing import TYPE_CHECKING

from ctrdist.metrics.metric import load_metrics
from ctrdist.objectives.objective import Objective

if TYPE_CHECKING:
    from torch import Tensor


class Regression(Objective):
    metrics = load_metrics(
        "residuals:RMSE",
        "residuals:MAE",
    )
    judged = ("rmse",)
    is_linear = True

    def losses(self, logits: "Tensor", labels: "Tensor") -> "Tensor":
        return (logits - labels).square()

    def scores(self, logits: "Tensor") -> "Tensor":
        return logits

    def slopes(self, logits: "Tensor") -> "Tensor":
        return logits.new_ones(logits.shape)

    def logit_of(self, score: float) -> float:
        return score

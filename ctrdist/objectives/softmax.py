"""Which row of its group a click falls on.

It is a softmax over the logarithms of the probabilities, and not over the logits: ListCE(σ) of Bai
et al., "Regression Compatible Listwise Objectives for Calibrated Ranking with Binary Relevance",
2023. Here each click counts once, however many its group has.
"""

from typing import TYPE_CHECKING

from ctrdist.objectives.grouped import Grouping, softplus

if TYPE_CHECKING:
    from torch import Tensor

_TINY = 1e-30


def softmax_losses(
    logits: "Tensor", labels: "Tensor", weights: "Tensor", groups: Grouping
) -> "Tensor":
    """−w·y·ln (w·p / Σ w·p), with the sum over the row's group."""
    expected = weights * logits.sigmoid()
    in_group = expected.new_zeros(expected.shape).index_add(0, groups.firsts, expected)
    log_expected = weights.clamp(min=_TINY).log() - softplus(-logits)
    log_shares = log_expected - in_group.index_select(0, groups.firsts).clamp(min=_TINY).log()
    return -weights * labels * log_shares

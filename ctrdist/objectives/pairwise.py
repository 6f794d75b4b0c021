"""Whether a clicked row scores above an unclicked one of its group.

RankNet: Burges et al., "Learning to Rank using Gradient Descent", 2005.
"""

from typing import TYPE_CHECKING

from ctrdist.objectives.grouped import Grouping, softplus

if TYPE_CHECKING:
    from torch import Tensor

PARTNERS = 32
"""A row is paired with all others of its group, or else with so many, evenly spaced. So the cost
is linear in the rows, and no shape depends on the groups."""
_TINY = 1e-30


def pairwise_losses(
    logits: "Tensor", labels: "Tensor", weights: "Tensor", groups: Grouping
) -> "Tensor":
    """w·y times the weighted mean, over the row's partners j, of (1 − y_j)·ln (1 + e^(z_j − z))."""
    firsts, sizes = groups.firsts[:, None], groups.sizes[:, None]
    rows = firsts.new_ones(firsts.shape).cumsum(0) - 1
    numbers = firsts.new_ones(PARTNERS).cumsum(0) - 1
    distances = 1 + numbers * (sizes - 1).clamp(min=PARTNERS) // PARTNERS
    partners = firsts + (rows - firsts + distances) % sizes

    def of_partners(values: "Tensor") -> "Tensor":
        return values.index_select(0, partners.flatten()).view(partners.shape)

    partner_weights = of_partners(weights) * (distances < sizes)
    losses = (1 - of_partners(labels)) * softplus(of_partners(logits) - logits[:, None])
    means = (partner_weights * losses).sum(1) / partner_weights.sum(1).clamp(min=_TINY)
    return weights * labels * means

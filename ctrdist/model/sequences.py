"""The layers that turn a history into one vector, named by `model.sequence`.

Each maps the history's [positions, width] and the candidate's [batch, width] to [batch, width].
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, leaky_relu, linear

from ctrdist.config.model import Model
from ctrdist.model.layers import glorot
from ctrdist.model.positions import Positions

_LARGEST_EXPONENT = 10
_PLACE_WIDTH = 4


def mean(history: Tensor, at: Positions) -> Tensor:
    """Zero for an empty history."""
    return at.sum(history) / at.lengths.clamp(min=1)[:, None]


class Mean(nn.Module):
    def __init__(self, model: Model, width: int, max_length: int) -> None:
        super().__init__()

    def forward(self, history: Tensor, candidate: Tensor, at: Positions) -> Tensor:
        return mean(history, at)


class DIN(nn.Module):
    """Zhou et al., "Deep Interest Network for Click-Through Rate Prediction", 2018.

    Σ_j a(q, k_j) k_j, with a = exp(MLP(q, k, q − k, q ⊙ k)) / length. As in the paper, the weights
    don't add up to 1, so the result also tells how much of the history matches.
    """

    def __init__(self, model: Model, width: int, max_length: int) -> None:
        super().__init__()
        self.hidden = glorot(4 * width, model.sequence_width)
        self.out = glorot(model.sequence_width, 1)

    def forward(self, k: Tensor, q: Tensor, at: Positions) -> Tensor:
        # The layer is linear in q and in k, so q's part is computed once a row, and q − k never.
        of_q, of_k, of_difference, of_product = self.hidden.weight.chunk(4, 1)
        by_row = linear(q, of_q + of_difference, self.hidden.bias)
        hidden = linear(k, of_k - of_difference) + linear(k * at.spread(q), of_product)
        scores = self.out((hidden + at.spread(by_row)).relu()).float()
        return mean(scores.clamp(max=_LARGEST_EXPONENT).exp() * k, at)


class BST(nn.Module):
    """Chen et al., "Behavior Sequence Transformer for E-commerce Recommendation in Alibaba", 2019.

    One Transformer layer over the history and the candidate, each joined with the embedding of its
    place. Only the candidate's output is used, so only its query is computed, and the cost is
    linear in the length.
    """

    def __init__(self, model: Model, width: int, max_length: int) -> None:
        super().__init__()
        self.heads, self.head_width = model.attention_heads, -(-width // model.attention_heads)
        inner, joined = self.heads * self.head_width, width + _PLACE_WIDTH
        self.places = nn.Parameter(_first_places(max_length))
        """The embedding of each place: the candidate's, the newest id's, and so on."""
        self.query, self.out = glorot(joined, inner), glorot(inner, joined)
        self.key, self.value = glorot(joined, inner, False), glorot(joined, inner, False)
        self.up = glorot(joined, model.sequence_width)
        self.down = glorot(model.sequence_width, joined)
        self.first_norm, self.last_norm = nn.LayerNorm(joined), nn.LayerNorm(joined)
        self._start(width)

    @torch.no_grad()
    def _start(self, width: int) -> None:
        # Places are far larger than new embeddings, so at first they only steer the attention.
        for layer in (self.query, self.key, self.value, self.up):
            layer.weight[:, width:] = 0
        # The first head starts on the newest ids. From even attention, recency is slow to find.
        self.key.weight[0, width], self.query.bias[0] = 1, 2 * self.head_width**0.5
        # An average of ids starts about as large as the candidate, and the result about as large
        # as another field. Otherwise the layer norm's output would drown the other fields.
        self.value.weight *= 3
        self.down.weight.zero_()
        self.last_norm.weight.fill_(0.25)

    def forward(self, history: Tensor, candidate: Tensor, at: Positions) -> Tensor:
        history = torch.cat([history, embedding(1 + at.ages, self.places)], 1)
        x = torch.cat([candidate, self.places[0].expand(candidate.shape[0], -1)], 1)
        x = self.first_norm(x + self.out(self._attend(history, x, at)))
        return self.last_norm(x + self.down(leaky_relu(self.up(x))))[:, :-_PLACE_WIDTH]

    def _attend(self, history: Tensor, candidate: Tensor, at: Positions) -> Tensor:
        """A softmax over each row's history and the candidate itself, for each head."""

        def by_head(x: Tensor) -> Tensor:
            return x.float().unflatten(1, (self.heads, self.head_width))

        query = self.query(candidate) * self.head_width**-0.5
        on_itself = by_head(query * self.key(candidate)).sum(2)
        on_history = by_head(at.spread(query) * self.key(history)).sum(2)
        largest = at.max(on_history.detach(), on_itself.detach())
        on_itself, on_history = (on_itself - largest).exp(), (on_history - at.spread(largest)).exp()
        weighted = at.sum((on_history[:, :, None] * by_head(self.value(history))).flatten(1))
        total = by_head(weighted) + on_itself[:, :, None] * by_head(self.value(candidate))
        return (total / (on_itself + at.sum(on_history))[:, :, None]).flatten(1)


def _first_places(max_length: int) -> Tensor:
    """[1 + max_length, width]: cosines of the log of the age. The first falls from 1 to −1.

    The candidate starts at the far end, because the residual already carries it.
    """
    ages = torch.arange(1.0, max_length + 2).roll(1).log() / math.log(max_length + 1)
    return torch.cos(math.pi * ages[:, None] * torch.arange(1, _PLACE_WIDTH + 1))


LAYERS: dict[str, type[nn.Module]] = {"mean": Mean, "din": DIN, "bst": BST}

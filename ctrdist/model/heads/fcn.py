"""Li et al., "FCN: Fusing Exponential and Linear Cross Network for CTR Prediction", 2024.

The paper's Tri-BCE loss is left out. It weighs each network's own loss by means over the batch,
so the model would depend on how a batch is split among the workers.
"""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ctrdist.config.model import Model
from ctrdist.config.section import Affects
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import Dropout, glorot


class FCNSettings(Model):
    linear_layers: PositiveInt = 3
    """The depth of the linear cross network. Each layer adds one to the order of its crosses."""
    exponential_layers: PositiveInt = 3
    """The depth of the exponential cross network. Each layer doubles the order of its crosses."""
    cross_dropout: Annotated[float, Affects.TRAINING] = Field(default=0.1, ge=0, lt=1)
    """The dropout probability after each cross layer."""

    @property
    def has_dropout(self) -> bool:
        if self.head:  # a user's head has the keys of all heads
            return super().has_dropout
        return self.cross_dropout > 0


class FCN(nn.Module):
    """The mean of two cross networks' logits. There is no MLP."""

    Settings = FCNSettings
    reads = ("vectors",)

    def __init__(self, model: FCNSettings, shape: Shape) -> None:
        super().__init__()
        self.linear = nn.ModuleList(MaskedCross(shape.flat) for _ in range(model.linear_layers))
        self.exponential = nn.ModuleList(
            MaskedCross(shape.flat) for _ in range(model.exponential_layers)
        )
        self.linear_out = glorot(shape.flat, 1, bias=False)
        self.exponential_out = glorot(shape.flat, 1, bias=False)
        self.dropout = Dropout(model.cross_dropout) if model.cross_dropout else nn.Identity()

    def forward(self, fields: Fields) -> Tensor:
        # The first halves of all embeddings meet the plain cross vector, the second the masked one.
        x0 = torch.cat([half.flatten(1) for half in fields.vectors.chunk(2, dim=2)], 1)
        linear = exponential = x0
        for cross in self.linear:
            linear = self.dropout(x0 * cross(linear) + linear)
        for cross in self.exponential:
            exponential = self.dropout(exponential * cross(exponential) + exponential)
        logits = self.linear_out(linear).float() + self.exponential_out(exponential)
        return logits.squeeze(1) / 2


class MaskedCross(nn.Module):
    """[c, c ⊙ ReLU(LayerNorm(c))] + b, with c = Wx of half the size: [batch, size] → the same."""

    def __init__(self, size: int) -> None:
        super().__init__()
        half = -(-size // 2)
        self.weights = glorot(size, half, bias=False)
        self.norm = nn.LayerNorm(half)
        self.bias = nn.Parameter(torch.rand(size))

    def forward(self, x: Tensor) -> Tensor:
        cross = self.weights(x).float()
        both = torch.cat([cross, cross * self.norm(cross).relu()], 1)
        return both[:, : x.shape[1]] + self.bias

"""Wang et al., "DCN V2: Improved Deep & Cross Network", 2021."""

from collections.abc import Iterable
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, glorot


class DCNv2Settings(DeepModel):
    cross_layers: PositiveInt = 3
    """The depth of the cross network."""
    cross_rank: PositiveInt | None = None
    """The rank of the cross layers' matrices. By default they have full rank."""
    structure: Literal["parallel", "stacked"] = "parallel"
    """The layers run side by side, or each on the output of the one before."""


class DCNv2(nn.Module):
    Settings = DCNv2Settings
    reads = ("vectors",)
    any_widths = True

    def __init__(self, model: DCNv2Settings, shape: Shape) -> None:
        super().__init__()
        size, rank = shape.flat, model.cross_rank
        self.cross = nn.ModuleList(
            nn.Sequential(glorot(size, rank, bias=False), glorot(rank, size))
            if rank
            else glorot(size, size)
            for _ in range(model.cross_layers)
        )
        self.mlp = MLP(size, model.mlp, 1)
        # The paper's output layer over [cross, deep] equals the sum of one linear layer on each.
        self.beside = glorot(size, 1, bias=False) if model.structure == "parallel" else None

    def forward(self, fields: Fields) -> Tensor:
        if self.beside is None:
            return self.mlp(self._crossed(fields, self.cross)).squeeze(1)
        *earlier, last = self.cross
        if self.training and isinstance(last, nn.Linear):
            # The same with fewer multiplications, because `Fields` has a shortcut for x0:
            # u·(x + x0 ⊙ (Wx + b)) = x·(Wᵀ diag(u) x0 + u) + x0·(u ⊙ b)
            x, u = self._crossed(fields, earlier), self.beside.weight
            crossed = (x * fields.linear(last.weight.T * u, u[0])).sum(1, keepdim=True)
            crossed = crossed + fields.linear(u * last.bias)
        else:
            crossed = self.beside(self._crossed(fields, self.cross)).float()
        return (crossed + self.mlp(fields)).squeeze(1)

    def _crossed(self, fields: Fields, layers: Iterable[nn.Module]) -> Tensor:
        x = x0 = fields.flat
        for layer in layers:
            if self.training and x is x0 and isinstance(layer, nn.Linear):
                x = torch.addcmul(x, x0, fields.through(layer))
            else:
                x = torch.addcmul(x, x0, layer(x))
        return x

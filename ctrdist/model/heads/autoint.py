"""Song et al., "AutoInt: Automatic Feature Interaction Learning via Self-Attentive…", 2019."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, glorot


class AutoIntSettings(DeepModel):
    attention_layers: PositiveInt = 3
    """The number of self-attention layers."""
    attention_width: PositiveInt = 16
    """The width of each attention head."""
    structure: Literal["parallel", "stacked"] = "parallel"
    """The layers run side by side, or each on the output of the one before."""


class AutoInt(nn.Module):
    """With the MLP in parallel, this is the paper's AutoInt+."""

    Settings = AutoIntSettings
    reads = ("vectors",)

    def __init__(self, model: AutoIntSettings, shape: Shape) -> None:
        super().__init__()
        heads, width = model.attention_heads, model.attention_heads * model.attention_width
        inputs = [shape.dim] + [width] * (model.attention_layers - 1)
        self.layers = nn.Sequential(*(Interacting(size, width, heads) for size in inputs))
        parallel = model.structure == "parallel"
        self.beside = glorot(shape.fields * width, 1, bias=False) if parallel else None
        self.mlp = MLP(shape.flat if parallel else shape.fields * width, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        x = self.layers(fields.vectors).flatten(1)
        if self.beside is None:
            return self.mlp(x).squeeze(1)
        return (self.beside(x).float() + self.mlp(fields)).squeeze(1)


class Interacting(nn.Module):
    """ReLU(self-attention over the fields + a projection): [batch, fields, in → width]"""

    def __init__(self, inputs: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.residual = (
            glorot(inputs, width, bias=False) for _ in range(4)
        )

    def forward(self, e: Tensor) -> Tensor:
        q, k, v = (
            layer(e).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        attended = (q @ k.transpose(2, 3)).softmax(3) @ v
        return torch.relu(attended.transpose(1, 2).flatten(2) + self.residual(e))

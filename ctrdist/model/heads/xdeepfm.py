"""Lian et al., "xDeepFM: Combining Explicit and Implicit Feature Interactions…", 2018."""

import itertools

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, first_order, glorot


class XDeepFMSettings(DeepModel):
    cin_widths: tuple[PositiveInt, ...] = Field(default=(32, 32), min_length=1)
    """The feature maps of each layer of the compressed interaction network."""


class XDeepFM(nn.Module):
    Settings = XDeepFMSettings

    def __init__(self, model: XDeepFMSettings, shape: Shape) -> None:
        super().__init__()
        sizes = itertools.pairwise((shape.fields, *model.cin_widths))
        self.cin = nn.ModuleList(glorot(maps * shape.fields, more, False) for maps, more in sizes)
        self.out = glorot(sum(model.cin_widths), 1, bias=False)
        self.mlp = MLP(shape.flat, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        x = x0 = fields.vectors.transpose(1, 2)  # [batch, dim, maps]
        pooled = []
        for layer in self.cin:
            x = layer((x[..., None] * x0[:, :, None]).flatten(2))
            pooled.append(x.sum(1))
        deep = self.out(torch.cat(pooled, 1)).float() + self.mlp(fields)
        return first_order(fields) + deep.squeeze(1)

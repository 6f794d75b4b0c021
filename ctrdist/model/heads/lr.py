"""Logistic regression. `Network` adds the bias."""

from torch import Tensor, nn

from ctrdist.config.model import Model
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import first_order


class LR(nn.Module):
    Settings = Model
    reads = ("weights",)

    def __init__(self, model: Model, shape: Shape) -> None:
        super().__init__()

    def forward(self, fields: Fields) -> Tensor:
        return first_order(fields)

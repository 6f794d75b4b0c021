"""Cheng et al., "Wide & Deep Learning for Recommender Systems", 2016.

The network adds the weights of the crossed columns.
"""

from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, first_order


class WideDeep(nn.Module):
    Settings = DeepModel

    def __init__(self, model: DeepModel, shape: Shape) -> None:
        super().__init__()
        self.mlp = MLP(shape.flat, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        return first_order(fields) + self.mlp(fields).squeeze(1)

"""Rendle, "Factorization Machines", 2010."""

from torch import Tensor, nn

from ctrdist.config.model import Model
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import factorization_machine


class FM(nn.Module):
    Settings = Model

    def __init__(self, model: Model, shape: Shape) -> None:
        super().__init__()

    def forward(self, fields: Fields) -> Tensor:
        return factorization_machine(fields)

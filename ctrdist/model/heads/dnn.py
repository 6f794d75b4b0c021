"""An MLP over the fields' vectors."""

from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP


class DNN(nn.Module):
    Settings = DeepModel
    reads = ("vectors",)
    any_widths = True

    def __init__(self, model: DeepModel, shape: Shape) -> None:
        super().__init__()
        self.mlp = MLP(shape.flat, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        return self.mlp(fields).squeeze(1)

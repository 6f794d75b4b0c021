"""Caruana, "Multitask Learning", 1997: one MLP for all tasks, and a tower for each."""

from torch import Tensor, nn

from ctrdist.config.model import MultiTaskModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, TaskTowers


class SharedBottom(nn.Module):
    Settings = MultiTaskModel
    reads = ("vectors",)
    any_widths = True

    def __init__(self, model: MultiTaskModel, shape: Shape) -> None:
        super().__init__()
        self.bottom, self.towers = MLP(shape.flat, model.mlp), TaskTowers(model, len(shape.tasks))

    def forward(self, fields: Fields) -> Tensor:
        return self.towers([self.bottom(fields)] * len(self.towers))

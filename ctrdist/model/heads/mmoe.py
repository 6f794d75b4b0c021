"""Ma et al., "Modeling Task Relationships in Multi-task Learning with Multi-gate…", 2018."""

from pydantic import PositiveInt
from torch import Tensor, nn

from ctrdist.config.model import MultiTaskModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, TaskTowers, glorot, mixture


class MMoESettings(MultiTaskModel):
    experts: PositiveInt = 4
    """The number of shared experts. Each is an MLP with the settings of `mlp`."""


class MMoE(nn.Module):
    Settings = MMoESettings
    reads = ("vectors",)
    any_widths = True

    def __init__(self, model: MMoESettings, shape: Shape) -> None:
        super().__init__()
        self.experts = nn.ModuleList(MLP(shape.flat, model.mlp) for _ in range(model.experts))
        self.gates = nn.ModuleList(glorot(shape.flat, model.experts, False) for _ in shape.tasks)
        self.towers = TaskTowers(model, len(shape.tasks))

    def forward(self, fields: Fields) -> Tensor:
        x = fields.flat
        outputs = [expert(x) for expert in self.experts]
        return self.towers([mixture(gate(x), outputs) for gate in self.gates])

"""Tang et al., "Progressive Layered Extraction (PLE): A Novel Multi-Task Learning…", 2020."""

from pydantic import PositiveInt
from torch import Tensor, nn

from ctrdist.config.model import MultiTaskModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, TaskTowers, glorot, mixture


class PLESettings(MultiTaskModel):
    experts: PositiveInt = 4
    """The number of shared experts. Each is an MLP with the settings of `mlp`."""
    task_experts: PositiveInt = 1
    """The number of experts that each task has to itself."""
    expert_layers: PositiveInt = 2
    """The number of extraction layers."""


class PLE(nn.Module):
    Settings = PLESettings
    reads = ("vectors",)
    any_widths = True

    def __init__(self, model: PLESettings, shape: Shape) -> None:
        super().__init__()
        inputs = [shape.flat] + [model.mlp.widths[-1]] * (model.expert_layers - 1)
        self.layers = nn.ModuleList(
            Extraction(model, size, len(shape.tasks), last=number == len(inputs))
            for number, size in enumerate(inputs, 1)
        )
        self.towers = TaskTowers(model, len(shape.tasks))

    def forward(self, fields: Fields) -> Tensor:
        x = [fields.flat] * (len(self.towers) + 1)
        for layer in self.layers:
            x = layer(x)
        return self.towers(x)


class Extraction(nn.Module):
    """Takes and gives an input for each task, and then the shared one, which the last layer lacks.

    A task's gate mixes its own and the shared experts. The shared gate mixes all experts.
    """

    def __init__(self, model: PLESettings, inputs: int, tasks: int, last: bool) -> None:
        super().__init__()
        self.counts = [model.task_experts] * tasks + [model.experts]
        self.experts = nn.ModuleList(MLP(inputs, model.mlp) for _ in range(sum(self.counts)))
        mixed = [model.task_experts + model.experts] * tasks
        if not last:
            mixed.append(sum(self.counts))
        self.gates = nn.ModuleList(glorot(inputs, count, bias=False) for count in mixed)

    def forward(self, x: list[Tensor]) -> list[Tensor]:
        experts = iter(self.experts)
        *by_task, shared = (
            [next(experts)(inputs) for _ in range(count)]
            for inputs, count in zip(x, self.counts, strict=True)
        )
        choices = [outputs + shared for outputs in by_task]
        choices.append([output for outputs in (*by_task, shared) for output in outputs])
        # The last layer has no shared gate, which ends the zip early.
        gated = zip(self.gates, x, choices, strict=False)
        return [mixture(gate(inputs), outputs) for gate, inputs, outputs in gated]

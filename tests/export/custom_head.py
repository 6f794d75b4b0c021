import torch
from torch import nn


class Bilinear(nn.Module):
    reads = ("vectors",)

    def __init__(self, model, shape):
        super().__init__()
        self.mix = nn.Linear(shape.dim, shape.dim)

    def forward(self, fields):
        return (self.mix(fields.vectors[:, 0]) * fields.vectors[:, 1:].sum(1)).sum(1)


class LastClick(nn.Module):
    """Reads a history as it is, gives a logit for each task, and has a loss of its own."""

    def __init__(self, model, shape):
        super().__init__()
        length, dim = shape.sequences["history"]
        self.out = nn.Linear(shape.flat + length * (dim + 1), len(shape.tasks))

    def forward(self, fields):
        vectors, mask = fields.sequences["history"]
        return self.out(torch.cat([fields.flat, vectors.flatten(1), mask.float()], 1))

    def task_losses(self, logits, labels):
        return (logits - labels).abs()


class WithDouble(nn.Module):
    """A parameter made from a NumPy array is float64."""

    def __init__(self, model, shape):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, fields):
        return self.scale * fields.weights.sum(1)

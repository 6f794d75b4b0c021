"""All of a model but its tables: looked-up rows and numbers in, logits out."""

import math

import torch
from torch import Tensor, nn

from ctrdist.config.job import Job
from ctrdist.data.encoder import Layout
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.heads import head_class


class Network(nn.Module):
    def __init__(self, job: Job, layout: Layout, label_mean: float = 0.5) -> None:
        super().__init__()
        head = head_class(job.model)
        reads = getattr(head, "reads", ("vectors", "weights"))
        self.dim = job.model.dim if "vectors" in reads else 0
        self.width = self.dim + ("weights" in reads)
        self.widths = {lookup.table: 1 if lookup.wide else self.width for lookup in layout.lookups}
        """How many numbers a row of each table holds."""
        self.binary = job.task == "binary"
        self.correction = math.log(job.data.keep_negatives)
        names = (*(lookup.name for lookup in layout.lookups if not lookup.wide), *layout.numbers)
        rate = min(max(label_mean, 1e-6), 1 - 1e-6)
        start = math.log(rate / (1 - rate)) if self.binary else label_mean
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.train.seed)
            self.numeric_rows = nn.Parameter(
                torch.randn(len(layout.numbers), self.width) * job.model.init_std
            )
            self.head = head(job.model, Shape(names, len(layout.numbers), job.model.dim))
        self.bias = nn.Parameter(torch.tensor([start]))

    def forward(self, numbers: Tensor, rows: Tensor, crosses: Tensor | None = None) -> Tensor:
        """[batch, numbers], [batch, fields, ≥ width], [batch, crosses, ≥ 1] → [batch]

        Outside training, logits are corrected for the negatives that were left out.
        """
        fields = Fields(rows, numbers, self.numeric_rows, self.dim)
        logits = self.head(fields).float().reshape(rows.shape[0])
        if crosses is not None:
            logits = logits + crosses[:, :, 0].sum(1)
        return logits + (self.bias if self.training else self.bias + self.correction)

    def scores(self, logits: Tensor) -> Tensor:
        return logits.sigmoid() if self.binary else logits

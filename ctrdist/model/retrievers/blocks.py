"""What the retrieval models have in common."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, rms_norm

from ctrdist.config.model import NextItemModel, RetrievalModel

_FIRST_PLACE_STD = 0.1


class FeedForward(nn.Module):
    """x + W₂ · GELU(W₁ · LayerNorm(x)), which starts as x."""

    def __init__(self, model: RetrievalModel) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(model.dim)
        self.up = nn.Linear(model.dim, 2 * model.dim)
        self.down = nn.Linear(2 * model.dim, model.dim)
        self.dropout = nn.Dropout(model.dropout)
        nn.init.zeros_(self.down.weight)
        nn.init.zeros_(self.down.bias)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.dropout(self.down(gelu(self.up(self.norm(x)))))


class CausalStack(nn.Module):
    """Blocks over packed histories. Each takes [slots, length, dim], and a [slots, 1, length,
    length] mask of the cells that each cell attends to: itself and its history's earlier ones."""

    def __init__(self, model: NextItemModel, max_length: int, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.randn(max_length, model.dim) * _FIRST_PLACE_STD)
        self.dropout = nn.Dropout(model.dropout)
        self.blocks = nn.ModuleList(blocks)

    def forward(self, events: Tensor, steps: Tensor) -> Tensor:
        """[slots, length, dim] and a `Packing`'s `steps` → [slots, length, dim]"""
        distance = distances(events)
        mask = (distance >= 0) & (distance <= steps[:, None, :, None])
        x = self.dropout(rms_norm(events, events.shape[2:]) + embedding(steps, self.places))
        for block in self.blocks:
            x = block(x, mask)
        return x


def distances(x: Tensor) -> Tensor:
    """[slots, length, …] → [length, length]: how many cells the second lies before the first."""
    cells = torch.arange(x.shape[1], device=x.device)
    return cells[:, None] - cells


def head_width(model: NextItemModel) -> int:
    return -(-model.dim // model.attention_heads)

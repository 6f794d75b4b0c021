"""Zhai et al., "Actions Speak Louder than Words: Trillion-Parameter Sequential Transducers for
Generative Recommendations", 2024. The attention's bias is by relative position, and not by time.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, silu

from ctrdist.config.model import NextItemModel
from ctrdist.model.retrievers.blocks import CausalStack, distances, head_width


class HSTU(CausalStack):
    Settings = NextItemModel

    def __init__(self, model: NextItemModel, max_length: int) -> None:
        blocks = [_Transduction(model, max_length) for _ in range(model.layers)]
        super().__init__(model, max_length, blocks)


class _Transduction(nn.Module):
    """U, V, Q, K = SiLU(W₁ · LayerNorm(x)), and then x + W₂ · (LayerNorm(A · V) ⊙ U).

    A = SiLU(QKᵀ + bias) / max_length. It has no softmax, so it keeps how strong an interest is.
    """

    def __init__(self, model: NextItemModel, max_length: int) -> None:
        super().__init__()
        self.heads = model.attention_heads
        inner = self.heads * head_width(model)
        self.uvqk = nn.Linear(model.dim, 4 * inner, bias=False)
        self.bias = nn.Parameter(torch.zeros(max_length))
        self.dropout = nn.Dropout(model.dropout)
        self.out = nn.Linear(inner, model.dim)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        projected = silu(self.uvqk(layer_norm(x, x.shape[2:])))
        u, v, q, k = projected.unflatten(2, (4 * self.heads, -1)).transpose(1, 2).chunk(4, 1)
        distance = distances(x).clamp(min=0)
        bias = self.bias.index_select(0, distance.flatten()).view_as(distance)
        weights = silu(q @ k.transpose(2, 3) + bias.to(q.dtype)) * mask
        attended = _joined_heads(weights @ v) / len(self.bias)
        gated = layer_norm(attended, attended.shape[2:], eps=1e-6) * _joined_heads(u)
        return x + self.out(self.dropout(gated))


def _joined_heads(x: Tensor) -> Tensor:
    """[slots, heads, length, width] → [slots, length, heads · width]"""
    return x.transpose(1, 2).flatten(2)

"""Kang and McAuley, "Self-Attentive Sequential Recommendation", 2018: a causal Transformer."""

from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ctrdist.config.model import NextItemModel
from ctrdist.model.retrievers.blocks import CausalStack, FeedForward, head_width


class SASRec(CausalStack):
    Settings = NextItemModel

    def __init__(self, model: NextItemModel, max_length: int) -> None:
        super().__init__(model, max_length, [_SelfAttention(model) for _ in range(model.layers)])


class _SelfAttention(nn.Module):
    """x + W · softmax(QKᵀ / √d) · V, from LayerNorm(x), and then a feed-forward layer."""

    def __init__(self, model: NextItemModel) -> None:
        super().__init__()
        self.heads = model.attention_heads
        inner = self.heads * head_width(model)
        self.norm = nn.LayerNorm(model.dim)
        self.qkv = nn.Linear(model.dim, 3 * inner)
        self.out = nn.Linear(inner, model.dim)
        self.dropout = nn.Dropout(model.dropout)
        self.feed_forward = FeedForward(model)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        by_head = self.qkv(self.norm(x)).unflatten(2, (3 * self.heads, -1)).transpose(1, 2)
        q, k, v = by_head.chunk(3, 1)
        attended = scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
        return self.feed_forward(x + self.dropout(self.out(attended)))

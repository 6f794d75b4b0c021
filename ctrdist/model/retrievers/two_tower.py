"""Yi et al., "Sampling-Bias-Corrected Neural Modeling for Large Corpus Item Recommendations", 2019.

Each tower is a residual MLP on the sum of its fields.
"""

from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ctrdist.config.model import RetrievalModel
from ctrdist.model.retrievers.blocks import FeedForward


class TwoTower(nn.Module):
    Settings = RetrievalModel

    def __init__(self, model: RetrievalModel) -> None:
        super().__init__()
        self.user_blocks, self.item_blocks = (
            nn.Sequential(*(FeedForward(model) for _ in range(model.layers))) for _ in range(2)
        )
        self.dropout = nn.Dropout(model.dropout)

    def users(self, fields: Tensor) -> Tensor:
        """[rows, dim] → [rows, dim]"""
        return self.user_blocks(self.dropout(rms_norm(fields, fields.shape[1:])))

    def items(self, fields: Tensor) -> Tensor:
        """[items, dim] → [items, dim]"""
        return self.item_blocks(rms_norm(fields, fields.shape[1:]))

"""He and Chua, "Neural Factorization Machines for Sparse Predictive Analytics", 2017.

Here the MLP reads the embeddings too, and not only their pooled products.
"""

import math

from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, first_order, glorot

_FEW_FIELDS = 8
_FIRST_ORDER_SCALE = 0.3
_NORMALISED_OUTPUT_SCALE = 0.1


class NFMSettings(DeepModel):
    normalised_mlp: bool = False
    """Add a second MLP like `mlp`, with batch norm. It finds patterns in small embeddings too."""


class NFM(nn.Module):
    Settings = NFMSettings

    def __init__(self, model: NFMSettings, shape: Shape) -> None:
        super().__init__()
        self.mlp = MLP(shape.flat, model.mlp, 1)
        self.products = glorot(shape.dim, model.mlp.widths[0], bias=False)
        self.normalised = _normalised_mlp(model, shape) if model.normalised_mlp else None
        # A step moves all fields at once. So that one rate suits any number of them, the sums over
        # the fields are scaled down.
        self.product_scale = min(_FEW_FIELDS / shape.fields, 1)
        self.weight_scale = _FIRST_ORDER_SCALE * math.sqrt(self.product_scale)

    def forward(self, fields: Fields) -> Tensor:
        pooled_products = 0.5 * (fields.sums().square() - fields.sums(2))
        deep = self.mlp(fields, self.products(self.product_scale * pooled_products))
        if self.normalised is not None:
            deep = deep + self.normalised(fields)
        return self.weight_scale * first_order(fields) + deep.squeeze(1)


def _normalised_mlp(model: NFMSettings, shape: Shape) -> MLP:
    """Batch norm blows the first, random embeddings up to unit size, so its output starts small."""
    mlp = MLP(shape.flat, model.mlp.model_copy(update={"batch_norm": True}), 1)
    mlp.rest[-1].get_parameter("weight").detach().mul_(_NORMALISED_OUTPUT_SCALE)
    return mlp

"""Naumov et al., "Deep Learning Recommendation Model for Personalization…", 2019."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from ctrdist.config.model import DeepModel, MLPSettings
from ctrdist.errors import JobError
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, inner_products, pair_count


class DLRMSettings(DeepModel):
    bottom_widths: tuple[PositiveInt, ...] = (512, 256)
    """The hidden layers of the MLP over the numeric fields."""


class DLRM(nn.Module):
    Settings = DLRMSettings
    reads = ("vectors",)

    def __init__(self, model: DLRMSettings, shape: Shape) -> None:
        super().__init__()
        dense_vectors = 1 if shape.numeric else 0
        products = pair_count(shape.fields - shape.numeric + dense_vectors)
        if not products:
            raise JobError("model: dlrm needs two or more fields")
        bottom = MLPSettings(widths=(*model.bottom_widths, shape.dim))
        self.bottom = MLP(shape.numeric, bottom) if shape.numeric else None
        self.top = MLP(products + dense_vectors * shape.dim, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        e = fields.looked_up
        if self.bottom is None:
            return self.top(inner_products(e)).squeeze(1)
        dense = self.bottom(fields.numbers)
        products = inner_products(torch.cat([dense[:, None], e], 1))
        return self.top(torch.cat([dense, products], 1)).squeeze(1)

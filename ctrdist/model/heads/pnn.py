"""Qu et al., "Product-based Neural Networks for User Response Prediction", 2016.

IPNN, OPNN and PNN differ in the products that they add to the MLP's first layer.
"""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from ctrdist.config.model import DeepModel
from ctrdist.errors import JobError
from ctrdist.model.fields import Fields, Shape, aligned
from ctrdist.model.layers import MLP, glorot, inner_products, outer_products, pair_count, pairs

MAX_PRODUCTS = 2**16


class IPNNSettings(DeepModel):
    inner: Literal["pairwise", "factorised"] = "pairwise"
    """The form of the inner product."""


class OPNNSettings(DeepModel):
    outer: Literal["sum_pooled", "pairwise"] = "sum_pooled"
    """The form of the outer product."""


class PNNSettings(IPNNSettings, OPNNSettings):
    pass


class PNN(nn.Module):
    """It has the products that its settings have a key for."""

    Settings: type[DeepModel] = PNNSettings
    reads = ("vectors",)

    def __init__(self, model: DeepModel, shape: Shape) -> None:
        super().__init__()
        self.products = nn.ModuleList()
        if isinstance(model, IPNNSettings):
            inner = PairwiseInner if model.inner == "pairwise" else FactorisedInner
            self.products.append(inner(shape, model.mlp.widths[0]))
        if isinstance(model, OPNNSettings):
            outer = PairwiseOuter if model.outer == "pairwise" else SumPooledOuter
            self.products.append(outer(shape, model.mlp.widths[0]))
        self.mlp = MLP(shape.flat, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        first, *others = (product(fields) for product in self.products)
        return self.mlp(fields, sum(others, first)).squeeze(1)


class IPNN(PNN):
    Settings = IPNNSettings


class OPNN(PNN):
    Settings = OPNNSettings


class PairwiseInner(nn.Module):
    def __init__(self, shape: Shape, units: int) -> None:
        super().__init__()
        self.linear = _product_layer(pair_count(shape.fields), units, "model.inner: factorised")
        self.shape = shape

    def forward(self, fields: Fields) -> Tensor:
        if self.training and 1 < self.shape.numeric < self.shape.fields - 1:
            return self._folded(fields)
        return self.linear(inner_products(fields.vectors))

    def _folded(self, fields: Fields) -> Tensor:
        """The same, but faster for large batches. A number's vector is x·v, and v is the same in
        all rows: ⟨e, x·v⟩ = x·⟨e, v⟩, and ⟨v_i, v_j⟩ goes into the weights."""
        e, x, v = fields.looked_up.contiguous(), fields.numbers, fields.numeric_vectors
        i, j = torch.triu_indices(self.shape.fields, self.shape.fields, 1, device=x.device)
        numeric = (i >= e.shape[1]).int() + (j >= e.shape[1])
        weights = self.linear.weight.index_select(1, numeric.argsort(stable=True))
        products = aligned([inner_products(e), (e @ v.T * x[:, None]).flatten(1)])
        i, j = pairs(v[None])
        direct, of_numbers = weights.split([weights.shape[1] - len(i), len(i)], 1)
        folded = of_numbers * inner_products(v[None])
        return linear(products, aligned([direct])) + linear(x[:, i] * x[:, j], folded)


class FactorisedInner(nn.Module):
    """Unit n gets ‖Σ_i θ_ni e_i‖²."""

    def __init__(self, shape: Shape, units: int) -> None:
        super().__init__()
        self.theta = nn.Parameter(torch.randn(shape.fields, units) / shape.fields**0.5)

    def forward(self, fields: Fields) -> Tensor:
        return (fields.vectors.transpose(1, 2) @ self.theta).square().sum(1)


class PairwiseOuter(nn.Module):
    def __init__(self, shape: Shape, units: int) -> None:
        super().__init__()
        self.linear = _product_layer(
            pair_count(shape.fields) * shape.dim**2, units, "model.outer: sum_pooled"
        )

    def forward(self, fields: Fields) -> Tensor:
        return self.linear(outer_products(fields.vectors))


class SumPooledOuter(nn.Module):
    """f fᵀ, with f = Σ_i e_i."""

    def __init__(self, shape: Shape, units: int) -> None:
        super().__init__()
        self.linear = _product_layer(shape.dim**2, units, "a smaller model.dim")

    def forward(self, fields: Fields) -> Tensor:
        f = fields.sums()
        return self.linear((f[:, :, None] * f[:, None, :]).flatten(1))


def _product_layer(products: int, units: int, advice: str) -> nn.Linear:
    if not products:
        raise JobError("model: pairwise products need two or more fields")
    if products > MAX_PRODUCTS:
        raise JobError(
            f"model: {products:,} products would feed the MLP, and the limit is "
            f"{MAX_PRODUCTS:,}; use {advice}"
        )
    return glorot(products, units, bias=False)

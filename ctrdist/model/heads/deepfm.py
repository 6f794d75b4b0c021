"""Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction", 2017."""

from typing import Literal

import torch
from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, factorization_machine


class DeepFMSettings(DeepModel):
    merge: Literal["sum", "learned"] = "sum"
    """Add the FM's and the MLP's logits as they are, or with learned weights."""


class DeepFM(nn.Module):
    Settings = DeepFMSettings

    def __init__(self, model: DeepFMSettings, shape: Shape) -> None:
        super().__init__()
        self.mlp = MLP(shape.flat, model.mlp, 1)
        self.merge = nn.Parameter(torch.ones(2)) if model.merge == "learned" else None

    def forward(self, fields: Fields) -> Tensor:
        fm, deep = factorization_machine(fields), self.mlp(fields).squeeze(1).float()
        return fm + deep if self.merge is None else self.merge[0] * fm + self.merge[1] * deep

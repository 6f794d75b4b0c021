"""Zhang, Du and Wang, "Deep Learning over Multi-field Categorical Data", 2016."""

import torch
from torch import Tensor, nn

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP


class FNNSettings(DeepModel):
    starts_from = "fm"


class FNN(nn.Module):
    Settings = FNNSettings

    def __init__(self, model: FNNSettings, shape: Shape) -> None:
        super().__init__()
        self.mlp = MLP(shape.flat + shape.fields, model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        z = torch.cat([fields.weights[:, :, None], fields.vectors], 2)
        return self.mlp(z.flatten(1)).squeeze(1)

"""Wang, She and Zhang, "MaskNet: Introducing Feature-Wise Multiplication to CTR…", 2021."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from ctrdist.config.model import DeepModel
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, Dropout, glorot


class MaskNetSettings(DeepModel):
    mask_blocks: PositiveInt = 3
    """The number of mask blocks."""
    mask_norm: bool = True
    """Layer-normalise each embedding. That undoes `tables.l2`'s shrinking of rare ids."""
    mask_width: PositiveInt = 64
    """The width of each block's output."""
    structure: Literal["parallel", "stacked"] = "parallel"
    """The layers run side by side, or each on the output of the one before."""


class MaskNet(nn.Module):
    """The paper's ParaMaskNet, or with `structure: stacked` its SerMaskNet. An MLP ends both."""

    Settings = MaskNetSettings
    reads = ("vectors",)

    def __init__(self, model: MaskNetSettings, shape: Shape) -> None:
        super().__init__()
        self.parallel, self.normalises = model.structure == "parallel", model.mask_norm
        width, count = model.mask_width, model.mask_blocks
        self.gain = nn.Parameter(torch.ones(shape.flat))
        self.shift = nn.Parameter(torch.zeros(shape.flat))
        inputs = [shape.flat] + [shape.flat if self.parallel else width] * (count - 1)
        self.blocks = nn.ModuleList(MaskBlock(model, shape.flat, size) for size in inputs)
        self.mlp = MLP(width * (count if self.parallel else 1), model.mlp, 1)

    def forward(self, fields: Fields) -> Tensor:
        vectors = fields.vectors
        normed = layer_norm(vectors, vectors.shape[2:]) if self.normalises else vectors
        e = vectors.flatten(1)
        x = normed.flatten(1) * self.gain + self.shift  # each field has a layer norm of its own
        if self.parallel:
            return self.mlp(torch.cat([block(e, x) for block in self.blocks], 1)).squeeze(1)
        for block in self.blocks:
            x = block(e, x)
        return self.mlp(x).squeeze(1)


class MaskBlock(nn.Module):
    """ReLU(LayerNorm(W (mask(e) ⊙ x))), where the mask is a two-layer MLP."""

    def __init__(self, model: MaskNetSettings, flat: int, inputs: int) -> None:
        super().__init__()
        self.mask = nn.Sequential(glorot(flat, 2 * inputs), nn.ReLU(), glorot(2 * inputs, inputs))
        self.hidden = nn.Sequential(
            glorot(inputs, model.mask_width, bias=False),
            nn.LayerNorm(model.mask_width),
            nn.ReLU(),
        )
        if model.mlp.dropout:
            self.hidden.append(Dropout(model.mlp.dropout))

    def forward(self, e: Tensor, x: Tensor) -> Tensor:
        return self.hidden(self.mask(e) * x)

"""Mao et al., "FinalMLP: An Enhanced Two-Stream MLP Model for CTR Prediction", 2023."""

from typing import Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn

from ctrdist.config.model import DeepModel, MLPSettings
from ctrdist.errors import JobError, suggestion
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import MLP, glorot


class FinalMLPSettings(DeepModel):
    second_mlp: MLPSettings | None = None
    """The MLP of the second stream, with the keys of `mlp`. By default the same."""
    gate_widths: tuple[PositiveInt, ...] = Field(default=(64,), min_length=1)
    """The hidden layers of each stream's feature gate."""
    gate_fields: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    """The input fields of each of the two gates. A gate with none learns a constant."""
    fusion_heads: PositiveInt = 1
    """The number of heads of the bilinear fusion."""

    @model_validator(mode="after")
    def _heads_divide_streams(self) -> Self:
        widths = (self.mlp.widths[-1], (self.second_mlp or self.mlp).widths[-1])
        if any(width % self.fusion_heads for width in widths):
            raise ValueError(f"`fusion_heads` must divide both streams' last widths, {widths}")
        return self


class FinalMLP(nn.Module):
    Settings = FinalMLPSettings
    reads = ("vectors",)

    def __init__(self, model: FinalMLPSettings, shape: Shape) -> None:
        super().__init__()
        streams = (model.mlp, model.second_mlp or model.mlp)
        self.gates = nn.ModuleList(Gate(model, shape, names) for names in model.gate_fields)
        self.streams = nn.ModuleList(MLP(shape.flat, stream) for stream in streams)
        self.fusion = BilinearFusion(
            streams[0].widths[-1], streams[1].widths[-1], model.fusion_heads
        )

    def forward(self, fields: Fields) -> Tensor:
        e = fields.vectors
        pairs = zip(self.gates, self.streams, strict=True)
        return self.fusion(*(stream(gate(e) * e.flatten(1)) for gate, stream in pairs))


class Gate(nn.Module):
    """2σ(MLP(context)), where the context is some fields' vectors, or a learned one."""

    def __init__(self, model: FinalMLPSettings, shape: Shape, names: tuple[str, ...]) -> None:
        super().__init__()
        if unknown := [name for name in names if name not in shape.names]:
            hint = suggestion(unknown[0], shape.names)
            raise JobError(f"model.gate_fields: no field {unknown[0]!r}; {hint}")
        # Indexing with a list would copy it to the GPU, and wait for that, at every step.
        fields = torch.tensor([shape.names.index(name) for name in names], dtype=torch.long)
        self.fields = nn.Buffer(fields, persistent=False)
        self.context = None if names else nn.Parameter(torch.randn(1, shape.dim) * model.init_std)
        self.mlp = MLP(
            shape.dim * max(len(names), 1), MLPSettings(widths=model.gate_widths), shape.flat
        )

    def forward(self, e: Tensor) -> Tensor:
        context = e[:, self.fields].flatten(1) if self.context is None else self.context
        return 2 * self.mlp(context).float().sigmoid()


class BilinearFusion(nn.Module):
    """w₁ᵀx + w₂ᵀy + Σ_h x_hᵀ W_h y_h, over the heads' parts of x and y."""

    def __init__(self, x_size: int, y_size: int, heads: int) -> None:
        super().__init__()
        self.x, self.y = glorot(x_size, 1), glorot(y_size, 1, bias=False)
        self.xy = nn.Parameter(torch.randn(heads, x_size // heads, y_size // heads))
        self.xy.data *= (2 / self.xy.numel()) ** 0.5

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        mapped = torch.einsum("bhi,hij->bhj", x.unflatten(1, (len(self.xy), -1)), self.xy)
        return (self.x(x).float() + self.y(y)).squeeze(1) + (mapped.flatten(1) * y).float().sum(1)

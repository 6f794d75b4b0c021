"""The parts that models share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ctrdist.config.model import MLPSettings, MultiTaskModel
from ctrdist.model.fields import Fields

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
}


class BatchNorm(nn.BatchNorm1d):
    """Uses the running statistics for a one-row batch, which an epoch's end can leave a worker."""

    def forward(self, x: Tensor) -> Tensor:
        training = self.training and x.shape[0] > 1
        return nn.functional.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, training
        )


class Dropout(nn.Dropout):
    """Faster dropout on CPU: four units share one 64-bit random draw.

    PyTorch draws once per unit, which takes longer than the linear layer itself.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        if x.is_cuda:
            return super().forward(x)
        draws = torch.randint(-(2**63), 2**63 - 1, (-(-x.numel() // 4),)).view(torch.int16)
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        kept = draws[: x.numel()].ge_(dropped - 2**15).view(x.shape).to(x.dtype)
        return (x * kept).mul_(2**16 / (2**16 - dropped))


class Output(nn.Linear):
    """A linear layer with one output. Compiled, its sum is fused with the layers around it."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and torch.compiler.is_compiling()):
            return super().forward(x)
        total = (x * self.weight[0]).sum(-1, keepdim=True)
        return total if self.bias is None else total + self.bias


class MLP(nn.Module):
    """Hidden layers, and a linear output if `outputs` is given."""

    def __init__(self, inputs: int, settings: MLPSettings, outputs: int | None = None) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for width in settings.widths:
            layers.append(glorot(inputs, width, bias=not settings.batch_norm))
            if settings.batch_norm:
                layers.append(BatchNorm(width))
            layers.append(_ACTIVATIONS[settings.activation]())
            if settings.dropout:
                layers.append(Dropout(settings.dropout))
            inputs = width
        if outputs:
            layers.append(glorot(inputs, outputs))
        first, *rest = layers
        assert isinstance(first, nn.Linear)
        self.first, self.rest = first, nn.Sequential(*rest)
        # A hook point, since `Fields` inputs bypass `first.forward`.
        self.first_output = nn.Identity()

    def forward(self, x: Tensor | Fields, extra: Tensor | None = None) -> Tensor:
        """`Fields` means its concatenated vectors. `extra` is added to the first layer's output."""
        x = x.through(self.first) if isinstance(x, Fields) else self.first(x)
        return self.rest(self.first_output(x if extra is None else x + extra))


class TaskTowers(nn.ModuleList):
    """An MLP for each task: one [batch, width] input each → [batch, tasks]"""

    def __init__(self, model: MultiTaskModel, tasks: int) -> None:
        super().__init__(MLP(model.mlp.widths[-1], model.tower, 1) for _ in range(tasks))

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([tower(x) for tower, x in zip(self, inputs, strict=True)], 1)


def mixture(gate: Tensor, experts: Sequence[Tensor]) -> Tensor:
    """Σ_i softmax(gate)_i · expert_i: [batch, experts], and [batch, width] each → [batch, width]"""
    shares = gate.softmax(1).split(1, 1)
    first, *others = (share * output for share, output in zip(shares, experts, strict=True))
    return sum(others, first)


def glorot(inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
    layer = (Output if outputs == 1 else nn.Linear)(inputs, outputs, bias)
    nn.init.xavier_normal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def first_order(fields: Fields) -> Tensor:
    """Σ_i w_i: [batch]"""
    return fields.weights.sum(1)


def factorization_machine(fields: Fields) -> Tensor:
    """Σ_i w_i + Σ_{i<j} ⟨e_i, e_j⟩, in linear time: [batch]"""
    return first_order(fields) + 0.5 * (fields.sums().square() - fields.sums(2)).sum(1)


def inner_products(e: Tensor) -> Tensor:
    """Every ⟨e_i, e_j⟩ with i < j: [batch, fields, dim] → [batch, pairs]"""
    return _InnerProducts.apply(e) if e.requires_grad else _upper_triangle(e @ e.transpose(1, 2))


class _InnerProducts(torch.autograd.Function):
    """The products are symmetric, so their backward pass needs one matrix product, not two."""

    generate_vmap_rule = True

    @staticmethod
    def forward(e: Tensor) -> Tensor:
        return _upper_triangle(e @ e.transpose(1, 2))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (e,) = ctx.saved_tensors
        i, j = pairs(e)
        if not len(i):
            return torch.zeros_like(e)
        places = i.new_zeros(e.shape[1], e.shape[1])
        places[i, j] = places[j, i] = torch.arange(len(i), device=e.device)
        others = torch.zeros_like(places, dtype=gradient.dtype)
        others[i, j] = others[j, i] = gradient.new_ones(())
        square = gradient.index_select(1, places.flatten()) * others.flatten()
        return square.unflatten(1, places.shape) @ e.to(gradient.dtype)


def _upper_triangle(squares: Tensor) -> Tensor:
    i, j = pairs(squares)
    return squares.flatten(1).index_select(1, i * squares.shape[1] + j)


def outer_products(e: Tensor) -> Tensor:
    """Every e_i e_jᵀ with i < j: [batch, fields, dim] → [batch, pairs · dim²]"""
    i, j = pairs(e)
    return (e[:, i, :, None] * e[:, j, None, :]).flatten(1)


def pairs(e: Tensor) -> Tensor:
    return torch.triu_indices(e.shape[1], e.shape[1], 1, device=e.device)


def pair_count(fields: int) -> int:
    return fields * (fields - 1) // 2

"""What a head is given: the vector and the first-order weight of each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


@dataclass(frozen=True)
class Shape:
    names: tuple[str, ...]
    """The fields' names: first those with an embedding table, then vectors, then numbers."""
    numeric: int
    dim: int
    tasks: tuple[str, ...] = ("label",)
    """The head gives a logit for each."""
    sequences: dict[str, tuple[int, int]] = field(default_factory=dict, hash=False)
    """Each sequence's `max_length` and embedding dimension."""
    extra: int = 0
    """For a head with `any_widths`: what the features' own `dim`s add to `flat`."""

    @property
    def fields(self) -> int:
        return len(self.names)

    @property
    def flat(self) -> int:
        return self.fields * self.dim + self.extra


class PaddedSequence(NamedTuple):
    vectors: Tensor
    """[batch, max_length, dim]: oldest first, and then zeros."""
    mask: Tensor
    """[batch, max_length]: true for real ids."""


class Fields:
    """A table's row is the vector, then the first-order weight, then any padding."""

    def __init__(
        self,
        rows: Tensor,
        numbers: Tensor,
        numeric_rows: Tensor,
        dim: int,
        others: Sequence[Tensor] = (),
    ) -> None:
        """[batch, looked-up fields, width], [batch, numeric fields] and [numeric fields, width].

        A numeric field's row is its number times its row of `numeric_rows`. `others` are the
        vectors of other widths, which only `flat` and `through` include.
        """
        # One split, not two slices: its backward pass is a concatenation, while slices add up
        # zero-padded copies.
        self.looked_up, self._rest = rows.split_with_sizes([dim, rows.shape[2] - dim], 2)
        self.numbers = numbers
        self.dim = dim
        self._has_numbers = numeric_rows.shape[0] > 0
        self.numeric_vectors = self._numeric_weights = numeric_rows
        if self._has_numbers:  # even an empty slice costs a small request time
            self.numeric_vectors, self._numeric_weights = (
                numeric_rows[:, :dim],
                numeric_rows[:, dim : dim + 1],
            )
        self._others = others
        self._folded: Tensor | None = None
        self.sequences: dict[str, PaddedSequence] = {}
        """Each history before it is pooled, for a head that `reads` sequences."""

    @property
    def vectors(self) -> Tensor:
        """e: [batch, fields, dim]"""
        return self._with_numbers(self.looked_up, self.numeric_vectors)

    @property
    def weights(self) -> Tensor:
        """w: [batch, fields]"""
        return self._with_numbers(self._rest[:, :, :1], self._numeric_weights).squeeze(2)

    @property
    def flat(self) -> Tensor:
        """All vectors, concatenated: [batch, shape.flat]"""
        return self._after_others(self.vectors.flatten(1))

    def through(self, layer: nn.Linear) -> Tensor:
        """`layer(flat)`, with fewer multiplications."""
        return self.linear(layer.weight, layer.bias) if self._has_numbers else layer(self.flat)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`flat @ weight.T + bias`. W(x·v) = x·(Wv), so a number needs 1 input, not `dim`."""
        if not self._has_numbers:
            return linear(self.flat, weight, bias)
        if self._folded is None:
            looked_up = self._after_others(self.looked_up.flatten(1))
            self._folded = aligned([looked_up, self.numbers, torch.ones_like(self.numbers[:, :1])])
        v = self.numeric_vectors
        direct, numeric = weight.split([weight.shape[1] - v.numel(), v.numel()], 1)
        # As the weight of one more input, the bias needs no pass of its own, forward or backward.
        last = torch.zeros_like(weight[:, :1]) if bias is None else bias[:, None]
        folded = (numeric.unflatten(1, v.shape) * v).sum(2)
        return linear(self._folded, aligned([direct, folded, last]))

    def sums(self, power: int = 1) -> Tensor:
        """Σ_i e_i ** power, in fp32: [batch, dim]"""
        total = (self.looked_up**power if power > 1 else self.looked_up).sum(1)
        if not self._has_numbers:
            return total
        with torch.autocast(total.device.type, enabled=False):
            return total + self.numbers**power @ self.numeric_vectors**power

    def _after_others(self, flat: Tensor) -> Tensor:
        return torch.cat([*self._others, flat], 1) if self._others else flat

    def _with_numbers(self, looked_up: Tensor, numeric: Tensor) -> Tensor:
        if not self._has_numbers:
            return looked_up
        return torch.cat([looked_up, self.numbers[:, :, None] * numeric], 1)


def aligned(parts: Sequence[Tensor]) -> Tensor:
    """Concatenates columns, and adds zeros up to a multiple of 8.

    At other widths, matrix products are a fifth slower on CPU, and miss a GPU's fastest kernels.
    """
    missing = -sum(part.shape[1] for part in parts) % 8
    zeros = [parts[0].new_zeros(parts[0].shape[0], missing)] if missing else []
    return torch.cat([*parts, *zeros], 1)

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
        self.numbers, self.dim = numbers, dim
        self._has_numbers = numeric_rows.shape[0] > 0
        self._v = self._w = numeric_rows
        if self._has_numbers:  # even an empty slice costs a small request time
            self._v, self._w = numeric_rows[:, :dim], numeric_rows[:, dim : dim + 1]
        self._others = others
        self.sequences: dict[str, PaddedSequence] = {}
        """Each history before it is pooled, for a head that `reads` sequences."""

    @property
    def vectors(self) -> Tensor:
        """e: [batch, fields, dim]"""
        return self._with_numbers(self.looked_up, self._v)

    @property
    def weights(self) -> Tensor:
        """w: [batch, fields]"""
        return self._with_numbers(self._rest[:, :, :1], self._w).squeeze(2)

    @property
    def flat(self) -> Tensor:
        """All vectors, concatenated: [batch, shape.flat]"""
        return self._after_others(self.vectors.flatten(1))

    def through(self, layer: nn.Linear) -> Tensor:
        """`layer(flat)`. W(x·v) = x·(Wv), so a number needs 1 input, not `dim`."""
        looked_up = self._after_others(self.looked_up.flatten(1))
        if not self._has_numbers:
            return layer(looked_up)
        direct, numeric = layer.weight.split([looked_up.shape[1], self._v.numel()], 1)
        folded = (numeric.unflatten(1, (-1, self.dim)) * self._v).sum(2)
        return linear(
            torch.cat([looked_up, self.numbers], 1), torch.cat([direct, folded], 1), layer.bias
        )

    def sums(self, power: int = 1) -> Tensor:
        """Σ_i e_i ** power, in fp32: [batch, dim]"""
        total = (self.looked_up**power if power > 1 else self.looked_up).sum(1)
        if not self._has_numbers:
            return total
        with torch.autocast(total.device.type, enabled=False):
            return total + self.numbers**power @ self._v**power

    def _after_others(self, flat: Tensor) -> Tensor:
        return torch.cat([*self._others, flat], 1) if self._others else flat

    def _with_numbers(self, looked_up: Tensor, numeric: Tensor) -> Tensor:
        if not self._has_numbers:
            return looked_up
        return torch.cat([looked_up, self.numbers[:, :, None] * numeric], 1)

"""What a head is given: the vector and the first-order weight of each field."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


@dataclass(frozen=True)
class Shape:
    names: tuple[str, ...]
    """Of the fields: first those that are looked up, then the numeric ones."""
    numeric: int
    dim: int

    @property
    def fields(self) -> int:
        return len(self.names)

    @property
    def flat(self) -> int:
        return self.fields * self.dim


@dataclass(frozen=True)
class Fields:
    """A table's row is the vector, then the first-order weight, then any padding."""

    rows: Tensor
    """[batch, looked-up fields, width]"""
    numbers: Tensor
    """[batch, numeric fields]"""
    numeric_rows: Tensor
    """[numeric fields, width]: a numeric field's row is its number times this."""
    dim: int

    @property
    def vectors(self) -> Tensor:
        """e: [batch, fields, dim]"""
        return self._columns(0, self.dim)

    @property
    def weights(self) -> Tensor:
        """w: [batch, fields]"""
        return self._columns(self.dim, self.dim + 1).squeeze(2)

    def through(self, layer: nn.Linear) -> Tensor:
        """`layer(vectors.flatten(1))`. As W(x·v) = x·(Wv), a number takes one input, not `dim`."""
        looked_up = self.rows[:, :, : self.dim].flatten(1)
        if not len(self.numeric_rows):
            return layer(looked_up)
        direct, numeric = layer.weight.split(
            [looked_up.shape[1], len(self.numeric_rows) * self.dim], 1
        )
        folded = (numeric.unflatten(1, (-1, self.dim)) * self.numeric_rows[:, : self.dim]).sum(2)
        return linear(
            torch.cat([looked_up, self.numbers], 1), torch.cat([direct, folded], 1), layer.bias
        )

    def sums(self, power: int = 1) -> Tensor:
        """Σ_i row_i ** power over all fields, in fp32: [batch, width]"""
        total = (self.rows**power if power > 1 else self.rows).sum(1)
        if not len(self.numeric_rows):
            return total
        with torch.autocast(self.rows.device.type, enabled=False):
            padding = self.rows.shape[2] - self.numeric_rows.shape[1]
            return total + self.numbers**power @ nn.functional.pad(
                self.numeric_rows**power, (0, padding)
            )

    def _columns(self, start: int, stop: int) -> Tensor:
        looked_up = self.rows[:, :, start:stop]
        if not len(self.numeric_rows):
            return looked_up
        return torch.cat(
            [looked_up, self.numbers[:, :, None] * self.numeric_rows[:, start:stop]], 1
        )

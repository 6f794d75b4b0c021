"""Features that joined a trained model.

The head keeps its shape, so this works for any head. Each such feature is mapped linearly to an
offset on all the fields that the head knows, through which it interacts with them.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from ctrdist.features.layout import Layout


class Additions(nn.Module):
    def __init__(self, layout: Layout, lookups: Mapping[int, int], widths: list[int]) -> None:
        """`lookups` has the width of each added lookup, and `widths` that of each known field."""
        super().__init__()
        self.layout = layout
        self.lookups = lookups
        self.widths = widths
        inputs = dict.fromkeys(layout.added, 0)
        for i, width in lookups.items():
            inputs[layout.lookups[i].field] += width
        for name in inputs.keys() & self._dense:
            inputs[name] += layout.vectors.get(name, 1)
        self.names = [name for name, width in inputs.items() if width]
        self.layers = nn.ModuleList(nn.Linear(inputs[n], sum(widths), False) for n in self.names)
        for name, layer in zip(self.names, self.layers, strict=True):
            # The offset must start at 0. A new table does, and learns best behind random weights.
            has_new_table = name in layout.added_tables.values()
            std = 1 / sum(widths) ** 0.5 if has_new_table else 0.0
            nn.init.normal_(layer.get_parameter("weight"), std=std)
            if name in layout.numbers:  # a rank beside a new table comes first, and is not 0
                nn.init.zeros_(layer.get_parameter("weight")[:, :1])

    def forward(
        self,
        rows: Sequence[Tensor],
        looked_up: Mapping[int, Tensor],
        numbers: Tensor,
        vectors: Sequence[Tensor],
    ) -> list[Tensor]:
        """Adds the offsets to `rows`, which is [batch, width] for each known field."""
        dense = [*(number[:, None] for number in numbers.unbind(1)), *vectors]
        parts = {name: [x] for name, x in zip(self._dense, dense, strict=True)}
        for i, width in self.lookups.items():
            parts.setdefault(self.layout.lookups[i].field, []).append(looked_up[i][:, :width])
        pairs = zip(self.names, self.layers, strict=True)
        first, *others = (layer(torch.cat(parts[name], 1)).float() for name, layer in pairs)
        offsets = sum(others, first).split(self.widths, 1)
        return [row + offset for row, offset in zip(rows, offsets, strict=True)]

    @property
    def _dense(self) -> list[str]:
        return [*self.layout.numbers, *self.layout.vectors]

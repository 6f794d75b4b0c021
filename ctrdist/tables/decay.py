"""Shrinks all rows of the sharded tables, and Adagrad's sums, without a pass over them.

The true weights are the stored ones times one scale, and the true sums the stored ones times
another. A step shrinks only the scales. The fused update stays exact if its learning rate is
divided by the first, and its gradients by the square root of the second.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ctrdist.config.training import Tables
from ctrdist.features.layout import Layout

SMALLEST_SCALE = 2.0**-30
"""Below this, a scale is multiplied into the tables, so that the stored values stay in range."""


class Scales(NamedTuple):
    weights: float = 1
    sums: float = 1


class Decay:
    def __init__(self, settings: Tables, layout: Layout, device: torch.device) -> None:
        self._settings, self._scales, self._last_lr = settings, Scales(), 0.0
        cuda = device.type == "cuda"
        self._was_finite = torch.zeros((), dtype=torch.bool, pin_memory=cuda)
        self._copied, self._pending = torch.cuda.Event() if cuda else None, False
        sharded = [layout.tables[x.table] > settings.replicate_up_to for x in layout.lookups]
        groups = {x.group: [i] for i, x in enumerate(layout.lookups)} | layout.groups
        self._sharded = {
            group: torch.tensor([[sharded[i]] for i in own], device=device)
            for group, own in groups.items()
        }

    def after_step(self, lr: float, is_finite: Tensor) -> None:
        """The flag is read in the next step, by when the GPU has long computed it."""
        if self._settings.l2 or self._settings.forget:
            self._was_finite.copy_(is_finite, non_blocking=True)
            self._last_lr, self._pending = lr, True
            if self._copied:
                self._copied.record()

    @property
    def scales(self) -> Scales:
        if self._pending and self._copied:
            self._copied.synchronize()
        if self._pending and self._was_finite:
            kept = (
                max(1 - self._last_lr * self._settings.l2, SMALLEST_SCALE),
                1 - self._settings.forget,
            )
            self._scales = Scales(self._scales.weights * kept[0], self._scales.sums * kept[1])
        self._pending = False
        return self._scales

    @scales.setter
    def scales(self, scales: Scales) -> None:
        self._scales, self._pending = scales, False

    def true_values(self, looked_up: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._times(self.scales.weights, looked_up)

    def kernel_gradients(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._times(self.scales.sums**-0.5, gradients)

    def _times(self, factor: float, groups: dict[str, Tensor]) -> dict[str, Tensor]:
        """Replicated tables are left as they are: the dense optimizer decays them."""
        if factor == 1:
            return groups
        return {g: x * ((factor * (own := self._sharded[g])) + ~own) for g, x in groups.items()}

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
        self._settings = settings
        self._scales = Scales()
        cuda = device.type == "cuda"
        self._pending_lr: float | None = None
        """The learning rate of a step whose decay is not in the scales yet."""
        self._was_finite = torch.zeros((), dtype=torch.bool, pin_memory=cuda)
        self._flag_copied = torch.cuda.Event() if cuda else None
        sharded = [
            layout.tables[lookup.table] > settings.replicate_up_to for lookup in layout.lookups
        ]
        # `layout.groups` leaves out the sequences, each of which is a group of its own.
        groups = {lookup.group: [i] for i, lookup in enumerate(layout.lookups)} | layout.groups
        self._is_sharded = {
            group: torch.tensor([[sharded[i]] for i in lookups], device=device)
            for group, lookups in groups.items()
        }
        """[lookups, 1] for each group."""

    def after_step(self, lr: float, is_finite: Tensor) -> None:
        """The flag is read in the next step, by when the GPU has long computed it."""
        if self._settings.l2 or self._settings.forget:
            self._was_finite.copy_(is_finite, non_blocking=True)
            self._pending_lr = lr
            if self._flag_copied:
                self._flag_copied.record()

    @property
    def scales(self) -> Scales:
        if self._pending_lr is not None:
            self._apply_step(self._pending_lr)
            self._pending_lr = None
        return self._scales

    @scales.setter
    def scales(self, scales: Scales) -> None:
        self._scales = scales
        self._pending_lr = None

    def true_values(self, looked_up: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._times(self.scales.weights, looked_up)

    def kernel_gradients(self, gradients: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._times(self.scales.sums**-0.5, gradients)

    def _apply_step(self, lr: float) -> None:
        if self._flag_copied:
            self._flag_copied.synchronize()
        if self._was_finite:
            weights_kept = max(1 - lr * self._settings.l2, SMALLEST_SCALE)
            sums_kept = 1 - self._settings.forget
            self._scales = Scales(
                self._scales.weights * weights_kept, self._scales.sums * sums_kept
            )

    def _times(self, factor: float, groups: dict[str, Tensor]) -> dict[str, Tensor]:
        """Replicated tables are left as they are: the dense optimizer decays them."""
        if factor == 1:
            return groups
        scaled = {}
        for group, values in groups.items():
            is_sharded = self._is_sharded[group]
            factor_or_one = factor * is_sharded + ~is_sharded
            scaled[group] = values * factor_or_one
        return scaled

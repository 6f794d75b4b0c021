"""Shrinks all rows of the sharded tables, and Adagrad's sums, without a pass over them.

The true weights are the stored ones times one scale, and the true sums the stored ones times
another. A step shrinks only the scales. The fused update stays exact if its learning rate is
divided by the first, and its gradients by the square root of the second.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ctrdist.config.training import Tables

SMALLEST_SCALE = 2.0**-30
"""Below this, a scale is multiplied into the tables, so that the stored values stay in range."""
_SMALLEST_FP16_SCALE = 2.0**-3


class Scales(NamedTuple):
    weights: float = 1
    sums: float = 1


class Decay:
    """A skipped step decays nothing, and only the device knows at once whether a step was skipped.

    So a lookup picks its scale on the device. The host reads the flag only for the update, when
    the device has a whole later step queued, and so is never left idle.
    """

    def __init__(self, settings: Tables, epoch_steps: int, device: torch.device) -> None:
        self._settings = settings
        self._epoch_steps = epoch_steps
        self._smallest_weights = SMALLEST_SCALE
        if settings.dtype == "fp16":
            self._smallest_weights = _SMALLEST_FP16_SCALE
        self._scales = Scales()
        self.expected_scales = self._scales
        """What `scales` are unless the last step was skipped."""
        cuda = device.type == "cuda"
        self._was_finite = torch.ones((), dtype=torch.bool, device=device)
        self._flag_on_host = torch.ones((), dtype=torch.bool, pin_memory=cuda)
        self._flag_copied = torch.cuda.Event() if cuda else None

    def after_step(self, lr_scale: float, is_finite: Tensor) -> None:
        settings = self._settings
        if not (settings.l2 or settings.shrink or settings.forget):
            return
        kept_by_l2 = 1 - settings.lr * lr_scale * settings.l2
        kept_by_shrink = math.exp(-settings.shrink * lr_scale / self._epoch_steps)
        weights_kept = max(kept_by_l2 * kept_by_shrink, SMALLEST_SCALE)
        sums_kept = 1 - settings.forget
        scales = self.scales
        self.expected_scales = Scales(scales.weights * weights_kept, scales.sums * sums_kept)
        self._was_finite = is_finite
        self._flag_on_host.copy_(is_finite, non_blocking=True)
        if self._flag_copied:
            self._flag_copied.record()

    @property
    def scales(self) -> Scales:
        """Waits until the device knows whether the last step was skipped."""
        if self._scales != self.expected_scales:
            if self._flag_copied:
                self._flag_copied.synchronize()
            self.scales = self.expected_scales if self._flag_on_host else self._scales
        return self._scales

    @scales.setter
    def scales(self, scales: Scales) -> None:
        self._scales = self.expected_scales = scales

    def is_nearly_out_of_range(self) -> bool:
        """Whether the scales must now be multiplied into the tables."""
        # The first test never waits for the device, and is seldom true.
        return self._is_small(self.expected_scales) and self._is_small(self.scales)

    def _is_small(self, scales: Scales) -> bool:
        return scales.weights < self._smallest_weights or scales.sums < SMALLEST_SCALE

    def true_values(self, stored: Tensor) -> Tensor:
        if_skipped, if_taken = self._scales.weights, self.expected_scales.weights
        if if_skipped != if_taken:
            return stored * torch.where(self._was_finite, if_taken, if_skipped)
        return stored if if_taken == 1 else stored * if_taken

"""The run's sums of loss and rows. They stay on the device, so that no step waits for them."""

from typing import NamedTuple

import torch
from torch import Tensor

from ctrdist.checkpoint.stored import SavedTotals


class BatchSums(NamedTuple):
    """Scalars that the ranks add up in each step. The first four are as in `SavedTotals`."""

    loss: Tensor
    weight: Tensor
    rows_if_trained: Tensor
    rows_if_skipped: Tensor
    sparse_square: Tensor
    """The squared norm of the embeddings' gradients."""


class Totals:
    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(len(SavedTotals._fields), dtype=torch.float64, device=device)
        counts_if_finite = SavedTotals(loss=1, weight=1, trained_rows=1, skipped_rows=0)
        self._counts_if_finite = torch.tensor(counts_if_finite, dtype=torch.bool, device=device)
        self._zero = torch.zeros((), device=device)
        self._loss, self._weight, _, _ = self.tensor.unbind()

    def add(self, batch_sums: Tensor, is_finite: Tensor) -> None:
        """Takes `BatchSums` as one vector. A batch that is not finite adds only skipped rows."""
        counts = self._counts_if_finite == is_finite
        self.tensor += torch.where(counts, batch_sums[: len(self.tensor)], self._zero)

    def read(self) -> SavedTotals:
        """Waits for the device."""
        return SavedTotals(*self.tensor.tolist())

    def reset_loss(self) -> None:
        self._loss.zero_()
        self._weight.zero_()

"""What moves between ranks for a lookup: ids to the tables' owners, vectors back, and gradients."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.loading.batch import Batch

Groups = dict[str, Tensor]
"""[rows, lookups, padded width] for each group, and [positions, padded width] for a sequence's."""
Copy = Callable[[np.ndarray | None], Any]
"""Copies an array to the device. None stays None."""
Adjust = Callable[[Tensor], Tensor]
"""Changes a gradient before it is applied, as clipping does."""


class OnDevice(Protocol):
    """A tensor, or a TorchRec object that holds some."""

    def record_stream(self, stream: torch.Stream, /) -> None: ...


class Ids(Protocol):
    """A batch's ids, on their way or arrived. Each exchange has its own kind."""

    @property
    def parts(self) -> Sequence[OnDevice]:
        """Once they have arrived: all the device memory that the lookup reads."""


ExchangedIds = TypeVar("ExchangedIds", bound=Ids)


class Exchange(Protocol[ExchangedIds]):
    """Every rank calls these in this order. Ids may be several batches ahead of the lookup."""

    def send_ids(self, batch: Batch, copy: Copy) -> ExchangedIds: ...

    def wait_for_sizes(self, ids: ExchangedIds) -> ExchangedIds: ...

    def wait_for_ids(self, ids: ExchangedIds) -> ExchangedIds: ...

    def look_up(self, ids: ExchangedIds, clock: Clock) -> Groups:
        """This rank's rows, in fp32 and detached. Without gradients, they also travel in fp32."""

    def send_gradients(self, gradients: Groups) -> None:
        """Takes the gradients of the last lookup. This changes no table yet."""

    def apply_gradients(self, adjust: Adjust | None) -> None:
        """Runs the kernels' backward passes on `adjust(gradient)`, or on none if it is None."""

"""What moves between ranks for a lookup: ids to the tables' owners, vectors back, and gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from ctrdist.base.clock import Clock
from ctrdist.loading.batch import Batch

Groups = dict[str, Tensor]
"""[rows, lookups, padded width] for each group, and [positions, padded width] for a sequence's."""
Copy = Callable[[np.ndarray | None], Any]
"""Copies an array to the device."""


class Ids(NamedTuple):
    """A batch's ids, on their way or arrived."""

    parts: Sequence[Any]
    """Once they have arrived: the tensors and TorchRec objects that the lookup reads."""
    details: Any


class Exchange(Protocol):
    """Every rank calls these in this order. Ids may be several batches ahead of the lookup."""

    def send_ids(self, batch: Batch, copy: Copy) -> Ids: ...

    def wait_for_sizes(self, ids: Ids) -> Ids: ...

    def wait_for_ids(self, ids: Ids) -> Ids: ...

    def look_up(self, ids: Ids, clock: Clock) -> Groups:
        """This rank's rows, in fp32 and detached. Without gradients, they also travel in fp32."""

    def send_gradients(self, gradients: Groups) -> None:
        """Those of the last lookup. This changes no table yet."""

    def apply_gradients(self, adjust: Callable[[Tensor], Tensor] | None) -> None:
        """Runs the kernels' backward passes on `adjust(gradient)`, or on none if it is None."""

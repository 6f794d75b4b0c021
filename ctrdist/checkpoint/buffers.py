"""The host memory that a save copies the state into."""

import itertools
import math
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from ctrdist.errors import RunError

_ALIGNMENT = 64


def host_buffers(tensors: Sequence[Tensor]) -> list[Tensor]:
    """A buffer per tensor, all views of one block, which is pinned if any tensor is on a GPU."""
    sizes = [math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT for tensor in tensors]
    # Zeroing touches every page now, so that no save has to wait for page faults.
    block = torch.zeros(sum(sizes), dtype=torch.uint8)
    if block.nbytes and any(tensor.is_cuda for tensor in tensors):
        _pin(block)
    return [
        block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        for tensor, start in zip(tensors, itertools.accumulate(sizes, initial=0), strict=False)
    ]


def _pin(block: Tensor) -> None:
    """Pins existing memory, because `pin_memory=True` rounds the size up to a power of two."""
    cudart = torch.cuda.cudart()
    code = int(cudart.cudaHostRegister(block.data_ptr(), block.nbytes, 0))
    if code:
        raise RunError(
            f"can't pin {block.nbytes / 1e9:,.1f} GB of host memory for saving (cudaError {code}); "
            "give the node more memory, or add nodes"
        )
    weakref.finalize(block.untyped_storage(), cudart.cudaHostUnregister, block.data_ptr())

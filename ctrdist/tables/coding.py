"""How many bits a float takes on its way between ranks."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ctrdist.config.job import Job
from ctrdist.tables.machines import Machines

BLOCK = 128
"""The head's gradients are coded in rows of this many floats."""
_LEVELS = 127
_SCALE_TYPE = torch.bfloat16
_SMALLEST_SCALE = 1e-30


class Coding(Protocol):
    def encode(self, rows: Tensor) -> Tensor:
        """[rows, floats] → a contiguous tensor with a row for each."""

    def decode(self, encoded: Tensor) -> Tensor:
        """The rows in fp32. One that was not finite is still not finite."""

    def row_bytes(self, floats: int) -> int: ...


class Floats(NamedTuple):
    """A `Coding`."""

    dtype: torch.dtype

    def encode(self, rows: Tensor) -> Tensor:
        return rows.to(self.dtype).contiguous()

    def decode(self, encoded: Tensor) -> Tensor:
        return encoded.float()

    def row_bytes(self, floats: int) -> int:
        return floats * self.dtype.itemsize


class Bytes:
    """A `Coding` for gradients: a byte for each float, and each row's largest size as its scale.

    A byte holds the square root of its float's share of the scale. Without the root, all under
    1/254 of the scale would become 0, where Adam takes full steps on a gradient of any size.
    With it, that limit is 1/64,516, and no error is above 0.8% of the scale.
    """

    def encode(self, rows: Tensor) -> Tensor:
        sizes = rows.abs()
        scales = sizes.amax(1, keepdim=True).clamp_(min=_SMALLEST_SCALE).to(_SCALE_TYPE)
        # Rounding a scale down to bf16 leaves the largest level under 127.5.
        levels = sizes.mul_(_LEVELS**2 / scales.float()).sqrt_().round_().copysign_(rows)
        return torch.cat([levels.to(torch.int8), scales.view(torch.int8)], 1)

    def decode(self, encoded: Tensor) -> Tensor:
        levels = encoded[:, : -_SCALE_TYPE.itemsize].float()
        scales = encoded[:, -_SCALE_TYPE.itemsize :].clone(memory_format=torch.contiguous_format)
        return levels.abs().mul_(levels).mul_(scales.view(_SCALE_TYPE).float() / _LEVELS**2)

    def row_bytes(self, floats: int) -> int:
        return floats + _SCALE_TYPE.itemsize


FP32, BF16, BYTES = Floats(torch.float32), Floats(torch.bfloat16), Bytes()


class Codings(NamedTuple):
    """Those of training. Evaluation's vectors travel in fp32."""

    vectors: Coding
    gradients: Coding


def codings_of(job: Job, machines: Machines) -> Codings:
    if job.train.precision == "fp32":
        return Codings(FP32, FP32)
    # Between the GPUs of one node, making bytes would take longer than it saves.
    has_fast_links = machines.device == "cuda" and machines.per_node == machines.world
    if job.train.precision == "bf16" or has_fast_links:
        return Codings(BF16, BF16)
    return Codings(BF16, BYTES)

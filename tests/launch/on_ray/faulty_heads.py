import os
import time

import torch.distributed as dist

from ctrdist.model.heads.deepfm import DeepFM


class Raises(DeepFM):
    def __init__(self, model, shape):
        if dist.is_initialized() and dist.get_rank() == 1:
            raise ValueError("a fault of rank one's own")
        super().__init__(model, shape)


class Aborts(DeepFM):
    """Dies as after an error in C++. Its last words show the environment that it was given."""

    def forward(self, fields):
        if dist.is_initialized() and dist.get_rank() == 1:
            os.write(2, f"rethrows: {os.environ['TORCH_NCCL_RETHROW_CUDA_ERRORS']}\n".encode())
            os.abort()
        return super().forward(fields)


class Hangs(DeepFM):
    def forward(self, fields):
        time.sleep(1000 * dist.get_rank())
        return super().forward(fields)


class Slow(DeepFM):
    """Leaves a test the time to act in the middle of a run."""

    def forward(self, fields):
        time.sleep(0.03)
        return super().forward(fields)

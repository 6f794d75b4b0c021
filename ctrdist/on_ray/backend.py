"""Ray Train's backend. Its controller imports this, so it must not import torch."""

from ray.train.backend import Backend, BackendConfig


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its neighbours for NVLink


class SharedDevices(BackendConfig):
    """Starts no process group: the workers do that themselves."""

    backend_cls = _Backend

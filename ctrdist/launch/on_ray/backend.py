"""Ray Train's backend. Its controller imports this, so it must not import torch."""

from ray import cloudpickle
from ray.train.backend import Backend, BackendConfig

from ctrdist.base.process import collector_paused


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL needs to see its neighbours for NVLink


class SharedDevices(BackendConfig):
    """Starts no process group: the workers do that themselves."""

    backend_cls = _Backend


def unpack_and_run(function: bytes) -> None:
    """Unpickling the worker's function is what imports torch."""
    with collector_paused(freeze=True):
        run = cloudpickle.loads(function)
    run()

"""The dense optimizer, and the learning-rate schedule."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ctrdist.config.job import Job
from ctrdist.config.training import Train
from ctrdist.model.network import Network


def dense_optimizer(
    job: Job, network: Network, replicated: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    """Allocates the optimizer's state at once, so that a checkpoint can be loaded in place."""
    train = job.train
    layers = (*network.head.parameters(), *network.inputs.parameters())
    head = [network.bias, *(p for p in layers if p.requires_grad)]
    rows_lr = train.lr if job.tables.replicated_lr is None else job.tables.replicated_lr
    groups = [
        ([p for p in head if p.dim() > 1], train.lr, train.weight_decay),
        ([p for p in head if p.dim() <= 1], train.lr, 0),
        ([network.numeric_rows, *replicated], rows_lr, job.tables.l2),
    ]
    kinds = {
        "adam": torch.optim.Adam,
        "sgd": torch.optim.SGD,
        "rmsprop": torch.optim.RMSprop,
        "adagrad": torch.optim.Adagrad,
    }
    optimizer = kinds[train.optimizer](
        [
            {"params": p, "lr": 0.0, "full_lr": lr, "weight_decay": decay}
            for p, lr, decay in groups
            if p
        ],
        **({"fused": True} if train.optimizer == "adam" else {}),
    )
    for parameters, _, _ in groups:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()
    return optimizer


@torch.no_grad()
def masked_step(optimizer: torch.optim.Optimizer, is_finite: Tensor) -> None:
    """Steps, but changes nothing unless `is_finite`, and never reads that flag on the host."""
    if isinstance(optimizer, torch.optim.Adam):  # its fused kernel takes the flag itself
        optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        optimizer.step()
        return
    live = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # Adagrad and RMSprop keep `step` on the host, and their updates don't depend on it.
    live += [t for state in optimizer.state.values() for key, t in state.items() if key != "step"]
    backups = [tensor.clone() for tensor in live]
    optimizer.step()
    for tensor, backup in zip(live, backups, strict=True):
        torch.where(is_finite, tensor, backup, out=tensor)


def scheduled_lr_scale(train: Train, step: int, steps: int) -> float:
    """The factor on all learning rates at `step`, counted from 0, in a run of `steps`."""
    if step < train.warmup_steps:
        return (step + 1) / train.warmup_steps
    done = (step - train.warmup_steps) / (steps - train.warmup_steps)
    return {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        train.decay
    ]

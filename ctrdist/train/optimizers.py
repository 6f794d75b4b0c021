"""The dense optimizer, and the schedule of all rates."""

import math
from collections.abc import Iterable

import torch
from torch import nn

from ctrdist.config.job import Job
from ctrdist.config.training import Train
from ctrdist.model.network import Network


def dense_optimizer(
    job: Job, network: Network, replicated: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    """Its state is there from the start, so that a checkpoint can be loaded into it in place."""
    train = job.train
    head = [network.bias, *(p for p in network.head.parameters() if p.requires_grad)]
    groups = [
        ([p for p in head if p.dim() > 1], train.lr, train.weight_decay),
        ([p for p in head if p.dim() <= 1], train.lr, 0),
        ([network.numeric_rows, *replicated], job.tables.replicated_lr or train.lr, job.tables.l2),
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


def rate_factor(train: Train, step: int, steps: int) -> float:
    """What all rates are multiplied by in this step, counted from 0, of so many."""
    if step < train.warmup_steps:
        return (step + 1) / train.warmup_steps
    done = (step - train.warmup_steps) / (steps - train.warmup_steps)
    return {"none": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[
        train.decay
    ]

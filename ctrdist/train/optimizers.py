"""The dense optimizer."""

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ctrdist.config.job import Job
from ctrdist.model.network import Network
from ctrdist.model.towers import Towers


def dense_optimizer(
    job: Job, network: Network | Towers, replicated: Iterable[nn.Parameter]
) -> torch.optim.Optimizer:
    """Allocates the optimizer's state at once, so that a checkpoint can be loaded in place."""
    train = job.train
    head, rows = list(network.parameters()), list(replicated)
    if isinstance(network, Network):
        layers = (*network.head.parameters(), *network.inputs.parameters())
        head = [network.bias, *(p for p in layers if p.requires_grad)]
        rows.insert(0, network.numeric_rows)
    rows_lr = train.lr if job.tables.replicated_lr is None else job.tables.replicated_lr
    groups = [
        ([p for p in head if p.dim() > 1], train.lr, train.weight_decay),
        ([p for p in head if p.dim() <= 1], train.lr, 0),
        (rows, rows_lr, job.tables.l2),
    ]
    kinds = {
        "adam": torch.optim.Adam,
        "sgd": torch.optim.SGD,
        "rmsprop": torch.optim.RMSprop,
        "adagrad": torch.optim.Adagrad,
    }
    optimizer = kinds[train.optimizer](
        [
            {"params": list(alike), "lr": 0.0, "full_lr": lr, "weight_decay": decay}
            for parameters, lr, decay in groups
            for _, alike in itertools.groupby(parameters, lambda p: p.dtype)  # as fused Adam needs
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
def dense_step(optimizer: torch.optim.Optimizer, lr_scale: float, mask: Tensor | None) -> None:
    """Steps, but changes nothing if `mask` is false, and never reads that flag on the host."""
    for group in optimizer.param_groups:
        group["lr"] = group["full_lr"] * lr_scale
    if isinstance(optimizer, torch.optim.Adam):
        _adam_step(optimizer, mask)
    elif mask is None:
        optimizer.step()
    else:
        _undoable_step(optimizer, mask)


def _adam_step(optimizer: torch.optim.Adam, mask: Tensor | None) -> None:
    """The kernels of `optimizer.step()`, without its Python, which costs the host 0.3 ms."""
    states = [[optimizer.state[p] for p in group["params"]] for group in optimizer.param_groups]
    steps = [state["step"] for group_states in states for state in group_states]
    taken = steps[0].new_ones(()) if mask is None else mask.float()
    skip = None if mask is None else 1 - taken
    torch._foreach_add_(steps, [taken] * len(steps))
    for group, group_states in zip(optimizer.param_groups, states, strict=True):
        torch._fused_adam_(
            group["params"],
            [parameter.grad for parameter in group["params"]],
            [state["exp_avg"] for state in group_states],
            [state["exp_avg_sq"] for state in group_states],
            [],
            [state["step"] for state in group_states],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            found_inf=skip,
        )


def _undoable_step(optimizer: torch.optim.Optimizer, is_finite: Tensor) -> None:
    live = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    # Adagrad and RMSprop keep `step` on the host, and their updates don't depend on it.
    live += [t for state in optimizer.state.values() for key, t in state.items() if key != "step"]
    backups = [tensor.clone() for tensor in live]
    optimizer.step()
    for tensor, backup in zip(live, backups, strict=True):
        torch.where(is_finite, tensor, backup, out=tensor)

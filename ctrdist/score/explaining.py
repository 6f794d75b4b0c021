"""Each field's part of a logit: its Shapley value (Shapley, 1953), from the average row.

The fields of the average row are replaced by the row's own, one after another, and each is credited
with the change of the logit. So the parts add up under any head. They are averaged over a few
orders, each also in reverse, which is exact for a head whose terms have at most two fields.
"""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ctrdist.export.read import Bundle
from ctrdist.model.fields import PaddedSequence
from ctrdist.model.inputs import Pooled
from ctrdist.model.network import Network
from ctrdist.score.blocks import BLOCK_ROWS, NetworkInputs

Explanation: TypeAlias = Any
"""A dict of NumPy arrays: `BASELINE`, and each field. With `tasks`, such dicts by task."""
BASELINE = "(baseline)"
_ORDERS = 8


class Explainer:
    def __init__(self, bundle: Bundle) -> None:
        assert isinstance(bundle.network, Network)
        self._network = bundle.network
        self._tasks = list(bundle.manifest.job.tasks)
        self._baseline = bundle.manifest.baseline
        layout = bundle.encoder.layout
        self._names = [field.name for field in bundle.encoder.served_fields]
        numbers = {name: number for number, name in enumerate(self._names)}
        self._sequence_fields = {x.name: numbers[x.field] for x in layout.served.values()}
        self._group_fields: dict[str, list[int]] = {}
        """The number of each lookup's field."""
        for lookup in layout.served.values():
            self._group_fields.setdefault(lookup.group, []).append(numbers[lookup.field])
        floats = (name for name, length in layout.vectors.items() for _ in range(length))
        self._dense_fields = [numbers[name] for name in (*layout.numbers, *floats)]
        random = np.random.default_rng(0)
        turns = torch.tensor(
            np.array([random.permutation(len(numbers)) for _ in range(_ORDERS // 2)])
        )
        self._turns = torch.cat([turns, len(numbers) - 1 - turns])
        """[orders, fields]: when each field is replaced."""

    def explain(self, blocks: Iterable[NetworkInputs]) -> Explanation:
        no_rows = torch.zeros(1 + len(self._names), 0, len(self._network.tasks))
        parts = torch.cat([no_rows, *map(self._parts, blocks)], 1)
        by_task = [
            dict(zip([BASELINE, *self._names], of_task.contiguous().numpy(), strict=True))
            for of_task in parts.unbind(2)
        ]
        return dict(zip(self._tasks, by_task, strict=True)) if self._tasks else by_task[0]

    @torch.inference_mode()
    def _parts(self, inputs: NetworkInputs) -> Tensor:
        """[1 + fields, rows, tasks]"""
        pooled = self._network.inputs.pool_histories(inputs.groups, inputs.positions)
        at_once = max(BLOCK_ROWS // len(inputs.dense), 1)
        steps = torch.arange(1 + len(self._names))
        by_order = []
        for turns in self._turns:
            is_own = turns < steps[:, None]
            logits = torch.cat(
                [self._logits(inputs.dense, pooled, x) for x in is_own.split(at_once)]
            )
            by_order.append(torch.cat([logits[:1], logits.diff(dim=0)[turns]]))
        return torch.stack(by_order).mean(0)

    def _logits(self, dense: Tensor, pooled: Pooled, is_own: Tensor) -> Tensor:
        """[mixes, fields], true where a mix has the row's own → [mixes, rows, tasks]"""

        def mixed(own: Tensor, usual: Tensor | bool, chosen: Tensor) -> Tensor:
            """`chosen` is [mixes, …], and the others [rows, …] or what broadcasts to that."""
            chosen = chosen.view(*chosen.shape, *[1] * (own.dim() - chosen.dim()))
            return torch.where(chosen[:, None], own, usual).flatten(0, 1)

        groups = {
            name: mixed(x, self._usual_group(name, x), is_own[:, self._group_fields[name]])
            for name, x in pooled.groups.items()
        }
        sequences = {  # for a head that reads whole histories, the average one is empty
            name: PaddedSequence(
                *(mixed(x, False, is_own[:, self._sequence_fields[name]]) for x in both)
            )
            for name, both in pooled.sequences.items()
        }
        usual_dense = torch.tensor(self._baseline.dense if self._baseline else 0.0)
        mixed_dense = mixed(dense, usual_dense, is_own[:, self._dense_fields])
        logits = self._network.pooled_logits(mixed_dense, Pooled(groups, sequences))
        return logits.unflatten(0, (len(is_own), len(dense)))

    def _usual_group(self, name: str, like: Tensor) -> Tensor:
        """Zeros for a model that has no baseline."""
        if not self._baseline:
            return like.new_zeros(())
        return torch.tensor(self._baseline.groups[name])

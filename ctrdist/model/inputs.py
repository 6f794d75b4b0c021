"""Makes the head's fields from histories, vectors and embeddings of any width."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.features.layout import CROSSES, FIELDS, TRAIN_ONLY, Layout
from ctrdist.model import sequences
from ctrdist.model.additions import Additions
from ctrdist.model.fields import Fields, PaddedSequence, Shape
from ctrdist.model.layers import glorot
from ctrdist.model.positions import Positions, Shared

Groups = Mapping[str, Tensor]
"""[batch, lookups, ≥ width] for each group, and [positions, ≥ width] for a sequence's."""
_NO_FIELDS = (CROSSES, TRAIN_ONLY)
"""The groups that go straight to the logits."""


class Pooled(NamedTuple):
    """Looked-up groups whose histories are pooled, so that all shapes follow from the batch's."""

    groups: Groups
    """A sequence's group is now [batch, 1, width]."""
    sequences: dict[str, PaddedSequence]
    """Each history before it was pooled, for a head that `reads` sequences."""


class Inputs(nn.Module):
    """A field's *row* is its vector, and then its first-order weight if the head reads those."""

    def __init__(self, job: Job, layout: Layout, reads: Collection[str], any_widths: bool) -> None:
        super().__init__()
        model = job.model
        self.layout = layout
        self.dim = model.dim if "vectors" in reads else 0
        """For a head that reads no vectors, every field's own dimension is 0 too."""
        self.weights = 1 if "weights" in reads else 0
        """The number of first-order weights in a row."""
        self.pads = "sequences" in reads
        self.lookups = {
            i: (lookup.dim or self.dim) if self.dim else 0
            for i, lookup in enumerate(layout.lookups)
            if lookup.group not in _NO_FIELDS
        }
        """The dimension of each lookup that makes a field."""
        self.direct = {
            i: dim for i, dim in self.lookups.items() if layout.lookups[i].field not in layout.added
        }
        """The lookups that feed the head directly. Features added by an update are excluded."""
        vectors = [name for name in layout.vectors if name not in layout.added]
        numbers = [
            f"{name} (rank)" if name in layout.field_lookups else name
            for name in layout.numbers
            if name not in layout.added
        ]

        history_layer = sequences.LAYERS[model.sequence if self.dim else "mean"]
        self.histories = nn.ModuleList(
            history_layer(model, sum(self.lookups[i] for i in history.lookups), history.max_length)
            for history in layout.histories
        )
        other_dims = {layout.lookups[i].table: d for i, d in self.direct.items() if d != self.dim}
        self.projected = [] if any_widths else list(other_dims)
        """The tables whose vectors are projected to `model.dim`."""
        self.projections = nn.ModuleList(
            glorot(other_dims[table], self.dim, bias=False) for table in self.projected
        )
        vector_dims = dict.fromkeys(vectors, self.dim)
        if any_widths and self.dim:
            fields = (field for field in fields_of(job.features) if field.name in vector_dims)
            vector_dims |= {field.name: field.feature.dim or self.dim for field in fields}
        self.vectors = nn.ModuleList(
            vector_layer(layout.vectors[name], dim + self.weights, model.init_std)
            for name, dim in vector_dims.items()
        )

        dims = [*self.direct.values(), *vector_dims.values()]
        if not any_widths:
            dims = [self.dim] * len(dims)
        self.shape = Shape(
            names=(*(layout.lookups[i].name for i in self.direct), *vectors, *numbers),
            numeric=len(numbers),
            dim=model.dim,
            tasks=tuple(task.name for task in job.all_tasks),
            sequences={
                layout.lookups[i].name: (history.max_length, self.lookups[i])
                for history in layout.histories
                for i in history.lookups
                if i in self.direct
            },
            extra=sum(dim - self.dim for dim in dims),
        )
        added = {i: dim + self.weights for i, dim in self.lookups.items() if i not in self.direct}
        self.additions = Additions(layout, added, [dim + self.weights for dim in dims])
        is_one_group = list(self.lookups) == layout.groups.get(FIELDS)
        self.plain = is_one_group and not (layout.vectors or self.additions.layers)
        """Whether the group `FIELDS` is all that the head gets, beside the numbers."""

    def pool_histories(self, groups: Groups, positions: Sequence[Positions | Shared]) -> Pooled:
        """`positions` has those of each history."""
        if not self.layout.histories:
            return Pooled(groups, {})
        pooled_groups, padded = dict(groups), {}
        lookups, single_rows = self.layout.lookups, self._rows(groups)
        histories = zip(self.layout.histories, self.histories, positions, strict=True)
        for history, layer, at in histories:
            dims = [self.lookups[i] for i in history.lookups]
            items = [groups[lookups[i].group] for i in history.lookups]
            if isinstance(at, Shared) and isinstance(layer, sequences.Mean) and not self.pads:
                for i, dim, rows in zip(history.lookups, dims, items, strict=True):
                    means = sequences.mean(rows[:, : dim + self.weights], at.stored)
                    pooled_groups[lookups[i].group] = means.index_select(0, at.holders)[:, None]
                continue
            if isinstance(at, Shared):  # each candidate attends to the history anew
                items, at = at.copied(items)
            candidates = [single_rows[i] for i in history.targets]
            joined = layer(_beside(items, dims), _beside(candidates, dims), at).float()
            parts = zip(history.lookups, dims, items, joined.split(dims, 1), strict=True)
            for i, dim, rows, vector in parts:
                weight = [sequences.mean(rows[:, dim : dim + 1], at)] if self.weights else []
                pooled_groups[lookups[i].group] = torch.cat([vector, *weight], 1)[:, None]
                if self.pads and i in self.direct:
                    padded[lookups[i].name] = _padded(rows[:, :dim], at, history.max_length)
        return Pooled(pooled_groups, padded)

    def forward(self, dense_features: Tensor, pooled: Pooled, numeric_rows: Tensor) -> Fields:
        if self.plain:
            return Fields(pooled.groups[FIELDS], dense_features, numeric_rows, self.dim)
        lengths = [len(self.layout.numbers), *self.layout.vectors.values()]
        numbers, *vectors = dense_features.split(lengths, 1)
        looked_up = self._rows(pooled.groups)
        for history in self.layout.histories:
            for i in history.lookups:
                looked_up[i] = pooled.groups[self.layout.lookups[i].group][:, 0]
        rows = [self._projected(i, looked_up[i]) for i in self.direct]
        # Vectors that an update added come last, and have no layer here.
        rows += [layer(x).float() for layer, x in zip(self.vectors, vectors, strict=False)]
        if self.additions.layers:
            rows = self.additions(rows, looked_up, numbers, vectors)
            numbers = numbers[:, : self.shape.numeric]
        width = self.dim + self.weights
        usual = [row[:, None] for row in rows if row.shape[1] == width]
        others = [row for row in rows if row.shape[1] != width]
        stacked = torch.cat([numbers.new_zeros(numbers.shape[0], 0, width), *usual], 1)
        fields = Fields(stacked, numbers, numeric_rows, self.dim, others)
        fields.sequences = pooled.sequences
        return fields

    def _rows(self, groups: Groups) -> dict[int, Tensor]:
        """[batch, ≥ width] for each lookup that makes a field and is no sequence."""
        rows: dict[int, Tensor] = {}
        for group, lookups in self.layout.groups.items():
            if group not in _NO_FIELDS:
                rows.update(zip(lookups, groups[group].unbind(1), strict=True))
        return rows

    def _projected(self, i: int, row: Tensor) -> Tensor:
        dim, table = self.lookups[i], self.layout.lookups[i].table
        if table not in self.projected:
            return row[:, : dim + self.weights]
        vector = self.projections[self.projected.index(table)](row[:, :dim])
        return torch.cat([vector.float(), row[:, dim : dim + self.weights]], 1)


def _beside(rows: Sequence[Tensor], dims: Sequence[int]) -> Tensor:
    return torch.cat([row[:, :dim] for row, dim in zip(rows, dims, strict=True)], 1)


def _padded(vectors: Tensor, at: Positions, length: int) -> PaddedSequence:
    mask = torch.arange(length, device=vectors.device) < at.lengths[:, None]
    return PaddedSequence(at.padded(vectors, length), mask)


def vector_layer(length: int, width: int, std: float) -> nn.Linear:
    """For floats of about unit size, the result starts at the scale of an embedding."""
    layer = nn.Linear(length, width, bias=False)
    nn.init.normal_(layer.weight, std=std / length**0.5)
    return layer

"""Makes the head's fields from histories, vectors and embeddings of any width."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor, nn

from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.features.layout import CROSSES, FIELDS, TRAIN_ONLY, Layout
from ctrdist.model import sequences
from ctrdist.model.additions import Additions
from ctrdist.model.fields import Fields, PaddedSequence, Shape
from ctrdist.model.layers import glorot
from ctrdist.model.positions import Positions

Groups = Mapping[str, Tensor]
"""[batch, lookups, ≥ width] for each group, and [positions, ≥ width] for a sequence's."""


class Inputs(nn.Module):
    """A field's *row* is its vector, and then its first-order weight if the head reads those."""

    def __init__(self, job: Job, layout: Layout, reads: Collection[str], any_widths: bool) -> None:
        super().__init__()
        model, self.layout, self.weights = job.model, layout, int("weights" in reads)
        self.dim, self.pads = model.dim * ("vectors" in reads), "sequences" in reads
        """`dim` is 0 for a head that reads no vectors, and so is every field's own."""
        self.lookups = {
            i: (lookup.dim or self.dim) * bool(self.dim)
            for i, lookup in enumerate(layout.lookups)
            if lookup.group not in (CROSSES, TRAIN_ONLY)
        }
        """The dimension of each lookup that makes a field."""
        self.histories = nn.ModuleList(
            sequences.LAYERS[model.sequence if self.dim else "mean"](
                model, sum(self.lookups[i] for i in history.lookups), history.max_length
            )
            for history in layout.histories
        )
        self.usual = {
            i: d for i, d in self.lookups.items() if layout.lookups[i].field not in layout.added
        }
        """Those whose field the head knows. An added field reaches it through the others."""
        vectors, numbers = (
            [n for n in own if n not in layout.added] for own in (layout.vectors, layout.numbers)
        )
        wide = {layout.lookups[i].table: d for i, d in self.usual.items() if d != self.dim}
        self.projected = [] if any_widths else list(wide)
        self.projections = nn.ModuleList(glorot(wide[t], self.dim, False) for t in self.projected)
        own = {f.name: f.feature.dim for f in fields_of(job.features) if any_widths and self.dim}
        self.vectors = nn.ModuleList(
            _vector_layer(
                layout.vectors[n], (own.get(n) or self.dim) + self.weights, model.init_std
            )
            for n in vectors
        )
        dims = [*self.usual.values(), *(own.get(name) or self.dim for name in vectors)]
        self.shape = Shape(
            (*(layout.lookups[i].name for i in self.usual), *vectors, *numbers),
            len(numbers),
            model.dim,
            tuple(objective.name for objective in job.all_tasks),
            {
                layout.lookups[i].name: (history.max_length, self.lookups[i])
                for history in layout.histories
                for i in history.lookups
                if i in self.usual
            },
            sum(dim - self.dim for dim in dims) * any_widths,
        )
        widths = [(dim if any_widths else self.dim) + self.weights for dim in dims]
        dims_added = {
            i: dim + self.weights for i, dim in self.lookups.items() if i not in self.usual
        }
        self.additions = Additions(layout, dims_added, widths)
        self.plain = not (layout.vectors or self.additions.layers) and list(
            self.lookups
        ) == layout.groups.get(FIELDS)
        """Whether the group `FIELDS` is all that the head gets, beside the numbers."""

    def pool_histories(self, groups: Groups, positions: Sequence[Positions]) -> dict[str, Tensor]:
        """Makes each sequence a group of one pooled lookup. After this, all shapes are fixed."""
        found, lookups, pooled_rows = dict(groups), self.layout.lookups, self._rows(groups)
        for history, layer, at in zip(
            self.layout.histories, self.histories, positions, strict=True
        ):
            dims = [self.lookups[i] for i in history.lookups]
            rows = [groups[lookups[i].group] for i in history.lookups]
            targets = [pooled_rows[i] for i in history.targets]
            pooled = layer(_beside(rows, dims), _beside(targets, dims), at).float().split(dims, 1)
            for i, dim, own, vector in zip(history.lookups, dims, rows, pooled, strict=True):
                weight = [sequences.mean(own[:, dim : dim + 1], at)] if self.weights else []
                found[group := lookups[i].group] = torch.cat([vector, *weight], 1)[:, None]
                if self.pads:
                    found[f"padded {group}"] = at.padded(own[:, :dim], history.max_length)
                    found[f"lengths of {group}"] = at.lengths
        return found

    def forward(self, dense_features: Tensor, groups: Groups, numeric_rows: Tensor) -> Fields:
        """`groups` has its histories pooled."""
        if self.plain:
            return Fields(groups[FIELDS], dense_features, numeric_rows, self.dim)
        lengths = [len(self.layout.numbers), *self.layout.vectors.values()]
        numbers, *vectors = dense_features.split(lengths, 1)
        looked_up = self._rows(groups)
        for i in (i for history in self.layout.histories for i in history.lookups):
            looked_up[i] = groups[self.layout.lookups[i].group][:, 0]
        rows = [self._projected(i, looked_up[i]) for i in self.usual]
        rows += [layer(x).float() for layer, x in zip(self.vectors, vectors, strict=False)]
        if self.additions.layers:
            rows = self.additions(rows, looked_up, numbers, vectors)
            numbers = numbers[:, : self.shape.numeric]
        width = self.dim + self.weights
        usual = [row[:, None] for row in rows if row.shape[1] == width]
        others = [row for row in rows if row.shape[1] != width]
        stacked = torch.cat([numbers.new_zeros(numbers.shape[0], 0, width), *usual], 1)
        fields = Fields(stacked, numbers, numeric_rows, self.dim, others)
        for name, (length, _) in self.shape.sequences.items() if self.pads else ():
            real = groups[f"lengths of sequence {name}"][:, None]
            mask = torch.arange(length, device=real.device) < real
            fields.sequences[name] = PaddedSequence(groups[f"padded sequence {name}"], mask)
        return fields

    def _rows(self, groups: Groups) -> dict[int, Tensor]:
        """[batch, ≥ width] for each lookup that makes a field and is no sequence."""
        own = (item for item in self.layout.groups.items() if item[0] not in (CROSSES, TRAIN_ONLY))
        return {i: row for g, ids in own for i, row in zip(ids, groups[g].unbind(1), strict=True)}

    def _projected(self, i: int, row: Tensor) -> Tensor:
        dim, table = self.lookups[i], self.layout.lookups[i].table
        if table not in self.projected:
            return row[:, : dim + self.weights]
        vector = self.projections[self.projected.index(table)](row[:, :dim])
        return torch.cat([vector.float(), row[:, dim : dim + self.weights]], 1)


def _beside(rows: Sequence[Tensor], dims: Sequence[int]) -> Tensor:
    return torch.cat([row[:, :dim] for row, dim in zip(rows, dims, strict=True)], 1)


def _vector_layer(length: int, width: int, std: float) -> nn.Linear:
    """For floats of about unit size, the result starts at the scale of an embedding."""
    layer = nn.Linear(length, width, bias=False)
    nn.init.normal_(layer.weight, std=std / length**0.5)
    return layer

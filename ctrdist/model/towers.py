"""A retrieval model without its embedding tables: a unit vector for each user and item."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ctrdist.config.job import Job
from ctrdist.config.model import RETRIEVERS
from ctrdist.features.layout import SUMMED, Layout
from ctrdist.loading.packing import Packing
from ctrdist.model.inputs import Groups, vector_layer
from ctrdist.model.network import Network

_TINY_NORM = 1e-6


class Towers(nn.Module):
    usual_offset = label_moments = None
    """It has no labels, and so none of what a `Network` keeps for them."""

    def __init__(self, job: Job, layout: Layout) -> None:
        super().__init__()
        self.dim = job.model.dim
        self.group_widths = {x.group: x.dim or self.dim for x in layout.lookups}
        self.widths = {x.table: x.dim or self.dim for x in layout.lookups}
        """The width of each table's rows."""
        in_order = [layout.lookups[i] for history in layout.histories for i in history.lookups]
        self._event_groups = [lookup.group for lookup in in_order]
        others = {*layout.item_fields, *(lookup.field for lookup in in_order)}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(job.train.seed)
            self.user_fields = FieldSum(job, layout, layout.field_columns.keys() - others)
            self.item_fields = FieldSum(job, layout, layout.item_fields)
            self.of_events = nn.ModuleList(_resized(x.dim or self.dim, self.dim) for x in in_order)
            max_lengths = [history.max_length for history in layout.histories]
            self.head = RETRIEVERS[job.model.name](job.model, *max_lengths)
            self.no_event = nn.Parameter(torch.randn(1, self.dim) * job.model.init_std)
            """What a next-item model reads in place of an empty history. With two towers it is
            part of every user, and so stands for one without events too."""

    def users(self, dense: Tensor, groups: Groups, packing: Packing | None) -> Tensor:
        """[rows, dense width] and the looked-up groups → [rows, dim]"""
        fields = self.user_fields(dense, groups)
        if packing is None:
            return _unit(self.head.users(fields + self.no_event))
        first, *beside = (
            resized(groups[name][:, : self.group_widths[name]])
            for name, resized in zip(self._event_groups, self.of_events, strict=True)
        )
        events = sum(beside, first)
        cells = torch.cat([self.no_event, events]).index_select(0, packing.sources.flatten())
        outputs = self.head(cells.view(*packing.sources.shape, self.dim), packing.steps)
        return _unit(fields + _unit(outputs.flatten(0, 1).index_select(0, packing.outputs)))

    def items(self, dense: Tensor, groups: Groups) -> Tensor:
        """[items, dense width] and the looked-up groups → [items, dim]"""
        fields = self.item_fields(dense, groups)
        return _unit(fields if self._event_groups else self.head.items(fields))


class FieldSum(nn.Module):
    """Adds up some fields as vectors of `model.dim`. So a field that an update adds changes the
    shape of no trained weight. It starts at 0."""

    def __init__(self, job: Job, layout: Layout, fields: Collection[str]) -> None:
        super().__init__()
        self._dim = dim = job.model.dim
        own = [x for x in layout.lookups if x.field in fields]
        self._widths = {x.group: x.dim or dim for x in own}
        summed = [x for x in own if x.group.startswith(SUMMED)]
        self._summed = [x.group for x in summed]
        self._plain = [group for group in self._widths if group not in self._summed]
        self.of_groups = nn.ModuleDict({g: _resized(self._widths[g], dim) for g in self._plain})
        self.of_sequences = nn.ModuleList(
            _sequence_layer(x.dim or dim, dim, x.field in layout.added) for x in summed
        )

        lengths = [*((name, 1) for name in layout.numbers), *layout.vectors.items()]
        self._dense_lengths = [length for _, length in lengths]
        self._dense_places = [i for i, (name, _) in enumerate(lengths) if name in fields]
        numbers = [i for i in self._dense_places if i < len(layout.numbers)]
        layers = [
            vector_layer(length, dim, 0 if name in layout.added else job.model.init_std)
            for name, length in (lengths[i] for i in self._dense_places)
        ]
        # In two lists, so that an added number doesn't rename the vectors' weights.
        self.of_numbers = nn.ModuleList(layers[: len(numbers)])
        self.of_vectors = nn.ModuleList(layers[len(numbers) :])

    def forward(self, dense: Tensor, groups: Groups) -> Tensor:
        total = dense.new_zeros(dense.shape[0], self._dim)
        for group, resized in self.of_groups.items():
            total = total + resized(groups[group][:, :, : self._widths[group]].sum(1))
        for group, layer in zip(self._summed, self.of_sequences, strict=True):
            total = total + layer(_unit(groups[group][:, 0, : self._widths[group]]))
        if self._dense_places:
            values = dense.split(self._dense_lengths, 1)
            layers = [*self.of_numbers, *self.of_vectors]
            for place, layer in zip(self._dense_places, layers, strict=True):
                total = total + layer(values[place])
        return total


def network_of(
    job: Job,
    layout: Layout,
    label_mean: float | Sequence[float] = 0.5,
    label_deviation: Sequence[float] = (),
) -> Network | Towers:
    if job.retrieval:
        return Towers(job, layout)
    return Network(job, layout, label_mean, label_deviation)


def _unit(x: Tensor) -> Tensor:
    return normalize(x.float(), dim=1, eps=_TINY_NORM)


def _resized(width: int, dim: int) -> nn.Module:
    return nn.Identity() if width == dim else nn.Linear(width, dim, bias=False)


def _sequence_layer(width: int, dim: int, is_added: bool) -> nn.Linear:
    layer = nn.Linear(width, dim, bias=False)
    start = nn.init.zeros_ if is_added else nn.init.eye_
    start(layer.weight)
    return layer

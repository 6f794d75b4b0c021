"""What moves between ranks for a lookup. Each of a rank's distinct ids crosses once.

A rank sends each stack's owners the rows that it wants, gets one vector for each, and sends back
one gradient for each. The messages have whatever size the batch needs, so no id is dropped. The
hosts tell each other those sizes ahead of the step, so none has to wait for its GPU to learn them.
The head gets tensors whose shapes follow from the number of rows alone.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from ctrdist.base.clock import Clock
from ctrdist.loading.requests import IdRequest, Sums
from ctrdist.loading.routes import RankRoutes
from ctrdist.tables.coding import FP32, Coding, Codings
from ctrdist.tables.kernels import Kernel
from ctrdist.tables.stacks import Stack

Groups = dict[str, Tensor]
"""[rows, lookups, padded width] for each group, and [positions, padded width] for a sequence's."""
Adjust = Callable[[Tensor], Tensor]
"""Changes a gradient before it is applied, as clipping does."""


class Arriving(NamedTuple):
    tensor: Tensor
    work: dist.Work | None = None
    """None if the tensor had no way to go."""

    def wait(self) -> Tensor:
        if self.work:
            self.work.wait()
        return self.tensor


class StackIds(NamedTuple):
    """One stack's part in a batch."""

    rows: Arriving
    """The rows that all ranks want of this rank, rank by rank."""
    asked: list[int]
    """How many rows this rank wants of each rank."""
    served: list[int]
    """How many rows each rank wants of this rank."""


class Ids(NamedTuple):
    requests: tuple[IdRequest, ...]
    by_stack: tuple[StackIds, ...]


class Link(NamedTuple):
    """The way to one stack, on every rank."""

    stack: Stack
    kernel: Kernel

    @property
    def crosses_ranks(self) -> bool:
        return len(self.stack.sizes) > 1 and not self.stack.is_replicated

    def send(
        self, floats: Tensor, coding: Coding, sent: list[int], received: list[int]
    ) -> Arriving:
        """Sends [rows, width] floats, so many rows to each rank."""
        if not self.crosses_ranks:
            return Arriving(floats)
        return _all_to_all(coding.encode(floats[:, : self.stack.sent_floats]), sent, received)

    def receive(self, arriving: Arriving, coding: Coding) -> Tensor:
        if not self.crosses_ranks:
            return arriving.tensor
        floats = coding.decode(arriving.wait())
        padding = self.stack.width - self.stack.sent_floats
        return pad(floats, (0, padding)) if padding else floats


class Exchange:
    """Every rank calls these methods in this order. Ids may be batches ahead of the lookup."""

    def __init__(
        self,
        routes: RankRoutes,
        links: Sequence[Link],
        codings: Codings,
        hosts: dist.ProcessGroup | None,
    ) -> None:
        """`links` has the stacks of the first route, then those of the second, and so on.

        `hosts` is a group on gloo, or None on one rank.
        """
        self._routes = routes
        self._links = links
        self._codings = codings
        self._hosts = hosts
        self._ids = Ids((), ())
        self._gradients: list[Arriving] = []

    def send_counts(self, requests: Sequence[IdRequest]) -> Arriving:
        """[ranks, stacks] in host memory: how many rows each rank wants of this rank."""
        asked = torch.tensor(_asked(requests)).T.contiguous()
        if not self._hosts:
            return Arriving(asked)
        served = torch.empty_like(asked)
        work = dist.all_to_all_single(served, asked, group=self._hosts, async_op=True)
        return Arriving(served, work)

    def send_ids(self, requests: Sequence[IdRequest], counts: Arriving) -> Ids:
        rows_by_stack = [rows for request in requests for rows in _by_stack(request.rows, request)]
        by_stack = []
        for link, rows, asked, served in zip(
            self._links, rows_by_stack, _asked(requests), counts.wait().T.tolist(), strict=True
        ):
            arriving = _all_to_all(rows, asked, served) if link.crosses_ranks else Arriving(rows)
            by_stack.append(StackIds(arriving, asked, served))
        return Ids(tuple(requests), tuple(by_stack))

    def look_up(self, ids: Ids, clock: Clock) -> Groups:
        """This rank's rows, in fp32 and detached. Without gradients, they also travel in fp32."""
        self._ids = ids
        coding = self._codings.vectors if torch.is_grad_enabled() else FP32
        arriving = []
        for link, (rows, asked, served) in zip(self._links, ids.by_stack, strict=True):
            wanted = rows.wait()
            clock.lap("exchange")
            arriving.append(link.send(link.kernel.look_up(wanted), coding, served, asked))
            clock.lap("lookup")
        arrived = (
            link.receive(vectors, coding)
            for link, vectors in zip(self._links, arriving, strict=True)
        )
        groups: Groups = {}
        for route, request in zip(self._routes.each, ids.requests, strict=True):
            vectors = _joined([next(arrived) for _ in range(route.stacks)])
            clock.lap("exchange")
            bags = _summed(request.to_bags, vectors).view(-1, route.strips * vectors.shape[1])
            groups |= self._as_groups(bags, route.groups, request.group_lengths)
            clock.lap("lookup")
        return groups

    def send_gradients(self, gradients: Groups) -> None:
        """Takes the gradients of the last lookup. This changes no table yet."""
        by_stack: list[Tensor] = []
        for route, request in zip(self._routes.each, self._ids.requests, strict=True):
            width = self._links[len(by_stack)].stack.width
            summed = _joined([gradients[group].view(-1, width) for group in route.groups])
            for sums in request.to_ids:
                summed = _summed(sums, summed)
            by_stack += _by_stack(summed, request)
        self._gradients = [
            link.send(summed, self._codings.gradients, ids.asked, ids.served)
            for link, summed, ids in zip(self._links, by_stack, self._ids.by_stack, strict=True)
        ]

    def apply_gradients(self, adjust: Adjust | None, clock: Clock) -> None:
        """Updates the tables with `adjust(gradient)`, or drops the gradients if it is None."""
        for link, arriving in zip(self._links, self._gradients, strict=True):
            gradients = link.receive(arriving, self._codings.gradients)
            clock.lap("exchange")
            if adjust:
                link.kernel.update(adjust(gradients))
                clock.lap("lookup")
        self._gradients = []

    def _as_groups(self, bags: Tensor, members: dict[str, list[int]], lengths: list[int]) -> Groups:
        groups = {}
        start = 0
        for (group, lookups), length in zip(members.items(), lengths, strict=True):
            groups[group] = bags[start : start + length * len(lookups)]
            start += length * len(lookups)
            if not self._routes.layout.lookups[lookups[0]].is_sequence:
                groups[group] = groups[group].unflatten(0, (length, len(lookups)))
        return groups


def _all_to_all(rows: Tensor, sent: list[int], received: list[int]) -> Arriving:
    arriving = rows.new_empty(sum(received), *rows.shape[1:])
    return Arriving(arriving, dist.all_to_all_single(arriving, rows, received, sent, async_op=True))


def _summed(sums: Sums, rows: Tensor) -> Tensor:
    if sums.offsets is None:
        return rows.index_select(0, sums.indices)
    if not len(sums.indices):  # CUDA can't launch a kernel on nothing
        return rows.new_zeros(len(sums.offsets) - 1, rows.shape[1])
    return embedding_bag(
        sums.indices,
        rows,
        sums.offsets,
        mode="sum",
        per_sample_weights=sums.weights,
        include_last_offset=True,
    )


def _asked(requests: Sequence[IdRequest]) -> list[list[int]]:
    return [counts for request in requests for counts in request.counts]


def _by_stack(rows: Tensor, request: IdRequest) -> Sequence[Tensor]:
    """Splits what has a row for each of the request's distinct ids."""
    return rows.split_with_sizes([sum(counts) for counts in request.counts])


def _joined(parts: list[Tensor]) -> Tensor:
    """`torch.cat` would copy even a single part."""
    return torch.cat(parts) if len(parts) > 1 else parts[0]

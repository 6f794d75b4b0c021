"""An *engine* runs work on many files in parallel. `on_ray` has the engine for a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeVar

from ctrdist.base.threads import ahead, prefetched

Item = TypeVar("Item")
Part = TypeVar("Part")
Result = TypeVar("Result")
THREADS = 4
"""Arrow and the compiled kernels release the GIL, so this many threads keep as many cores busy."""


class Engine(Protocol):
    def __call__(
        self,
        items: Sequence[Item],
        expand: Callable[[Item], Iterable[Part]],
        work: Callable[[Part], Result],
    ) -> Iterator[Result]:
        """Yields `work(part)` for each part of `expand(item)`, over all items, in any order."""


def in_process(
    items: Sequence[Item], expand: Callable[[Item], Iterable[Part]], work: Callable[[Part], Result]
) -> Iterator[Result]:
    """The local engine. One thread reads ahead, while the others compute and write."""
    parts = prefetched(part for item in items for part in expand(item))
    return ahead(work, parts, THREADS)

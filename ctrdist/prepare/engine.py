"""An *engine* runs work on many files in parallel. `on_ray` has the engine for a cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from ctrdist.base.threads import ahead, prefetched

Result = TypeVar("Result")
THREADS = 4
"""Arrow and the compiled kernels release the GIL, so this many threads keep as many cores busy."""


class Engine(Protocol):
    def __call__(
        self,
        items: Sequence[Any],
        expand: Callable[[Any], Iterable[Any]],
        work: Callable[[Any], Result],
    ) -> Iterator[Result]:
        """Yields `work(task)` for each task of `expand(item)`, over all items, in any order."""


def in_process(
    items: Sequence[Any], expand: Callable[[Any], Iterable[Any]], work: Callable[[Any], Result]
) -> Iterator[Result]:
    """The local engine. One thread reads ahead, while the others compute and write."""
    tasks = prefetched(task for item in items for task in expand(item))
    return ahead(work, tasks, THREADS)

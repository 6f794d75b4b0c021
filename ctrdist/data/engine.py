"""How work on many files is spread out. `on_ray` has the engine for a cluster."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

Result = TypeVar("Result")


class Engine(Protocol):
    def __call__(
        self,
        items: Sequence[Any],
        expand: Callable[[Any], Iterable[Any]],
        work: Callable[[Any], Result],
    ) -> Iterator[Result]:
        """The result of `work` on each thing that each item expands to, in any order."""


def in_process(
    items: Sequence[Any], expand: Callable[[Any], Iterable[Any]], work: Callable[[Any], Result]
) -> Iterator[Result]:
    return (work(thing) for item in items for thing in expand(item))


def one_ahead(work: Callable[[Any], Result], items: Iterable[Any]) -> Iterator[Result]:
    """Like `map`, but a thread works on the next item while this result is used."""
    with ThreadPoolExecutor(1) as thread:
        futures = (thread.submit(work, item) for item in items)
        for future, _ in itertools.pairwise(itertools.chain(futures, [None])):
            yield from [future.result()] if future else ()

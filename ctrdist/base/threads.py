"""Prefetching and background threads, so that waiting for storage overlaps with computing."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")
Item = TypeVar("Item")
REQUESTS = 16
"""How many requests to a store one task keeps in flight."""


def ahead(
    work: Callable[[Item], T], items: Iterable[Item], depth: int = 1, threads: int | None = None
) -> Generator[T, None, None]:
    """Like `map`, but threads work on the next `depth` items while a result is used."""
    pool = ThreadPoolExecutor(threads or depth)
    pending = collections.deque[Future[T]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def prefetched(items: Iterable[T], depth: int = 1) -> Iterator[T]:
    """Yields `items`, while a thread produces the next `depth` of them."""
    remaining = iter(items)
    end = object()
    made: Iterator[Any] = ahead(lambda _: next(remaining, end), itertools.count(), depth, threads=1)
    return itertools.takewhile(lambda item: item is not end, made)


def in_background(function: Callable[[], T]) -> Future[T]:
    """Runs `function` on a daemon thread, which doesn't hold up the process's exit."""

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    future: Future[T] = Future()
    threading.Thread(target=run, daemon=True).start()
    return future


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """A thread does `action` at this interval, and once more when the block ends."""

    def repeat() -> None:
        while not ended.wait(seconds):
            action()
        action()

    ended = threading.Event()
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()

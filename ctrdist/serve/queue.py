"""A bounded queue of requests, and the threads that score them."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

from ctrdist.serve.limits import Limits, Overloaded

Result = TypeVar("Result")


class Queue:
    """Requests wait in the event loop, which hands each to a thread once one is free.

    So when the loop falls behind, the threads pause, and leave it the cores and the GIL.
    """

    def __init__(self, threads: int, limits: Limits) -> None:
        # Requests run side by side, one to a core, so each keeps to one thread.
        self._pool = ThreadPoolExecutor(threads, "scoring", torch.set_num_threads, (1,))
        self._free_threads = asyncio.Semaphore(threads)
        self._limits = limits
        self._bytes = 0
        self._waiting = dict[object, float]()
        """When each waiting request came, oldest first."""

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, size: int) -> None:
        """Raises `Overloaded` unless a body of this size can be taken now."""
        now = time.monotonic()
        oldest_arrival = next(iter(self._waiting.values()), now)
        if (
            len(self._waiting) >= self._limits.queue_length
            or self._bytes + size > self._limits.queue_bytes
            or now - oldest_arrival > self._limits.queue_seconds / 2
        ):
            raise Overloaded("the queue is full")

    async def run(self, work: Callable[[bytes, threading.Event], Result], body: bytes) -> Result:
        """If this is cancelled, `work` is never begun, or else sees its event set."""
        self.check_room(len(body))
        self._bytes += len(body)
        abandoned = threading.Event()
        try:
            await self._take_thread()
            loop = asyncio.get_running_loop()
            result: asyncio.Future[Result] = loop.create_future()
            running = self._pool.submit(work, body, abandoned)
            running.add_done_callback(functools.partial(self._report, loop, result))
            return await result
        finally:
            abandoned.set()
            self._bytes -= len(body)

    def close(self) -> None:
        self._pool.shutdown()

    async def _take_thread(self) -> None:
        if not self._free_threads.locked():
            await self._free_threads.acquire()
            return
        ticket = object()
        self._waiting[ticket] = time.monotonic()
        try:
            async with asyncio.timeout(self._limits.queue_seconds):
                await self._free_threads.acquire()
        except TimeoutError:
            raise Overloaded("the request waited too long for its turn") from None
        finally:
            del self._waiting[ticket]

    def _report(
        self, loop: asyncio.AbstractEventLoop, result: asyncio.Future[Result], done: Future[Result]
    ) -> None:
        """Frees the thread and gives the result in one call to the loop, as each costs latency."""

        def finish() -> None:
            self._free_threads.release()
            if result.cancelled():
                return
            error = done.exception()
            if error:
                result.set_exception(error)
            else:
                result.set_result(done.result())

        with contextlib.suppress(RuntimeError):  # the server has ended, and its loop is closed
            loop.call_soon_threadsafe(finish)

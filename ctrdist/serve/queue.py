"""A bounded queue of requests, and the threads that score them."""

import asyncio
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from ctrdist.serve.limits import Limits, Overloaded

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(eq=False)
class Ticket(Generic[Item, Result]):
    item: Item
    is_tiny: bool
    result: asyncio.Future[Result]
    arrival: float = field(default_factory=time.monotonic)
    abandoned: threading.Event = field(default_factory=threading.Event)
    """Set once nobody waits for the result."""


class Queue(Generic[Item, Result]):
    """Requests wait in the event loop, which hands each to a thread once one is free.

    So when the loop falls behind, the threads pause, and leave it the cores and the GIL. Tiny
    requests go together: all that have come while the last of them were scored.
    """

    def __init__(
        self,
        threads: int,
        limits: Limits,
        work: Callable[[Sequence[Ticket[Item, Result]]], Sequence[Result]],
    ) -> None:
        # Requests run side by side, one to a core, so each keeps to one thread.
        self._pool = ThreadPoolExecutor(threads, "scoring", torch.set_num_threads, (1,))
        self._free_threads = threads
        self._limits = limits
        self._work = work
        self._bytes = 0
        self._waiting: list[Ticket[Item, Result]] = []
        """Oldest first."""
        self._is_scoring_tiny = False
        self._is_gathering = False

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, size: int) -> None:
        """Raises `Overloaded` unless a body of this size can be taken now."""
        longest_wait = time.monotonic() - self._waiting[0].arrival if self._waiting else 0
        if (
            len(self._waiting) >= self._limits.queue_length
            or self._bytes + size > self._limits.queue_bytes
            or longest_wait > self._limits.queue_seconds / 2
        ):
            raise Overloaded("the queue is full")

    async def run(self, item: Item, size: int, may_be_batched: bool) -> Result:
        """If this is cancelled, the work is never begun, or else sees its ticket abandoned."""
        self.check_room(size)
        loop = asyncio.get_running_loop()
        is_tiny = may_be_batched and size <= self._limits.tiny_bytes
        ticket: Ticket[Item, Result] = Ticket(item, is_tiny, loop.create_future())
        self._bytes += size
        self._waiting.append(ticket)
        if not self._is_gathering:
            self._gather(0)
        timer = loop.call_later(self._limits.queue_seconds, self._expire, ticket)
        try:
            return await ticket.result
        finally:
            ticket.abandoned.set()
            self._bytes -= size
            timer.cancel()
            if ticket.result.cancelled() and ticket in self._waiting:
                self._waiting.remove(ticket)

    def close(self) -> None:
        self._pool.shutdown()

    def _expire(self, ticket: Ticket[Item, Result]) -> None:
        if ticket in self._waiting and not ticket.result.done():
            self._waiting.remove(ticket)
            ticket.result.set_exception(Overloaded("the request waited too long for its turn"))

    def _gather(self, waited_before: int) -> None:
        """Starts work once a turn of the loop has brought no more requests. Nothing waits for a
        timer, so a lone request loses only microseconds."""
        waiting = len(self._waiting)
        self._is_gathering = waited_before < waiting < self._limits.batch_requests
        if self._is_gathering:
            asyncio.get_running_loop().call_soon(self._gather, waiting)
        else:
            self._start_work()

    def _start_work(self) -> None:
        while self._free_threads and (tickets := self._next_tickets()):
            self._waiting = [ticket for ticket in self._waiting if ticket not in tickets]
            self._free_threads -= 1
            self._is_scoring_tiny |= tickets[0].is_tiny
            running = self._pool.submit(self._work, tickets)
            running.add_done_callback(functools.partial(self._report, tickets))

    def _next_tickets(self) -> list[Ticket[Item, Result]]:
        """A second thread for tiny requests would only contend with the first for the GIL."""
        for ticket in self._waiting:
            if not ticket.is_tiny:
                return [ticket]
            if not self._is_scoring_tiny:
                tiny = [other for other in self._waiting if other.is_tiny]
                return tiny[: self._limits.batch_requests]
        return []

    def _report(self, tickets: list[Ticket[Item, Result]], done: Future[Sequence[Result]]) -> None:
        """Frees the thread and gives the results in one call to the loop, as each costs latency."""

        def finish() -> None:
            self._free_threads += 1
            self._is_scoring_tiny &= not tickets[0].is_tiny
            error = done.exception()
            for number, ticket in enumerate(tickets):
                if ticket.result.cancelled():
                    continue
                if error:
                    ticket.result.set_exception(error)
                else:
                    ticket.result.set_result(done.result()[number])
            if not self._is_gathering:
                self._gather(0)

        with contextlib.suppress(RuntimeError):  # the server has ended, and its loop is closed
            tickets[0].result.get_loop().call_soon_threadsafe(finish)

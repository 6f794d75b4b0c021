"""A bounded queue of requests, and the threads that score them."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from ctrdist.serve.limits import Limits, Overloaded

Result = TypeVar("Result")


@dataclass(eq=False)
class _Job(Generic[Result]):
    work: Callable[[bytes, threading.Event], Result]
    body: bytes
    abandoned: threading.Event = field(default_factory=threading.Event)


class Queue:
    """Call its methods from the event loop."""

    def __init__(self, threads: int, limits: Limits) -> None:
        # Requests run side by side, one to a core, so each keeps to one thread.
        self._pool = ThreadPoolExecutor(threads, "scoring", torch.set_num_threads, (1,))
        self._limits, self._lock, self._bytes = limits, threading.Lock(), 0
        self._waiting = dict[_Job, float]()
        """When each job came, oldest first. The threads take theirs out under the lock."""

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, size: int) -> None:
        """Raises `Overloaded` unless a body of this size can be taken now."""
        with self._lock:
            now = time.monotonic()
            behind = now - next(iter(self._waiting.values()), now)
        if (
            len(self._waiting) >= self._limits.queue_length
            or self._bytes + size > self._limits.queue_bytes
            or behind > self._limits.queue_seconds / 2
        ):
            raise Overloaded("the queue is full")

    async def run(self, work: Callable[[bytes, threading.Event], Result], body: bytes) -> Result:
        """If this is cancelled, `work` is never begun, or else sees its event set."""
        self.check_room(len(body))
        job = _Job(work, body)
        with self._lock:
            self._waiting[job] = time.monotonic()
        self._bytes += len(body)
        future = self._pool.submit(self._work_on, job)
        # A future that has begun can't be cancelled, so this ends only the wait for a thread.
        timer = asyncio.get_running_loop().call_later(self._limits.queue_seconds, future.cancel)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise Overloaded("the request waited too long for its turn") from None
        finally:
            timer.cancel()
            job.abandoned.set()
            with self._lock:
                self._waiting.pop(job, None)
                job.body = b""  # the pool holds a cancelled job until a thread gets to it
            self._bytes -= len(body)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _work_on(self, job: _Job[Result]) -> Result:
        with self._lock:
            self._waiting.pop(job, None)
            body = job.body
        return job.work(body, job.abandoned)

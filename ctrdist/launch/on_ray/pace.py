"""Keeps producers in other processes from running far ahead of their consumer."""

import asyncio
import collections

import ray

from ctrdist.launch.on_ray.nodes import on_this_node


class Pace:
    """The consumer makes this and sends it to the producers. Each stream of items has a number, and
    its items are numbered from 0. At most `lead` of a stream's items are made but not yet taken."""

    def __init__(self, lead: int) -> None:
        self._lead = lead
        counter = ray.remote(_TakenCounter).options(
            num_cpus=0,
            scheduling_strategy=on_this_node(),
            max_concurrency=2**20,  # waiting producers must never keep the consumer's call out
        )
        self._counter = counter.remote()

    def wait_for_turn(self, item: int, stream: int = 0) -> None:
        """A producer calls this before it makes an item."""
        if item >= self._lead:
            ray.get(self._counter.wait_until.remote(stream, item + 1 - self._lead))

    def take(self, stream: int = 0) -> None:
        """The consumer calls this for each item that it takes. It doesn't block."""
        self._counter.add_one.remote(stream)

    def close(self) -> None:
        ray.kill(self._counter)


class _TakenCounter:
    """An actor that counts the items taken from each stream."""

    def __init__(self) -> None:
        self._taken = collections.Counter[int]()
        self._changed = collections.defaultdict[int, asyncio.Condition](asyncio.Condition)

    async def add_one(self, stream: int) -> None:
        async with self._changed[stream]:
            self._taken[stream] += 1
            self._changed[stream].notify_all()

    async def wait_until(self, stream: int, count: int) -> None:
        async with self._changed[stream]:
            await self._changed[stream].wait_for(lambda: self._taken[stream] >= count)

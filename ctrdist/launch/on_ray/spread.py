"""The engine for a cluster: one stage cuts files into pieces, and a second processes them.

So even one huge file uses every core. The stages are plain Ray tasks, whose number follows the
cluster's size. Ray Data would fix a stage's concurrency at the start.
"""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ctrdist.base.process import reuse_freed_memory
from ctrdist.errors import JobError, RunError, StoreError
from ctrdist.launch.on_ray.nodes import live_nodes
from ctrdist.launch.on_ray.ray_internals import GENERATOR_BACKPRESSURE
from ctrdist.launch.restarts import Lost
from ctrdist.prepare.engine import Result

_RETRIES = {"max_retries": 3, "retry_exceptions": [StoreError]}
"""Retries after a lost process or a storage error. After them, the driver restarts the pass."""


def spread(
    items: Sequence[Any], expand: Callable[[Any], Iterable[Any]], work: Callable[[Any], Result]
) -> Iterator[Result]:
    # In the object store, the processes of a node share one copy of any vocabulary in `work`.
    shared_expand, shared_work = ray.put(expand), ray.put(work)
    waiting, cutting, working = collections.deque(items), dict[Any, str](), set[Any]()
    try:
        while waiting or cutting or working:
            cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in live_nodes()}
            total = sum(cpus.values())
            while waiting and total and len(cutting) < max(1, total // 2):
                node = _least_busy(cpus, collections.Counter(cutting.values()))
                there = NodeAffinitySchedulingStrategy(node, soft=True)
                task = _cut.options(scheduling_strategy=there)
                cutting[task.remote(shared_expand, waiting.popleft())] = node
            if not total and not working:  # a pending task makes the autoscaler add a node
                ray.get(_on_a_cpu.remote())
                continue
            # Queuing more tasks than CPUs keeps the CPUs busy, and makes the autoscaler add nodes.
            watched = [*working, *(cutting if len(working) < 2 * total else ())]
            for ready in ray.wait(watched, timeout=5, fetch_local=False)[0]:
                if ready in working:
                    working.remove(ready)
                    yield _result(ready)
                elif (piece := next(ready, None)) is not None:
                    working.add(_work.remote(shared_work, piece))
                else:
                    del cutting[ready]
                    _result(ready.completed())
    finally:
        for task in (*cutting, *working):
            ray.cancel(task)


def _least_busy(cpus: dict[str, float], tasks: collections.Counter[str]) -> str:
    return min(filter(cpus.get, cpus), key=lambda node: (tasks[node] + 1) / cpus[node])


# Reserves no CPU: it blocks on the second stage, and could otherwise hold the CPU that stage needs.
@ray.remote(num_cpus=0, **GENERATOR_BACKPRESSURE, **_RETRIES)
def _cut(expand: Callable[[Any], Iterable[Any]], item: Any) -> Iterator[Any]:
    reuse_freed_memory()
    for piece in expand(item):  # noqa: UP028, as Ray sends values, which `yield from` passes on
        yield piece


@ray.remote(num_cpus=1, **_RETRIES)
def _work(work: Callable[[Any], Result], piece: Any) -> Result:
    reuse_freed_memory()
    return work(piece)


@ray.remote(num_cpus=1)
def _on_a_cpu() -> None:
    pass


def _result(reference: Any) -> Any:
    """Raises our own errors without the pages of traceback that Ray wraps them in."""
    try:
        return ray.get(reference)
    except ray.exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, ray.exceptions.RayError):
            raise Lost(f"a data worker was lost ({str(cause).strip()[:300]})") from None
        if isinstance(cause, JobError | RunError | OSError):
            raise cause from None
        raise

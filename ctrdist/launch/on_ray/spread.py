"""The engine for a cluster: one stage cuts files into pieces, and a second processes them.

So even one huge file uses every core. The stages are plain Ray tasks, whose number follows the
cluster's size. Ray Data would fix a stage's concurrency at the start.
"""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import ray

from ctrdist.base.process import reuse_freed_memory
from ctrdist.errors import JobError, RunError, StoreError
from ctrdist.launch.on_ray.nodes import Node, live_nodes, preferably_on
from ctrdist.launch.on_ray.pace import Pace
from ctrdist.launch.restarts import Lost
from ctrdist.prepare.engine import Result

_RETRIES = {"max_retries": 3, "retry_exceptions": [StoreError]}
"""Retries after a lost process or a storage error. After them, the driver restarts the pass."""
_PIECES_AHEAD = 2
"""A task of the first stage pauses once so many of its pieces are waiting."""


class _Cutter(NamedTuple):
    """A task of the first stage."""

    item_number: int
    node_id: str


def spread(
    items: Sequence[Any], expand: Callable[[Any], Iterable[Any]], work: Callable[[Any], Result]
) -> Iterator[Result]:
    # In the object store, the processes of a node share one copy of any vocabulary in `work`.
    shared_expand = ray.put(expand)
    shared_work = ray.put(work)
    pace = Pace(_PIECES_AHEAD)
    waiting = collections.deque(enumerate(items))
    cutting: dict[ray.ObjectRefGenerator, _Cutter] = {}
    working: set[ray.ObjectRef] = set()
    try:
        while waiting or cutting or working:
            nodes = [node for node in live_nodes() if node.cpus]
            cpus = sum(node.cpus for node in nodes)
            if not nodes and not working:  # a pending task makes the autoscaler add a node
                ray.get(_on_a_cpu.remote())
                continue
            while waiting and nodes and len(cutting) < max(1, cpus // 2):
                number, item = waiting.popleft()
                node = _least_busy(nodes, cutting.values())
                cut = _cut.options(scheduling_strategy=preferably_on(node.id))
                cutting[cut.remote(shared_expand, item, number, pace)] = _Cutter(number, node.id)
            watched = list(working)
            # Queuing more tasks than CPUs keeps the CPUs busy, and makes the autoscaler add nodes.
            if len(working) < 2 * cpus:
                watched += cutting
            ready, _ = ray.wait(watched, timeout=5, fetch_local=False)
            for task in ready:
                if task in working:
                    working.remove(task)
                    yield _result(task)
                    continue
                piece = next(task, None)
                if piece is None:
                    del cutting[task]
                    _result(task.completed())
                else:
                    pace.take(cutting[task].item_number)
                    working.add(_work.remote(shared_work, piece))
    finally:
        for task in (*cutting, *working):
            ray.cancel(task)
        pace.close()


def _least_busy(nodes: list[Node], cutters: Iterable[_Cutter]) -> Node:
    tasks_on = collections.Counter(cutter.node_id for cutter in cutters)
    return min(nodes, key=lambda node: (tasks_on[node.id] + 1) / node.cpus)


# Reserves no CPU: it blocks on the second stage, and could otherwise hold the CPU that stage needs.
@ray.remote(num_cpus=0, **_RETRIES)
def _cut(
    expand: Callable[[Any], Iterable[Any]], item: Any, item_number: int, pace: Pace
) -> Iterator[Any]:
    reuse_freed_memory()
    for number, piece in enumerate(expand(item)):
        yield piece
        pace.wait_for_turn(number + 1, stream=item_number)


@ray.remote(num_cpus=1, **_RETRIES)
def _work(work: Callable[[Any], Result], piece: Any) -> Result:
    reuse_freed_memory()
    return work(piece)


@ray.remote(num_cpus=1)
def _on_a_cpu() -> None:
    """Returns once the cluster has a CPU."""


def _result(task: ray.ObjectRef) -> Any:
    with own_errors():
        return ray.get(task)


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raises our own errors without the pages of traceback that Ray wraps them in."""
    try:
        yield
    except ray.exceptions.RayError as error:
        cause: BaseException = error
        while isinstance(cause, ray.exceptions.RayTaskError):
            cause = cause.cause
        if isinstance(cause, ray.exceptions.UserCodeException) and cause.__cause__:  # Ray Data's
            cause = cause.__cause__
        if isinstance(cause, ray.exceptions.RayError):
            raise Lost(f"a data worker was lost ({str(cause).strip()[:300]})") from None
        if isinstance(cause, JobError | RunError | OSError):
            raise cause from None
        raise

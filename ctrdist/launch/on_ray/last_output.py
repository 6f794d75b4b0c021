"""What a worker printed before it died. It is in Ray's log folder on the worker's node, and an
embedded cluster deletes that folder. A task reads it there, so this must not import torch."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import ray

from ctrdist.launch.on_ray.nodes import live_nodes, on_node

_ANSWER_SECONDS = 20
_TAIL_BYTES = 2**16
_SHOWN_LINES = 60
_LINE_LENGTH = 300
_SHOWN_FRAMES = 10
_NOISE = re.compile(r":\w+:|\[.*\] logging\.cc:\d+: |Extension modules: |$")
"""Ray's marks and its second copy of a crash, Python's list of modules, and empty lines."""
_FRAME = re.compile(r' +File ".*", line \d+ in | +@ +0x|frame #\d+: ')
"""Of the stacks that Python, Ray and torch print on a crash, the innermost frame first."""


def register(attempt: str, rank: int) -> None:
    """Notes on this node that this process is `rank`, as Ray names logs by its own ids."""
    _note(attempt, rank).write_text(ray.get_runtime_context().get_worker_id())


def last_output(attempt: str, ranks: Sequence[int]) -> str:
    """Of one of these ranks. Empty if they printed nothing, or if their nodes are gone."""
    reads = [
        _read_on_node.options(scheduling_strategy=on_node(node.id)).remote(attempt, ranks)
        for node in live_nodes()
    ]
    answered, late = ray.wait(reads, num_returns=len(reads), timeout=_ANSWER_SECONDS)
    for read in late:
        ray.cancel(read)
    for read in answered:
        with contextlib.suppress(ray.exceptions.RayError):
            if output := ray.get(read):
                return str(output)
    return ""


@ray.remote(num_cpus=0, max_retries=0)
def _read_on_node(attempt: str, ranks: Sequence[int]) -> str:
    for rank in ranks:
        note = _note(attempt, rank)
        if not note.exists():
            continue
        lines = []
        for suffix in ("out", "err"):  # NCCL warns on stdout
            for log in note.parent.glob(f"worker-{note.read_text()}-*.{suffix}"):
                lines += last_lines(log)
        if lines:
            return "\n  ".join([f"The last output of rank {rank}:", *lines])
    return ""


def last_lines(log: Path) -> list[str]:
    """Stacks are cut short, as the cause of a crash comes before them."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read().decode(errors="replace")
    lines = (line for line in tail.splitlines() if not _NOISE.match(line))
    shown: list[str] = []
    for is_stack, group in itertools.groupby(lines, lambda line: bool(_FRAME.match(line))):
        shown += itertools.islice(group, _SHOWN_FRAMES if is_stack else None)
    return [line[:_LINE_LENGTH] for line in shown[-_SHOWN_LINES:]]


def _note(attempt: str, rank: int) -> Path:
    context = ray.get_runtime_context()
    logs = Path(context.get_temp_dir(), context.get_session_name(), "logs")
    return logs / f"ctrdist-{attempt}-rank-{rank}"

"""A fence makes this process ask before each write below a folder whether it may still write."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple


class Fenced(PermissionError):
    """The folder is no longer this process's to change."""


class Fence(NamedTuple):
    folder: str
    check: Callable[[], None]
    """Raises `Fenced`, or another OSError if it can't tell."""


_standing: list[Fence] = []


@contextlib.contextmanager
def fenced(fences: Iterable[Fence]) -> Iterator[None]:
    """Inside the block, the fences hold for every thread."""
    with contextlib.ExitStack() as stack:
        for fence in fences:
            _standing.append(fence)
            stack.callback(_standing.remove, fence)
        yield


def fences_around(uri: str) -> list[Fence]:
    """The fences that hold for this file or folder. Another process can put them up too."""
    return [fence for fence in _standing.copy() if f"{uri}/".startswith(f"{fence.folder}/")]


def check_fences(uri: str) -> None:
    for fence in fences_around(uri):
        fence.check()

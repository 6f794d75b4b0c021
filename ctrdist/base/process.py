"""Process-wide state. Library calls change it only temporarily, and then restore it."""

import contextlib
import ctypes
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType

# The options of `mallopt`, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3


def reuse_freed_memory() -> None:
    """By default glibc returns each step's buffers to the kernel, which then has to clear fresh
    pages for the next step. That takes a quarter of a step on CPU.

    This can't be undone, so it is only for ctrdist's own processes.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, 2**30)
    libc.mallopt(_TOP_PAD, 2**26)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)


@contextlib.contextmanager
def collector_paused(freeze: bool = False) -> Iterator[None]:
    """For large imports, where the garbage collector would take a quarter of the time.

    With `freeze`, it never visits the existing objects again: for ctrdist's own processes.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def attribute(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def import_path(folders: Iterable[str] = ()) -> Iterator[None]:
    """Adds these folders to `sys.path`, and afterwards drops whatever was added to it."""
    before = list(sys.path)
    sys.path += [folder for folder in folders if folder not in before]
    try:
        yield
    finally:
        sys.path[:] = before


@contextlib.contextmanager
def stop_handler(handler: Callable[[int, FrameType | None], None] | None = None) -> Iterator[None]:
    """Handles SIGINT and SIGTERM inside the block, and then restores the earlier handlers.

    Without a `handler`, it only restores them.
    """
    if threading.current_thread() is not threading.main_thread():  # the only one that has signals
        yield
        return
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    if handler:
        for number in before:
            signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in before.items():
            if previous is not None:  # None stands for a handler that was set outside Python
                signal.signal(number, previous)

"""One `train` at a time in a run folder."""

import contextlib
import fcntl
import os
import re
import socket
from collections.abc import Iterator

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.errors import JobError
from ctrdist.launch.lease import in_use, leased, not_a_lock
from ctrdist.stored.run_folder import RunFolder


@contextlib.contextmanager
def locked(run_dir: str, log: Logger) -> Iterator[None]:
    holder = f"process {os.getpid()} on {socket.gethostname()}"
    if storage.is_local(run_dir):
        lock = _file_lock(run_dir, holder)
    else:
        lock = leased(run_dir, holder, log)
    with lock:
        yield


@contextlib.contextmanager
def _file_lock(run_dir: str, holder: str) -> Iterator[None]:
    """A local `flock`, which the kernel releases however the process ends."""
    path = RunFolder(run_dir).lock
    try:
        os.makedirs(run_dir, exist_ok=True)
        file = open(path, "a+")  # noqa: SIM115
    except OSError as error:
        raise JobError(f"run_dir: can't write to {run_dir}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(run_dir, storage.read(path).decode()) from None
        content = storage.read(path).strip()
        if content and not re.match(rb"process \d+ ", content):
            raise not_a_lock(run_dir)
        file.truncate(0)
        print(holder, end="", file=file, flush=True)
        yield

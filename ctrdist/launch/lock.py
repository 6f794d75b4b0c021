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
    with _file_lock(run_dir, holder) if storage.is_local(run_dir) else leased(run_dir, holder, log):
        yield


@contextlib.contextmanager
def _file_lock(run_dir: str, holder: str) -> Iterator[None]:
    """A local `flock`, which the kernel releases however the process ends."""
    try:
        os.makedirs(run_dir, exist_ok=True)
        file = open(RunFolder(run_dir).lock, "a+")  # noqa: SIM115
    except OSError as error:
        raise JobError(f"run_dir: can't write to {run_dir}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(run_dir, storage.read(RunFolder(run_dir).lock).decode()) from None
        if not re.match(rb"$|process \d+ ", storage.read(RunFolder(run_dir).lock)):
            raise not_a_lock(run_dir)
        file.truncate(0)
        print(holder, end="", file=file, flush=True)
        yield

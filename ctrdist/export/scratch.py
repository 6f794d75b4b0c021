"""The temporary folders that exports build in. Each export removes those of dead ones.

A live export holds an `flock` in its folder, which the kernel releases however the process ends.
"""

import contextlib
import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

_NAME = re.compile(r"\.export-[0-9a-f]{32}")


@contextlib.contextmanager
def scratch_folder(parent: str) -> Iterator[str]:
    os.makedirs(parent, exist_ok=True)
    while True:
        folder = Path(parent, f".export-{uuid.uuid4().hex}")
        folder.mkdir(mode=0o700)
        # Until it is locked, another export may take the folder for a dead one's and remove it.
        try:
            lock = (folder / "lock").open("w")
        except FileNotFoundError:
            continue
        try:
            with contextlib.suppress(OSError):  # where there are no locks, nothing is cleaned up
                fcntl.flock(lock, fcntl.LOCK_EX)
            still_exists = os.fstat(lock.fileno()).st_nlink > 0
            if still_exists:
                yield str(folder)
                return
        finally:
            lock.close()
            shutil.rmtree(folder, ignore_errors=True)


def remove_dead(parent: str) -> None:
    """Passes over whatever it may not list, lock or delete, such as another user's folder."""
    try:
        folders = [path for path in Path(parent).iterdir() if _NAME.fullmatch(path.name)]
    except OSError:
        return
    for folder in folders:
        if folder.is_symlink():
            continue
        with contextlib.suppress(OSError):
            with (folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
            folder.rmdir()  # on NFS, a folder stays for as long as one of its files is open

"""A run folder's lock in an object store. Its holder keeps rewriting it, so clocks need not agree.

A holder that stalls, or is cut off from the store, may lose the lease without knowing. So each of
the run's processes looks at the lock before it writes, and a run that takes a lease over waits
until what the old holder last saw there is out of date.
"""

import contextlib
import json
import time
import uuid
from collections.abc import Iterator

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.base.threads import repeating
from ctrdist.errors import JobError, RunError
from ctrdist.stored.run_folder import RunFolder

LEASE_SECONDS = 20.0
"""A lock that is not renewed for this long belongs to a dead run. It exceeds the longest pause
between two tries of a request, so that a live holder is the first to write after an outage."""
_RENEWALS = 8
"""How often the holder rewrites the lock in `LEASE_SECONDS`."""
_POLLS = 40
"""How often a waiting run looks at the lock in `LEASE_SECONDS`."""
_TRUSTED_SHARE = 0.1
"""The share of `LEASE_SECONDS` for which a look at the lock counts."""
_HANDOVER_SHARE = 0.25
"""The share that a new holder waits before its first write, after a dead run."""
_SETTLING_SHARE = 0.05
"""The share that it waits otherwise."""


class Claim:
    """Says whether the lock still has a run's token. Workers get a copy."""

    def __init__(self, run_dir: str, holder: str) -> None:
        self.run_dir = run_dir
        self.uri = RunFolder(run_dir).lock
        self._holder = holder
        self._token = uuid.uuid4().hex
        self._trusted_seconds = LEASE_SECONDS * _TRUSTED_SHARE
        self._seen_at = 0.0
        self.loss: str | None = None
        """The message, once the lease is known to be lost."""

    def check(self) -> None:
        # The wall clock, because the monotonic one stands still while a machine is suspended.
        is_recent = 0 <= time.time() - self._seen_at < self._trusted_seconds
        if self.loss or not is_recent:
            self._confirmed_version()

    def write_over(self, old: storage.Version | None) -> None:
        record = {"holder": self._holder, "token": self._token, "time": time.time()}
        storage.replace_version(self.uri, old, json.dumps(record).encode())

    def renew(self) -> None:
        with contextlib.suppress(OSError):  # the next write below the folder reports it
            self.write_over(self._confirmed_version())

    def release(self) -> None:
        with contextlib.suppress(OSError):  # a lock that stays runs out
            storage.remove_version(self.uri, self._confirmed_version())

    def is_in(self, version: storage.Version) -> bool:
        return self._token.encode() in version.content

    def _confirmed_version(self) -> storage.Version:
        """The lock as it is now. Raises `Fenced` unless it is still this run's."""
        if self.loss:
            raise storage.Fenced(self.loss)
        asked_at = time.time()
        version = storage.read_version(self.uri)
        if version and self.is_in(version):
            self._seen_at = asked_at
            return version
        holder = _holder_of(version) if version else None
        cause = f"{holder} has taken it over" if holder else "its lock was removed"
        self.loss = (
            f"this run has lost its lease on {self.run_dir}: {cause}. That happens to a run "
            f"that stalls or can't reach the store for {LEASE_SECONDS:g} s. It has stopped "
            "writing there; once no other run uses the folder, the same command resumes"
        )
        raise storage.Fenced(self.loss)


def in_use(run_dir: str, holder: str) -> JobError:
    return JobError(f"{run_dir} is in use by {holder}; stop that run, or name another run_dir")


def not_a_lock(run_dir: str) -> JobError:
    return JobError(f"run_dir: a run would replace {RunFolder(run_dir).lock}; name another folder")


@contextlib.contextmanager
def leased(run_dir: str, holder: str, log: Logger) -> Iterator[None]:
    """Once the lease is lost, writes below `run_dir` fail, and the block ends with a `RunError`."""
    claim = Claim(run_dir, holder)
    _acquire(claim, log)
    try:
        with (
            repeating(claim.renew, LEASE_SECONDS / _RENEWALS),
            storage.fenced([storage.Fence(run_dir, claim.check)]),
        ):
            yield
    except Exception:
        if not claim.loss:  # otherwise the loss is the cause, whatever a worker has made of it
            raise
    finally:
        claim.release()
    if claim.loss:
        raise RunError(claim.loss)


def _acquire(claim: Claim, log: Logger) -> None:
    dead = _dead_lock(claim, log)
    claim.write_over(dead)
    # In a store without conditional writes, the later of two runs that start together wins.
    time.sleep(LEASE_SECONDS * (_HANDOVER_SHARE if dead else _SETTLING_SHARE))
    version = storage.read_version(claim.uri)
    if not (version and claim.is_in(version)):
        winner = _holder_of(version) if version else None
        raise in_use(claim.run_dir, winner or "another run")


def _dead_lock(claim: Claim, log: Logger) -> storage.Version | None:
    """The lock of a dead run, or None once there is no lock. Refuses that of a live run."""
    first = storage.read_version(claim.uri)
    if not first:
        return None
    holder = _holder_of(first)
    if not holder:
        raise not_a_lock(claim.run_dir)
    log(f"Waiting up to {LEASE_SECONDS:g} s to see whether {holder} is still running.")
    for _ in range(_POLLS):  # counted, not timed: during an outage, no holder can renew
        time.sleep(LEASE_SECONDS / _POLLS)
        version = storage.read_version(claim.uri)
        if not version:
            return None
        if version != first:
            raise in_use(claim.run_dir, _holder_of(version) or holder)
    return first


def _holder_of(version: storage.Version) -> str | None:
    """None if the file is no lock."""
    try:
        return str(json.loads(version.content)["holder"])
    except (ValueError, KeyError, TypeError):
        return None

"""Metrics and checkpoints are passed on to Ray Train, for its dashboard and its callbacks."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import ray.train
from ray.train.collective import broadcast_from_rank_zero

from ctrdist import storage
from ctrdist.base.threads import in_background
from ctrdist.config.load import flatten
from ctrdist.errors import Stopped
from ctrdist.train.status import Status

_POLL_SECONDS = 1
_PROGRESS_SECONDS = 10


@contextlib.contextmanager
def reporting(status: Status, ray_folder: str) -> Iterator[None]:
    """Reports from a thread, because a report waits for all ranks and for Ray's controller.

    A new validation or checkpoint is reported within a second, and the loss every 10 s.
    """
    ended = threading.Event()
    if ray.train.get_context().get_world_rank() == 0:
        thread = in_background(lambda: _report(status, ended, ray_folder))
    else:
        thread = in_background(_accompany)
    try:
        yield
    except Stopped:
        ended.set()
        thread.result()
        raise
    ended.set()  # skipped after a failure, as a last report could wait for a dead rank
    thread.result()


def _report(status: Status, ended: threading.Event, ray_folder: str) -> None:
    reported: dict[str, Any] = {}
    reported_at = time.monotonic()
    is_last = False
    while not is_last:
        is_last = ended.wait(_POLL_SECONDS)
        facts = dict(status.facts)
        saved = facts.get("checkpoint") != reported.get("checkpoint")
        validated = facts.get("validations") != reported.get("validations")
        overdue = time.monotonic() - reported_at > _PROGRESS_SECONDS
        if not (saved or validated or overdue or is_last):
            continue
        broadcast_from_rank_zero(is_last)
        metrics = flatten(facts.get("metrics", {})) | {"checkpoint": facts.get("checkpoint")}
        checkpoint = _pointer(facts["checkpoint"], ray_folder) if saved else None
        ray.train.report(
            metrics, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD
        )
        reported = facts
        reported_at = time.monotonic()


def _accompany() -> None:
    """Every rank must report as often as rank 0 does."""
    is_last = False
    while not is_last:
        is_last = broadcast_from_rank_zero(None)
        ray.train.report({})


def _pointer(uri: str, ray_folder: str) -> "ray.train.Checkpoint":
    """Ray takes only checkpoints in its own folder, so it gets a file that names ours."""
    folder = f"{ray_folder}/{uri.rpartition('/')[2]}"
    storage.write_json(f"{folder}/checkpoint.json", {"uri": uri}, durable=False)
    return ray.train.Checkpoint.from_directory(folder)

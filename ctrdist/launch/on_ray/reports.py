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
from ctrdist.launch.on_ray.ray_internals import experiment_folder
from ctrdist.train.status import Status

_POLL_SECONDS, _PROGRESS_SECONDS = 1, 10


@contextlib.contextmanager
def reporting(status: Status) -> Iterator[None]:
    """Reports from a thread, because a report waits for all ranks and for Ray's controller.

    A new validation or checkpoint is reported within a second, and the loss every 10 s.
    """
    ended = threading.Event()
    first = ray.train.get_context().get_world_rank() == 0
    thread = in_background(lambda: _report(status, ended) if first else _accompany())
    try:
        yield
    except Stopped:
        ended.set()
        thread.result()
        raise
    ended.set()  # skipped after a failure, as a last report could wait for a dead rank
    thread.result()


def _report(status: Status, ended: threading.Event) -> None:
    reported: dict[str, Any] = {}
    since, last = time.monotonic(), False
    while not last:
        last, facts = ended.wait(_POLL_SECONDS), dict(status.facts)
        new = {key for key in ("checkpoint", "validations") if facts.get(key) != reported.get(key)}
        if not (new or last or time.monotonic() - since > _PROGRESS_SECONDS):
            continue
        broadcast_from_rank_zero(last)
        metrics = flatten(facts.get("metrics", {})) | {"checkpoint": facts.get("checkpoint")}
        checkpoint = _pointer(facts["checkpoint"]) if "checkpoint" in new else None
        ray.train.report(
            metrics, checkpoint, checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD
        )
        reported, since = facts, time.monotonic()


def _accompany() -> None:
    """Every rank must report as often as rank 0 does."""
    last = False
    while not last:
        last = broadcast_from_rank_zero(None)
        ray.train.report({})


def _pointer(uri: str) -> "ray.train.Checkpoint":
    """Ray takes only checkpoints in its own folder, so it gets a file that names ours."""
    folder = f"{experiment_folder()}/{uri.rpartition('/')[2]}"
    storage.write_json(f"{folder}/checkpoint.json", {"uri": uri}, durable=False)
    return ray.train.Checkpoint.from_directory(folder)

"""What a run has logged in `metrics.jsonl` and `updates.json`."""

import contextlib
import json
from typing import Any

from ctrdist import storage
from ctrdist.stored.formats import CHAIN
from ctrdist.stored.run_folder import RunFolder


def read_lines(run_dir: str) -> list[dict[str, Any]]:
    """The logged records. A last line that a crash cut short has no newline, and is dropped."""
    with contextlib.suppress(FileNotFoundError):
        *lines, _ = storage.read(RunFolder(run_dir).log).split(b"\n")
        return [json.loads(line) for line in lines]
    return []


def read_updates(run_dir: str) -> list[dict[str, Any]]:
    """A record of each run in the chain that ends with this one. Empty unless it is an update."""
    if not (stored := CHAIN.read(RunFolder(run_dir).updates)):
        return []
    return list(stored["runs"])

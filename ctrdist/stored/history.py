"""What a run has logged in `metrics.jsonl`, as plain JSON."""

import json
from typing import Any

from ctrdist import storage
from ctrdist.stored.run_folder import RunFolder


def read_lines(run_dir: str) -> list[dict[str, Any]]:
    """The logged records. A last line that a crash cut short has no newline, and is dropped."""
    try:
        content = storage.read(RunFolder(run_dir).log)
    except FileNotFoundError:
        return []
    *whole_lines, _ = content.split(b"\n")
    return [json.loads(line) for line in whole_lines]

"""What a run has logged in `metrics.jsonl` and `updates.json`, as plain JSON."""

import json
from typing import Any

from ctrdist import storage
from ctrdist.stored.chain import read_chain
from ctrdist.stored.run_folder import RunFolder


def read_lines(run_dir: str) -> list[dict[str, Any]]:
    """The logged records. A last line that a crash cut short has no newline, and is dropped."""
    try:
        content = storage.read(RunFolder(run_dir).log)
    except FileNotFoundError:
        return []
    *whole_lines, _ = content.split(b"\n")
    return [json.loads(line) for line in whole_lines]


def read_updates(run_dir: str) -> list[dict[str, Any]]:
    """`read_chain`'s records, with the keys that the file has."""
    return [record.model_dump(mode="json", exclude_unset=True) for record in read_chain(run_dir)]

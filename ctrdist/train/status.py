"""Rank 0 and the process that started the run communicate through files in the run folder.

`status.json` holds the progress and messages. A file named `stop` asks the run to save and stop.
"""

import contextlib
import time
from typing import Any

from tqdm import tqdm

from ctrdist import storage
from ctrdist.base.console import Logger, progress_bar
from ctrdist.base.threads import repeating
from ctrdist.stored.run_folder import RunFolder

_BAR = "{percentage:3.0f}%|{bar:20}| step {n:,}/{total:,} [{elapsed}<{remaining}{postfix}]"


def poll_seconds(run_dir: str) -> float:
    return 0.2 if storage.is_local(run_dir) else 1


def ask_to_stop(run_dir: str) -> None:
    storage.write(RunFolder(run_dir).stop, b"", durable=False)


def clear(run_dir: str) -> None:
    folder = RunFolder(run_dir)
    for uri in (folder.stop, folder.status, folder.hung):
        storage.remove(uri)


class Status:
    """Rank 0's side. A thread writes `status.json`, so that no step waits for storage."""

    def __init__(self, run_dir: str) -> None:
        self.run_dir = run_dir
        self.stop_asked = False
        self.facts: dict[str, Any] = {"started": time.time(), "notes": []}
        self._written: dict[str, Any] = {}

    def log(self, text: str) -> None:
        self.facts["notes"] = [*self.facts["notes"], text]

    def published(self) -> contextlib.AbstractContextManager[None]:
        return repeating(self._publish, poll_seconds(self.run_dir))

    def _publish(self) -> None:
        try:
            if (facts := dict(self.facts)) != self._written:
                storage.write_json(RunFolder(self.run_dir).status, facts, durable=False)
                self._written = facts
            if storage.exists(RunFolder(self.run_dir).stop):
                self.stop_asked = True
        except storage.Fenced:  # stopping starts a save, which ends all ranks with this cause
            self.stop_asked = True
        except OSError:  # if the store stays down, the next save reports it
            pass


class Display:
    """The launcher's side: prints the messages, and a progress bar with rows/s and the loss."""

    def __init__(self, run_dir: str, log: Logger, bar: bool = True) -> None:
        self.run_dir = run_dir
        self._log = log
        self._wants_bar = bar
        self.facts: dict[str, Any] = {}
        self._bar: tqdm | None = None

    def refresh(self) -> None:
        with contextlib.suppress(OSError):
            if facts := storage.read_json(RunFolder(self.run_dir).status):
                self.show(facts)

    def show(self, facts: dict[str, Any]) -> None:
        same_start = facts["started"] == self.facts.get("started")
        shown = len(self.facts["notes"]) if same_start else 0
        for note in facts["notes"][shown:]:
            self._log(note)
        self.facts = facts
        if self._wants_bar and "step" in facts:
            self._bar = self._bar or progress_bar(
                initial=facts["step"], total=facts["steps"], bar_format=_BAR
            )
            self._bar.set_postfix_str(facts.get("summary", ""), refresh=False)
            self._bar.update(facts["step"] - self._bar.n)

    def close(self) -> None:
        if self._bar:
            self._bar.close()

"""How rank 0 and whoever started the run talk: through small files in the run folder.

`status.json` holds the progress and any notes, and a file named `stop` asks for a save and an end.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from ctrdist import storage


def poll_seconds(run_dir: str) -> float:
    return 0.2 if storage.is_local(run_dir) else 1


def ask_to_stop(run_dir: str) -> None:
    storage.write(f"{run_dir}/stop", b"", durable=False)


def clear(run_dir: str) -> None:
    for name in ("stop", "status.json", "hung"):
        storage.remove(f"{run_dir}/{name}")


class Status:
    """Rank 0's end. A thread does the writing, so that no step waits for storage."""

    def __init__(self, run_dir: str) -> None:
        self.run_dir, self.stop_asked = run_dir, False
        self.facts: dict[str, Any] = {"started": time.time(), "notes": []}

    def tell(self, text: str) -> None:
        self.facts["notes"] = [*self.facts["notes"], text]

    @contextlib.contextmanager
    def published(self) -> Iterator[None]:
        def publish() -> None:
            written, ended = None, False
            while not ended:
                ended = closed.wait(poll_seconds(self.run_dir))
                with contextlib.suppress(OSError):  # a save reports storage that stays away
                    if (facts := dict(self.facts)) != written:
                        storage.write_json(f"{self.run_dir}/status.json", facts, durable=False)
                    written, self.stop_asked = facts, storage.exists(f"{self.run_dir}/stop")

        closed = threading.Event()
        (thread := threading.Thread(target=publish, daemon=True)).start()
        try:
            yield
        finally:
            closed.set()
            thread.join()


class Display:
    """The other end: shows the notes, and a progress bar with rows/s and the loss."""

    def __init__(self, run_dir: str, tell: Callable[[str], None], bar: bool = True) -> None:
        self.run_dir, self._tell, self._wants_bar = run_dir, tell, bar
        self.facts: dict[str, Any] = {}
        self._bar: tqdm | None = None

    def refresh(self) -> None:
        facts = None
        with contextlib.suppress(OSError):
            facts = storage.read_json(f"{self.run_dir}/status.json")
        if not facts:
            return
        same_start = facts["started"] == self.facts.get("started")
        for note in facts["notes"][len(self.facts["notes"]) if same_start else 0 :]:
            self._tell(note)
        self.facts = facts
        if self._wants_bar and "step" in facts:
            self._bar = self._bar or _progress_bar(facts["step"], facts["steps"])
            self._bar.set_postfix_str(facts.get("summary", ""), refresh=False)
            self._bar.update(facts["step"] - self._bar.n)

    def close(self) -> None:
        self.refresh()
        if self._bar:
            self._bar.close()


def _progress_bar(step: int, steps: int) -> tqdm:
    layout = "{percentage:3.0f}%|{bar:20}| step {n:,}/{total:,} [{elapsed}<{remaining}{postfix}]"
    bar = tqdm(initial=step, total=steps, bar_format=layout, miniters=1)
    bar.mininterval = 0.2 if bar.fp.isatty() else 10
    return bar

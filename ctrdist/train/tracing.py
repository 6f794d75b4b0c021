"""The profiler trace that `log.trace_steps` asks for."""

import tempfile

import torch

from ctrdist import storage
from ctrdist.stored.run_folder import RunFolder
from ctrdist.train.callback import Stepped


class Tracing:
    """A `Callback`, for rank 0 alone. It takes part in no collective."""

    def __init__(self, folder: RunFolder, first: int, last: int, steps_done: int) -> None:
        self._folder = folder
        self._starts_after = range(first - 1, last)
        self._profiler: torch.profiler.profile | None = None
        self._start_if_due(steps_done)

    def after_step(self, stepped: Stepped) -> None:
        steps_done = stepped.progress.step
        if self._profiler and (stepped.is_last or steps_done not in self._starts_after):
            self._write(self._profiler)
            self._profiler = None
        elif not (self._profiler or stepped.is_last):
            self._start_if_due(steps_done)

    def _start_if_due(self, steps_done: int) -> None:
        if steps_done in self._starts_after:
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def _write(self, profiler: torch.profiler.profile) -> None:
        profiler.stop()
        with tempfile.TemporaryDirectory() as scratch:
            profiler.export_chrome_trace(RunFolder(scratch).trace)
            storage.copy(scratch, self._folder.uri)

"""When a run saves or stops, and the callback that saves."""

import math
import time
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from ctrdist.base.clock import Clock
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.save import Saver
from ctrdist.config.job import Job
from ctrdist.train.callback import Stepped
from ctrdist.train.status import Status


class Due(NamedTuple):
    saves: bool
    stops: bool


class SaveSchedule:
    """Rank 0 decides for all ranks, from its clock and the `stop` file.

    It broadcasts the decision asynchronously over gloo, so the GPU never blocks on it. The decision
    takes effect one step later.
    """

    def __init__(self, job: Job, status: Status) -> None:
        self._settings = job.checkpoint
        self._status = status
        timeout = timedelta(seconds=job.resources.timeout_seconds + 60)
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._decision = torch.zeros(len(Due._fields))
        self._broadcast: dist.Work | None = None
        self._saved_at = time.monotonic()

    def after_step(self, progress: Progress, is_last: bool) -> Due:
        if self._broadcast:
            self._broadcast.wait()
        decided = Due(*map(bool, self._decision.tolist()))
        every_steps = self._settings.every_steps
        is_regular = every_steps is not None and progress.step % every_steps == 0
        is_best = progress.step == progress.best_step
        saves = decided.saves or decided.stops or is_regular or is_best or is_last
        if saves:
            self._saved_at = time.monotonic()
        if not (decided.stops or is_last):
            self._decide_for_the_next_step()
        return Due(saves, decided.stops)

    def _decide_for_the_next_step(self) -> None:
        is_overdue = time.monotonic() - self._saved_at > (self._settings.every_seconds or math.inf)
        self._decision.numpy()[:] = Due(saves=is_overdue, stops=self._status.stop_asked)
        if dist.get_world_size() > 1:
            self._broadcast = dist.broadcast(self._decision, 0, self._group, async_op=True)


class Saving:
    """A `Callback`. Training goes on while a checkpoint is written, unless the run ends."""

    def __init__(self, saver: Saver, clock: Clock) -> None:
        self._saver = saver
        self._clock = clock

    def after_step(self, stepped: Stepped) -> None:
        if stepped.saves:
            self._saver.save(stepped.progress)
        if stepped.stops or stepped.is_last:
            self._saver.wait()
        else:
            self._saver.check()
        self._clock.lap("saving")

"""When the learning rates rise and fall, and when a run is validated. Steps count from 0."""

import math

from ctrdist.config.job import Job
from ctrdist.config.training import Train

_CYCLE_GROWTH = 3
_FEWEST_STEPS = 64
"""A shorter cycle joins the next. Its model has hardly moved, and could win only by chance."""


def scheduled_lr_scale(train: Train, step: int, epoch_steps: int) -> float:
    """The factor on all learning rates at `step`."""
    if step < train.warmup_steps:
        return (step + 1) / train.warmup_steps
    cycle = _cycle_of(train, step, epoch_steps)
    start = max(cycle.start, train.warmup_steps)
    done = (step - start) / (cycle.stop - start)
    if train.decay in ("linear", "cycles"):
        return 1 - done
    if train.decay == "cosine":
        return (1 + math.cos(math.pi * done)) / 2
    return 1


def validates_after(job: Job, step: int, epoch_steps: int) -> bool:
    """Within a cycle the rates are high, so the model is far worse than it will be at the end."""
    steps_taken = step + 1
    every_steps = job.validation.every_steps
    if every_steps and steps_taken % every_steps == 0:
        return True
    if job.train.decay == "cycles":
        return steps_taken == _cycle_of(job.train, step, epoch_steps).stop
    return steps_taken % epoch_steps == 0


def _cycle_of(train: Train, step: int, epoch_steps: int) -> range:
    """The steps over which the rates fall, around `step`: with other decays, the whole run."""
    if train.decay != "cycles":
        return range(train.epochs * epoch_steps)
    stop = train.epochs
    while True:
        start = (stop - 1) // _CYCLE_GROWTH
        if start * epoch_steps < _FEWEST_STEPS:
            start = 0
        if start * epoch_steps <= step:
            return range(start * epoch_steps, stop * epoch_steps)
        stop = start

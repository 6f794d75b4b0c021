"""How far a measure of a day may be from the days before it.

A limit is `DEVIATIONS` standard deviations from the median of the recent days. The deviation pools
those days' own spread with a prior one, which counts as one day, and adds what chance explains.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ctrdist.stored.chain import Observation

DEVIATIONS = 4
REMEMBERED_DAYS = 14


class Past(NamedTuple):
    observation: Observation
    accepted: bool = False
    """Whether it was past its limits, and taken all the same. It then starts a new normal."""


class Bounds(NamedTuple):
    usual: float
    low: float
    high: float


@dataclass(frozen=True)
class Leeway:
    """How far a measure may move. Its functions take the usual observation."""

    spread: Callable[[Observation], float]
    """The standard deviation between good days that is assumed until the chain shows its own."""
    margin: Callable[[Observation], float]
    """A change of less than this stops no day, however steady the chain has been."""
    stops: Literal["rise", "fall", "both"]
    fewest_days: int = 1
    """With 0, a measure that has no past is usually 0."""
    first_run_compares: bool = True
    """If false, the first run's value is only a rough guide, used until an update has one."""


def limits_of(leeway: Leeway, today: Observation, past: Sequence[Past]) -> Bounds | None:
    """None if the chain is too short to tell. `past` is oldest first."""
    if len(past) < leeway.fewest_days:
        return None
    if not past:
        past = [Past(today._replace(value=0))]
    normals = _normals(past)
    centres = list(map(_centre, normals))
    usual = Observation(
        value=centres[-1],
        rows=sum(observation.rows for observation in normals[-1]),
        noise=statistics.median(observation.noise for observation in normals[-1]),
    )
    squares = sum(
        (observation.value - centre) ** 2
        for normal, centre in zip(normals, centres, strict=True)
        for observation in normal
    )
    between_days = (leeway.spread(usual) ** 2 + squares) / (1 + len(past) - len(normals))
    by_chance = usual.noise**2 * (1 / today.rows + 1 / usual.rows) + 1 / today.rows**2
    margin = max(DEVIATIONS * math.sqrt(between_days + by_chance), leeway.margin(usual))
    # While the chain remembers an accepted change, it may go on or be undone, as a sale ends.
    known = [*centres, *(day.observation.value for day in past if day.accepted)]
    low = -math.inf if leeway.stops == "rise" else min(known) - margin
    high = math.inf if leeway.stops == "fall" else max(known) + margin
    return Bounds(usual.value, low, high)


def _normals(past: Sequence[Past]) -> list[list[Observation]]:
    """An accepted day starts a group, and any other joins the nearest. The newest day's is last."""
    normals: list[list[Observation]] = []
    for observation, accepted in past:
        if accepted or not normals:
            normals.append([])
        else:
            distances = [abs(_centre(normal) - observation.value) for normal in normals]
            nearest = normals.pop(distances.index(min(distances)))
            normals.append(nearest)
        normals[-1].append(observation)
    return normals


def _centre(observations: Sequence[Observation]) -> float:
    return statistics.median(observation.value for observation in observations)

"""What a paired interval says, in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ctrdist.metrics.metric import Metric


@dataclass(frozen=True)
class Gap:
    """Model B's value of a metric minus model A's, on the same rows."""

    metric: Metric
    difference: float
    interval: Sequence[float]
    """The low and the high end of the difference's 95% interval."""

    @property
    def is_zero(self) -> bool:
        return not any(self.interval)

    @property
    def is_clear(self) -> bool:
        low, high = self.interval
        return low > 0 or high < 0

    @property
    def is_clearly_worse(self) -> bool:
        """Whether B is."""
        return all(self.metric.gain(end) < 0 for end in self.interval)

    def verdict(self, a: str, b: str) -> str:
        """A sentence without its full stop. `a` and `b` are the models' names."""
        if self.is_zero:
            return f"{a} and {b} have the same {self.metric.title} on these rows"
        if not self.is_clear:
            standing = "not clearly better or worse"
        elif self.is_clearly_worse:
            standing = "worse"
        else:
            standing = "better"
        return f"{b} is {standing} than {a}: {self.evidence()}"

    def evidence(self) -> str:
        """A clause about B."""
        if self.is_zero:
            return f"its {self.metric.title} is the same"
        low, high = self.interval
        decimals = max(4, 1 - math.floor(math.log10(max(-low, high))))
        signed = f"+.{decimals}f"
        return (
            f"its {self.metric.title} differs by {self.difference:{signed}} "
            f"(95% interval {low:{signed}} to {high:{signed}})"
        )

"""What follows from how rare the labels are: the rows to hold out, and the tasks' weights.

Each function takes each label's `rarer_share`.
"""

import math
from collections.abc import Sequence

from ctrdist.suggest.sizing import held_out_share, two_digits

_ENOUGH_ROWS = 5_000
_ENOUGH_RARE_LABELS = 1_000
_SMALLEST_SHARE = 0.02
_LARGEST_WEIGHT = 10


def share_to_hold_out(rows: int, shares: Sequence[float | None]) -> float:
    """No more than it takes to tell the cycles apart, as the model never trains on these rows."""
    most = held_out_share(rows)
    rarest = min((share for share in shares if share is not None), default=0.5)
    if not rarest:
        return most
    needed = max(_ENOUGH_ROWS, _ENOUGH_RARE_LABELS / rarest)
    return min(max(math.ceil(100 * needed / rows) / 100, _SMALLEST_SHARE), most)


def task_weights(shares: Sequence[float | None]) -> list[float]:
    """A rare label's loss is small, so the tables would serve only the common ones. With these
    weights, the binary tasks' losses start at about the same size."""
    entropies = [_entropy(share) if share else None for share in shares]
    largest = max(filter(None, entropies), default=1)
    return [
        two_digits(min(largest / entropy, _LARGEST_WEIGHT)) if entropy else 1.0
        for entropy in entropies
    ]


def _entropy(rate: float) -> float:
    return -rate * math.log(rate) - (1 - rate) * math.log(1 - rate)

"""The exact place of each row's item among all items, counted block by block, on any device."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import hardshrink

from ctrdist.features.events import Pairs

BLOCK_ITEMS = 2**13
_TILE_SCORES = 2**21
_ROUNDING = 1e-6
"""Equal vectors, as new items have, get scores that differ by less."""
_NO_PLACE = 2.0**40
"""That of an item that would never be recommended."""


def tiles(rows: int, items: int) -> list[range]:
    """Runs of rows whose scores for so many items stay in a CPU's cache."""
    size = max(_TILE_SCORES // max(items, 1), 1)
    return [range(start, min(start + size, rows)) for start in range(0, rows, size)]


class PlaceCounter:
    """An item is behind half of those that have the same score."""

    def __init__(self, users: Tensor, own_items: Tensor, left_out: Pairs) -> None:
        """[rows, dim] twice. `left_out` has each row's own item, and its user's earlier ones."""
        self._users = users
        self._own_scores = (users * own_items).sum(1, keepdim=True)
        self._left_out = left_out
        self._counted = 0
        self._signs = users.new_zeros(len(users), dtype=torch.float64)

    def add(self, items: Tensor) -> None:
        """[items, dim]: the catalogue's next block."""
        numbers = range(self._counted, self._counted + len(items))
        for tile in tiles(len(self._users), len(items)):
            rows = slice(tile.start, tile.stop)
            leads = (self._users[rows] @ items.T).sub_(self._own_scores[rows])
            signs = hardshrink(leads, _ROUNDING).sign_()
            signs[tuple(map(torch.from_numpy, self._left_out.within(tile, numbers)))] = -1
            self._signs[rows] += signs.sum(1)
        self._counted = numbers.stop

    def logits(self, popular_places: np.ndarray) -> Tensor:
        """[rows, 2], as `JobMetrics` takes them. An item without a popular place has none."""
        popular = torch.from_numpy(popular_places).to(self._signs)
        places = torch.stack([(self._signs + self._counted) / 2, popular], 1)
        places[popular.isnan()] = _NO_PLACE
        return torch.where(self._own_scores.isfinite(), -places.float(), torch.nan)

"""Finds the items that are nearest to a user: exactly, or in Faiss's inverted lists.

A bundle stores only the lists' `centroids`, the list of each item (`lists`), how many of them a
search `probes`, and its `recall`. So it holds no vector twice, and no file in Faiss's own format.
"""

import importlib.util
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.errors import require
from ctrdist.export.format import Arrays
from ctrdist.export.read import open_bundle
from ctrdist.features.events import Pairs
from ctrdist.metrics.places import tiles
from ctrdist.score.vectors import BundleVectors

INDEX_FROM_ITEMS = 100_000
TUNED_TOP = 100
_WANTED_RECALL = 0.97
_FEWEST_SCANNED = 8192
"""Items. So many leave enough for any `top`, after those that a user has had."""
_TRAINING_ITEMS_PER_LIST = 64
_TYPICAL_ITEMS = 512
_WIDEST_TILE = 2**16
NO_PAIRS = Pairs(np.zeros(0, np.int64), np.zeros(0, np.int64))


class Found(NamedTuple):
    """[rows, top] both, best first. Where a list is shorter, the scores are −∞."""

    numbers: np.ndarray
    scores: np.ndarray

    def best(self, top: int) -> "Found":
        order = np.argsort(-self.scores, axis=1, kind="stable")[:, :top]
        return Found(*(np.take_along_axis(values, order, 1) for values in self))


class ExactSearch:
    def __init__(self, item_blocks: Iterable[Tensor]) -> None:
        self.items = torch.cat(list(item_blocks))

    def search(self, users: Tensor, left_out: Pairs, top: int) -> Found:
        """`top` is at most the number of items."""
        found = Found(
            np.empty((len(users), top), np.int64), np.empty((len(users), top), np.float32)
        )
        for tile in tiles(len(users), min(len(self.items), _WIDEST_TILE)):
            rows = slice(tile.start, tile.stop)
            scores = users[rows] @ self.items.T
            scores.numpy()[left_out.within(tile, range(len(self.items)))] = -np.inf
            found.scores[rows], found.numbers[rows] = map(Tensor.numpy, scores.topk(top))
        return found


class IndexSearch:
    def __init__(self, item_blocks: Iterable[Tensor], stored: Arrays) -> None:
        require("faiss", "faiss")
        import faiss
        from faiss.contrib.ivf_tools import add_preassigned

        count, dim = stored["centroids"].shape
        centroids = faiss.IndexFlatIP(dim)
        centroids.add(stored["centroids"])
        self.index = faiss.IndexIVFFlat(centroids, dim, count, faiss.METRIC_INNER_PRODUCT)
        self.index.nprobe = int(stored["probes"][0])
        for block in item_blocks:
            lists = stored["lists"][self.index.ntotal : self.index.ntotal + len(block)]
            add_preassigned(self.index, block.numpy(), lists.astype(np.int64))

    def search(self, users: Tensor, left_out: Pairs, top: int) -> Found:
        most_left_out = int(np.bincount(left_out.rows).max(initial=0))
        scores, numbers = self.index.search(users.numpy(), top + most_left_out)
        size = self.index.ntotal
        pairs = np.arange(len(users))[:, None] * size + numbers
        scores[(numbers < 0) | np.isin(pairs, left_out.rows * size + left_out.items)] = -np.inf
        return Found(numbers, scores).best(top)


def tuned_index(typical_users: str, log: Logger, bundle: str) -> Arrays:
    """Empty for a small catalogue. A run that hasn't ended has no file of `typical_users`, and
    some of its items stand in for them."""
    vectors = BundleVectors(open_bundle(bundle, verify=False))
    count = len(vectors.catalogue)
    if count < INDEX_FROM_ITEMS:
        return {}
    if not importlib.util.find_spec("faiss"):
        log(
            f"Warning: each request will score all {count:,} items. For an index, run: "
            'pip install "ctrdist[faiss]"'
        )
        return {}
    exact = ExactSearch(vectors.item_blocks())
    users = exact.items[:: 1 + count // _TYPICAL_ITEMS].contiguous()
    if storage.exists(typical_users):
        users = torch.tensor(safetensors.numpy.load(storage.read(typical_users))["users"])
    stored = _clustered(exact.items.numpy())
    list_count = len(stored["centroids"])
    nearest = exact.search(users, NO_PAIRS, min(TUNED_TOP, count)).numbers
    # A search finds an item if its list is among the probed ones, which are the nearest.
    list_places = (-users.numpy() @ stored["centroids"].T).argsort(1).argsort(1)
    needed = 1 + np.take_along_axis(list_places, stored["lists"][nearest], 1)
    fewest = min(_FEWEST_SCANNED / count, 1) * list_count
    stored["probes"] = np.array([math.ceil(max(np.quantile(needed, _WANTED_RECALL), fewest))])

    found = IndexSearch([exact.items], stored).search(users, NO_PAIRS, nearest.shape[1])
    recall = recall_of(found.numbers, nearest)
    log(
        f"The index of {count:,} items probes {stored['probes'][0]:,} of its {list_count:,} lists, "
        f"and finds {recall:.1%} of the exact top {nearest.shape[1]}."
    )
    return stored | {"recall": np.array([recall])}


def recall_of(found: np.ndarray, nearest: np.ndarray) -> float:
    """From the numbers of two searches: [rows, top] both."""
    return float(np.mean([np.isin(*pair) for pair in zip(nearest, found, strict=True)]))


def _clustered(items: np.ndarray) -> Arrays:
    import faiss

    count = round(4 * math.sqrt(len(items)))
    means = faiss.Kmeans(
        items.shape[1],
        count,
        niter=10,
        spherical=True,
        min_points_per_centroid=1,
        max_points_per_centroid=_TRAINING_ITEMS_PER_LIST,
    )
    means.train(items)
    _, lists = means.assign(items)
    return {"centroids": np.asarray(means.centroids), "lists": lists.astype(np.int32)}

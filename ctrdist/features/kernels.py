"""Compiled loops over all the fields of a request, each with a vocabulary or table of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.typed import List

from ctrdist.base.compiled import compiled
from ctrdist.features.hashing import hashed_ids
from ctrdist.features.vocabulary import FIRST_ROW, MISSING, UNSEEN

_kernel = compiled(nogil=True)


def array_list(arrays: Sequence[Any], dtype: type, dimensions: int = 1) -> Any:
    """A list that the kernels can take. It shares the arrays' memory, and ends in an empty one."""
    views: list[np.ndarray] = [
        np.asarray(a, dtype).view() for a in (*arrays, np.zeros((0,) * dimensions))
    ]
    for view in views:
        view.flags.writeable = False  # so that all have one type
    typed_list = _list_of(views[0])
    for view in views[1:]:
        _append(typed_list, view)
    return typed_list


# Called from Python, a typed list compiles its methods anew in each process. These are cached.
@_kernel
def _list_of(first: np.ndarray) -> Any:
    typed_list = List()
    typed_list.append(first)
    return typed_list


@_kernel
def _append(arrays: Any, array: np.ndarray) -> None:
    arrays.append(array)


@_kernel
def key_ids(
    keys: np.ndarray,
    as_given: np.ndarray,
    tries_as_given: np.ndarray,
    hash_sizes: np.ndarray,
    vocabularies: Any,
    rows: Any,
) -> np.ndarray:
    """[fields, rows] → [fields, rows], as `KeyEncoder.ids`."""
    ids = np.empty(keys.shape, np.int32)
    for f in range(len(keys)):
        first_tried = as_given[f] if tries_as_given[f] else keys[f]
        if hash_sizes[f]:
            ids[f] = hashed_ids(first_tried, hash_sizes[f])
            continue
        vocabulary, key_rows = vocabularies[f], rows[f]
        for i, key in enumerate(first_tried):
            if i and key == first_tried[i - 1]:
                ids[f, i] = ids[f, i - 1]
                continue
            ids[f, i] = _row(key, vocabulary, key_rows)
            if ids[f, i] == UNSEEN and keys[f, i] != key:
                ids[f, i] = _row(keys[f, i], vocabulary, key_rows)
    return ids


@compiled(inline="always")
def _row(key: int, vocabulary: np.ndarray, rows: np.ndarray) -> int:
    if key == 0:
        return MISSING
    place = _count_up_to(vocabulary, key) - 1
    if place < 0 or vocabulary[place] != key:
        return UNSEEN
    return rows[place] if len(rows) else place + FIRST_ROW


@compiled(inline="always")
def _count_up_to(ordered: np.ndarray, value: Any) -> int:
    """A binary search without branches, which the CPU would mispredict half of the time."""
    low, size = 0, len(ordered)
    while size > 1:
        half = size >> 1
        low += half * (ordered[np.uint64(low + half - 1)] <= value)
        size -= half
    return low + (size > 0 and ordered[low] <= value)


@_kernel
def bucket_ids(x: np.ndarray, bounds: Any, snaps: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """The ids of the first `len(snaps)` fields of `x`, and the fields whose ids may be wrong,
    because they need `buckets.snapped`."""
    ids = np.zeros((len(snaps), x.shape[1]), np.int32)
    unsure = []
    for f in range(len(snaps)):
        near = False
        edges = bounds[f]
        for i, value in enumerate(x[f]):
            if i and value == x[f, i - 1]:
                ids[f, i] = ids[f, i - 1]
            elif not np.isnan(value):
                above = _count_up_to(edges, value)
                ids[f, i] = 1 + above
                if snaps[f]:
                    for j in range(max(above - 2, 0), min(above + 1, len(edges))):
                        near |= edges[j] != value and np.float32(edges[j]) == np.float32(value)
        if near:
            unsure.append(f)
    return ids, unsure


@_kernel
def gathered(parts: Any, firsts: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    """Copies table rows as bytes into `out`, [rows, lookups, bytes].

    Lookup i has the ids `ids[i]`, and its table's stored parts begin at `parts[firsts[i]]`.
    """
    for lookup in range(len(ids)):
        first = parts[firsts[lookup]]
        for i, row in enumerate(ids[lookup]):
            if row < len(first):
                for j in range(out.shape[2]):
                    out[i, lookup, j] = first[np.uint64(row), j]
            else:
                out[i, lookup] = parts[firsts[lookup] + row // len(first)][row % len(first)]

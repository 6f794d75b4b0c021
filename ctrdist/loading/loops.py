"""The compiled loops that find distinct ids and sort them. NumPy would sort by comparing."""

import math

import numpy as np

from ctrdist.base.compiled import compiled

_U = np.uint32
"""For indices. Numba checks a signed one for being negative, which slows the inner loops."""
_FIBONACCI_HASH = 0x9E3779B97F4A7C15


@compiled(nogil=True)
def numbered(ids: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Numbers the distinct ids of each part, from `starts[i]` to `starts[i + 1]`, as they appear.

    Returns the number of each of `ids`, and for each number its id and its part.
    """
    numbers = np.empty(len(ids), np.int32)
    distinct = np.empty(len(ids), np.int32)
    parts = np.empty(len(ids), np.int32)
    count = 0
    for part in range(len(starts) - 1):
        # A hash table with linear probing, at most half full, from an id to its number.
        bits = 1 + math.ceil(math.log2(max(starts[part + 1] - starts[part], 1)))
        slots = np.full(1 << bits, -1, np.int32)
        for i in range(_U(starts[part]), _U(starts[part + 1])):
            slot = _U((np.uint64(ids[i]) * np.uint64(_FIBONACCI_HASH)) >> np.uint64(64 - bits))
            while slots[slot] >= 0 and distinct[_U(slots[slot])] != ids[i]:
                slot = _U((slot + 1) & (len(slots) - 1))
            if slots[slot] < 0:
                slots[slot] = count
                distinct[count] = ids[i]
                parts[count] = part
                count += 1
            numbers[i] = slots[slot]
    return numbers, distinct[:count], parts[:count]


@compiled(nogil=True)
def grouped(
    groups: np.ndarray, members: np.ndarray, weights: np.ndarray | None, count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """A stable counting sort by `groups`, which are below `count`.

    Returns the sorted members, [count + 1] offsets of the groups, and the sorted weights.
    """
    offsets = np.zeros(count + 1, np.int32)
    for group in groups:
        offsets[_U(group + 1)] += 1
    for group in range(count):
        offsets[group + 1] += offsets[group]
    next_places = offsets.copy()
    sorted_members = np.empty_like(members)
    sorted_weights = None if weights is None else np.empty_like(weights)
    for i in range(len(groups)):
        place = _U(next_places[_U(groups[i])])
        next_places[_U(groups[i])] = place + 1
        sorted_members[place] = members[i]
        if weights is not None:
            sorted_weights[place] = weights[i]  # type: ignore[index]
    return sorted_members, offsets, sorted_weights


@compiled(nogil=True)
def placed(places: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Each member at its place. `places` is a permutation."""
    result = np.empty_like(members)
    for i in range(len(places)):
        result[_U(places[i])] = members[i]
    return result


@compiled(nogil=True)
def taken(members: np.ndarray, places: np.ndarray) -> np.ndarray:
    """`members[places]`, for which NumPy would first copy the places to 64 bits."""
    result = np.empty(len(places), members.dtype)
    for i in range(len(places)):
        result[i] = members[_U(places[i])]
    return result


@compiled(nogil=True)
def cut(offsets: np.ndarray, longest: int) -> tuple[np.ndarray, np.ndarray]:
    """Cuts each group into runs. Returns the runs' offsets, and the groups' among the runs."""
    run_offsets = np.empty(len(offsets) + offsets[-1] // longest, np.int32)
    first_runs = np.empty_like(offsets)
    count = 0
    for group in range(len(offsets) - 1):
        first_runs[group] = count
        start = offsets[group]
        while start < offsets[group + 1]:
            run_offsets[count] = start
            count += 1
            start += longest
    first_runs[-1] = count
    run_offsets[count] = offsets[-1]
    return run_offsets[: count + 1], first_runs

"""Hashes a value's text to its *key*, and maps keys to table rows.

A key is 64-bit FNV-1a with SplitMix64's finalizer, as a signed integer. 0 means "missing". Stored
data depends on these functions, so their results must never change.
"""

import numba
import numpy as np
import pyarrow as pa

from ctrdist.base.compiled import compiled
from ctrdist.formats.arrays import text_buffers

SKETCH_BITS = 10
_U = np.uint64
_TRUE, _FALSE = np.frombuffer(b"true", np.uint8), np.frombuffer(b"false", np.uint8)
_SPACE, _MINUS, _POINT, _ZERO, _NINE = b" -.09"
_LOWER_CASE = 32
"""The bit that makes an ASCII letter small."""
_kernel = compiled(nogil=True)
_inlined = numba.njit(inline="always")


def text_keys(texts: pa.Array) -> np.ndarray:
    """The key of each string. ` 7 `, `7.0` and `7` are one value, and so are `True` and `true`."""
    if not len(texts):
        return np.zeros(0, np.int64)
    return _text_keys(*text_buffers(texts))


@_kernel
def _text_keys(starts: np.ndarray, content: np.ndarray, valid: np.ndarray) -> np.ndarray:
    keys = np.zeros(len(starts) - 1, np.int64)
    present = np.zeros(len(starts) - 1, np.bool_)
    for row in range(len(keys)):
        start, stop = np.int64(starts[row]), np.int64(starts[row + 1])
        while start < stop and content[_U(start)] <= _SPACE:
            start += 1
        while start < stop and content[_U(stop - 1)] <= _SPACE:
            stop -= 1
        if start == stop:
            continue
        lower = 0
        # Testing both bytes at once spares most ids a mispredicted branch.
        last, before = content[_U(stop - 1)], content[_U(max(stop - 2, start))]
        if (last == _ZERO) & ((before == _ZERO) | (before == _POINT)):
            stop = _without_zero_decimals(content, start, stop)
        elif 4 <= stop - start <= 5 and _is_boolean(content, start, stop):
            lower = _LOWER_CASE
        state = _U(0xCBF29CE484222325)
        for i in range(_U(start), _U(stop)):
            state = (state ^ _U(content[i] | lower)) * _U(0x100000001B3)
        keys[row] = state
        present[row] = valid[row]
    for row in range(len(keys)):  # in a loop of its own, the CPU works on more rows at once
        key = np.int64(_mix(_U(keys[row]))) or 1
        keys[row] = key if present[row] else 0
    return keys


@_inlined
def _without_zero_decimals(content: np.ndarray, start: int, stop: int) -> int:
    point = stop - 1
    while point > start and content[point] == _ZERO:
        point -= 1
    if content[point] != _POINT or point == start:
        return stop
    for i in range(start, point):
        if not (_ZERO <= content[i] <= _NINE or (i == start and content[i] == _MINUS)):
            return stop
    return point


@_inlined
def _is_boolean(content: np.ndarray, start: int, stop: int) -> bool:
    word = _TRUE if stop - start == 4 else _FALSE
    same = 0
    for i in range(len(word)):
        same += (content[start + i] | _LOWER_CASE) == word[i]
    return same == len(word)


@_kernel
def _mix(state: np.uint64) -> np.uint64:
    state = (state ^ (state >> _U(30))) * _U(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> _U(27))) * _U(0x94D049BB133111EB)
    return state ^ (state >> _U(31))


@_kernel
def hashed_ids(keys: np.ndarray, rows: int) -> np.ndarray:
    """Maps a missing value to row 0, and any other key to a row from 1 to `rows` − 1."""
    ids = np.zeros(len(keys), np.int32)
    for i in range(len(keys)):
        if keys[i]:
            ids[i] = _U(1) + ((_U(keys[i]) >> _U(32)) * _U(rows - 1) >> _U(32))
    return ids


def vocabulary_places(keys: np.ndarray, vocabulary: np.ndarray) -> np.ndarray:
    """The index of each key in a sorted vocabulary, or −1."""
    if not len(vocabulary):
        return np.full(len(keys), -1)
    places = np.minimum(np.searchsorted(vocabulary, keys), len(vocabulary) - 1)
    return np.where(vocabulary[places] == keys, places, -1)


@_kernel
def crossed_keys(keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    crossed = np.empty_like(keys)
    for i in range(len(keys)):
        crossed[i] = np.int64(_mix(_U(keys[i]) + _U(ids[i]) + _U(0x9E3779B97F4A7C15))) or 1
    return crossed


@_kernel
def sketch(keys: np.ndarray) -> np.ndarray:
    """HyperLogLog registers. To merge two sketches, take their element-wise maximum."""
    least = np.full(2**SKETCH_BITS, _U(1) << _U(64 - SKETCH_BITS))
    for key in keys:
        if key:
            register = key & (2**SKETCH_BITS - 1)
            least[register] = min(least[register], _U(key) >> _U(SKETCH_BITS))
    return (64 - SKETCH_BITS - np.floor(np.log2(least + 0.5))).astype(np.uint8)


def distinct(registers: np.ndarray) -> int:
    """How many keys a sketch has seen, within about 3%."""
    size = len(registers)
    empty = int((registers == 0).sum())
    estimate = 0.7213 / (1 + 1.079 / size) * size**2 / np.exp2(-registers.astype(float)).sum()
    if empty and estimate < 2.5 * size:  # few keys are counted better by the empty registers
        estimate = size * np.log(size / empty)
    return round(estimate)

"""Compiled loops over a column of numbers, for the small whole numbers that most logs hold."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist.base.compiled import compiled
from ctrdist.formats.arrays import text_buffers

FLOAT32_MAX = float(np.finfo(np.float32).max)
_MINUS, _ZERO = b"-0"
_U = np.uint64
_kernel = compiled(nogil=True)
_LOGS = np.log1p(np.arange(2**12, dtype=np.float64)).astype(np.float32)


class Scaling(NamedTuple):
    """A number x becomes (x − mean) / deviation, and then perhaps its signed logarithm."""

    mean: float
    deviation: float
    is_log: bool


def whole_numbers(texts: pa.Array) -> np.ndarray | None:
    """Parses strings of up to 15 digits, with NaN for an empty one. None if any is something else.

    Arrow's cast to floats takes twice as long, and its cast to integers also accepts `0x1F`.
    """
    return _whole_numbers(*text_buffers(texts)) if len(texts) else None


@_kernel
def _whole_numbers(starts: np.ndarray, content: np.ndarray, valid: np.ndarray) -> np.ndarray | None:
    values = np.empty(len(starts) - 1)
    wrong = False
    for row in range(len(values)):
        start, stop = _U(starts[row]), _U(starts[row + 1])
        total = _U(0)
        negative = stop - start > 1 and content[start] == _MINUS
        for i in range(start + _U(negative), stop):
            digit = _U(content[i]) - _U(_ZERO)
            total = total * _U(10) + digit
            wrong |= bool(digit > _U(9))
        if wrong or stop - start > 15:
            return None
        sign = -1.0 if negative else 1.0
        is_missing = (start == stop) | (valid[row] == 0)
        values[row] = np.nan if is_missing else sign * np.int64(total)
    return values


def scaled(x: np.ndarray, is_log: bool | np.ndarray) -> np.ndarray:
    """As float32, with 0 for a missing number. `is_log` may have a flag for each column."""
    flat = np.ascontiguousarray(x, np.float64).reshape(-1).view()
    flat.flags.writeable = False  # else numba compiles for both
    return _scaled(flat, np.array(is_log, bool, ndmin=1)).reshape(x.shape)


@_kernel
def _scaled(x: np.ndarray, is_log: np.ndarray) -> np.ndarray:
    out = np.empty(len(x), np.float32)
    columns = len(is_log)
    for column in range(columns):
        for i in range(column, len(x), columns):
            value = x[_U(i)]
            clipped = min(max(value, -FLOAT32_MAX), FLOAT32_MAX)
            value = np.float32(0.0 if np.isnan(value) else clipped)
            if is_log[column]:
                size = abs(value)
                whole = np.int64(min(size, np.float32(len(_LOGS) - 1)))
                # In float64, since the last bit of a float32 logarithm differs between CPUs.
                log = _LOGS[_U(whole)] if whole == size else np.float32(np.log1p(np.float64(size)))
                value = np.copysign(log, value)
            out[_U(i)] = value
    return out

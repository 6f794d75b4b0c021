"""Numbers become bucket ids."""

import decimal
import functools

import numpy as np


@functools.cache
def log_squared_bounds() -> np.ndarray:
    """Bucket boundaries for ⌊ln²x⌋. Decimal arithmetic gives the same bits on every CPU."""
    exact = decimal.Context(prec=25)
    return np.array([*range(-2, 3), *(exact.exp(exact.sqrt(n)) for n in range(1, 501))], float)


def snapped(x: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Replaces each value that is a boundary, at the other precision, with that boundary.

    The price 4.99 is 4.98999977 as a float32. If one of the two is a boundary, the other must not
    fall into the bucket beside it. Other values keep their full precision.
    """
    if not len(bounds):
        return x
    with np.errstate(over="ignore"):
        singles, rounded = bounds.astype(np.float32), x.astype(np.float32)
    nearest = np.searchsorted(singles, rounded).clip(max=len(bounds) - 1)
    near = np.flatnonzero((singles[nearest] == rounded) & (bounds[nearest] != x))
    if not len(near):
        return x
    value = x[near]
    bound = bounds[nearest[near]]
    single = rounded[near].astype(float)
    printed = singles.astype(str).astype(float)[nearest[near]]
    # Large values may be exact integers, such as times. They match only as a float32 and its text.
    small = np.abs(single) < 2**24
    is_single = (value == single) & (small | (bound == printed))
    bound_is_single = (bound == single) & (small | (value == printed))
    x = x.copy()
    x[near] = np.where((is_single | bound_is_single) & (single != printed), bound, value)
    return x


def balanced_bounds(sample: np.ndarray, count: int) -> np.ndarray:
    """Boundaries for about `count` buckets, from a sorted sample.

    A value that would fill a bucket has one to itself, and the others share the remaining buckets
    evenly. So a column that is mostly 0 still has fine buckets for the rest.
    """
    values, counts = np.unique(sample, return_counts=True)
    is_frequent = counts * count >= len(sample)
    frequent = values[is_frequent]
    others = np.repeat(values[~is_frequent], counts[~is_frequent])
    remaining = min(count - len(frequent), len(others))
    quantiles = others[np.arange(1, remaining) * len(others) // max(remaining, 1)]
    # A bucket ends at the next value that there is, so that none is left without rows to train it.
    after_frequent = values[1:][is_frequent[:-1]]
    bounds = np.unique(np.concatenate([frequent, after_frequent, quantiles]))
    return bounds[bounds > values[0]]


def ranks(bucket_count: int) -> np.ndarray:
    """float32, for each id: 0 for a missing value, and then even steps between −2 and 2."""
    middles = (np.arange(bucket_count) + 0.5) / bucket_count
    return np.array([0, *(4 * middles - 2)], np.float32)

"""A column of Python values becomes an Arrow array, in which each is what it would be alone."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ctrdist.formats import spark_vectors
from ctrdist.formats.records import items_in

_NUMBERS = (int, float, np.number, np.bool_)
_WIDENED = {bool, np.bool_, np.float32}


def from_python(values: Any) -> pa.Array:
    """`values` is a list, a NumPy array or a pandas Series."""
    if str(getattr(values, "dtype", "object")) == "object":
        values = list(values)
        containers = [value for value in values if isinstance(value, list | dict)]
        if containers and all(map(spark_vectors.is_dict_of_one, containers)):
            return pa.array(values, spark_vectors.TYPE, from_pandas=True)
        if any(map(_is_map, containers)):
            values = list(map(_as_entries, values))
        if _would_be_changed(values):
            return _as_texts(values)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):  # such as numbers among text, or huge ids
        return _as_texts(list(values))


def _would_be_changed(values: list[Any]) -> bool:
    """Among other numbers, Arrow takes True for 1, and the float32 4.99 for 4.989999771118164."""
    for level in _levels(values):
        kinds = set(map(type, level)) - {type(None)}
        if len(kinds) > 1 and kinds & _WIDENED:
            numbers = (value for value in level if isinstance(value, _NUMBERS))
            if len({type(number) for number in numbers if number == number}) > 1:  # NaN is missing
                return True
    return False


def _levels(values: list[Any]) -> Iterator[list[Any]]:
    """The values, then the items of those that hold some, and so on."""
    while values:
        yield values
        values = items_in(values)


def is_column(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_map(value: Any) -> bool:
    """pandas holds an Arrow map as a list of (key, value) tuples."""
    if isinstance(value, dict):
        return True
    return bool(value) and isinstance(value[0], tuple) and len(value[0]) == 2


def _as_entries(value: Any) -> Any:
    pairs = value.items() if isinstance(value, Mapping) else value
    if not is_column(pairs):
        return pairs
    return [_as_entry(pair) for pair in pairs]


def _as_entry(pair: Any) -> Any:
    return dict(zip(("key", "value"), pair, strict=False)) if is_column(pair) else pair


def _as_texts(values: list[Any]) -> pa.Array:
    """Values of mixed types as text, in which each is the id that it would be alone."""
    floats = (value for level in _levels(values) for value in level if isinstance(value, float))
    fractions = list({value for value in floats if value % 1 > 0})
    # A column of floats is spelled by Arrow, which has 1e-7 where Python has 1e-07.
    spelled = pa.array(fractions, pa.float64()).cast(pa.string()).to_pylist()
    spellings = dict(zip(fractions, spelled, strict=True))
    return pa.array([_as_text(value, spellings) for value in values])


def _as_text(value: Any, spellings: Mapping[float, str]) -> Any:
    if isinstance(value, str | bytes):
        return value
    if isinstance(value, float) and value in spellings:
        return spellings[value]
    if isinstance(value, float) and value == 0:  # Python prints a sign on −0.0
        return "0"
    if isinstance(value, Mapping):
        return {key: _as_text(item, spellings) for key, item in value.items()}
    if is_column(value):
        return [_as_text(item, spellings) for item in value]
    if value is None or type(value).__name__ == "NAType" or value != value:  # NAType is pd.NA's
        return None
    return str(value)

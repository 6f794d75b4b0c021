"""Guesses what a column of lists holds: a bag of ids, ids with values, or a vector."""

import contextlib
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.features import cells
from ctrdist.features.bags import is_pair
from ctrdist.features.printed import LOOKS_PRINTED, printed_items
from ctrdist.features.vectors import split_floats
from ctrdist.formats.arrays import flattened, is_list
from ctrdist.formats.dialect import FileFormat
from ctrdist.suggest.sample import Sample
from ctrdist.suggest.texts import Guess, TextColumn

_MOST_SLOTS = 256
_PARSED_VALUES = 1000
"""How many printed lists are parsed, to see what they hold."""
_PAIRS: dict[str, object] = {"kind": "multi", "value_separator": ":"}
_BAG: dict[str, object] = {"kind": "multi", "pooling": "mean"}
_FLOAT = r"[-+.\deE]+"
_ID = r"[\w-]*\d[\w-]*"
"""Spaces and commas also stand in names and sentences, whose words rarely all have a digit."""


def guess_typed(name: str, sample: Sample) -> Guess | None:
    """For a column whose type is a list. None if every list is empty."""
    lengths, items = flattened(sample.columns[name])
    longest = int(lengths.max())
    if not longest:
        return None
    if sample.is_stored_as_vector(name):
        return _vector(lengths) or Guess(why="its vectors differ in length")
    if sample.format is FileFormat.LIBFFM or (
        is_pair(items.type) and _are_numbers(items.field("value"))
    ):
        return Guess(_PAIRS, "id:value pairs")
    if sample.format is FileFormat.LIBSVM:
        return _slots(longest if sample.whole else math.ceil(1.25 * longest))
    vector = _vector(lengths) if _have_fractions(items) else None
    if vector:
        return vector
    while is_list(items.type):
        _, items = flattened(items)
    if not cells.is_single(items.type):
        return Guess(why="its cells hold objects, not ids; store each part in a column of its own")
    if _have_fractions(items):
        return Guess(
            why="its lists of fractions differ in length; if they weight ids, see `values`"
        )
    return Guess(_BAG, f"lists of up to {longest:,} in the sample")


def guess_printed(column: TextColumn) -> Guess | None:
    """For text such as `[3, 7]` or `0.1 0.7`."""
    return _printed_vector(column) or _printed_bag(column)


def guess_joined(column: TextColumn) -> Guess | None:
    """For text such as `a|b`, `3 7 9` or `3:0.5 7:1`."""
    if column.share(rf"^\d+:{_FLOAT}( +\d+:{_FLOAT})+$") > 0.5:
        return Guess(_PAIRS | {"separator": " "}, "id:value pairs")
    separators = [mark for mark in "|^;" if column.share(re.escape(mark)) > 0.05]
    separators += [mark for mark in " ," if _joins_ids(column, mark)]
    for separator in separators:
        items = pc.split_pattern(column.values, separator).flatten()
        items_recur = 2 * pc.count_distinct(items).as_py() < len(items)
        if items_recur or not column.is_unique:
            settings = {"kind": "multi", "separator": separator} | _BAG
            return Guess(settings, "lists", f"taken for lists, split at {separator!r}")
    return None


def _joins_ids(column: TextColumn, separator: str) -> bool:
    """Lists of two aren't enough to tell: a postcode or a size has two parts too."""
    further = f"{separator} *{_ID}"
    are_lists = column.share(f"^{_ID}({further})*$") > 0.95
    return are_lists and column.share(f"^{_ID}({further}){{2,}}$") > 0.02


def _slots(count: int) -> Guess:
    if count > _MOST_SLOTS:
        return Guess(_PAIRS, doubt="too many ids for slots, so summed; make fields by id_range")
    doubt = f"a slot for each of up to {count} ids; a longer row is refused"
    return Guess(_PAIRS | {"pooling": "slots", "max_length": count}, "id:value pairs", doubt)


def _vector(lengths: np.ndarray) -> Guess | None:
    """If the lists are nearly always equally long."""
    rows_by_length = np.bincount(lengths[lengths > 0])
    if rows_by_length.max() < 0.9 * rows_by_length.sum():
        return None
    return Guess({"kind": "vector", "length": int(rows_by_length.argmax())}, "lists of floats")


def _printed_vector(column: TextColumn) -> Guess | None:
    if column.share(rf"^[\[({{]?\s*{_FLOAT}([\s,|]+{_FLOAT})+\s*[\])}}]?$") < 0.9:
        return None
    if column.share(r"^[-+]?(\d{1,3}([,. ]\d{3})+|\d+)([.,]\d+)?$") > 0.3:  # each is one number
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        lengths, items = flattened(split_floats(column.values[:_PARSED_VALUES], "|"))
        if _have_fractions(items.cast(pa.float64())):
            return _vector(lengths)
    return None


def _printed_bag(column: TextColumn) -> Guess | None:
    if column.share(LOOKS_PRINTED) < 1:
        return None
    texts = column.values[:_PARSED_VALUES].to_pylist()
    for value_separator in (None, ":"):
        with contextlib.suppress(ValueError):
            lists = [printed_items(text, "|", value_separator) for text in texts]
            if all(items == [text] for items, text in zip(lists, texts, strict=True)):
                return None  # ids in brackets
            return Guess(_PAIRS if value_separator else _BAG, "printed lists")
    return None


def _are_numbers(items: pa.Array) -> bool:
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(is_kind(items.type) for is_kind in tests)


def _have_fractions(items: pa.Array) -> bool:
    """Floats alone say little: pandas turns integer ids into floats if one is missing."""
    if not pa.types.is_floating(items.type):
        return False
    return bool((np.nan_to_num(items.to_numpy(False)) % 1).any())

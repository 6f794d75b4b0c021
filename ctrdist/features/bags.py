"""Finds the items of cells that hold several: lists, maps, or text that is split at a separator."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.features import cells
from ctrdist.features.cells import Cells
from ctrdist.features.hashing import text_keys, vocabulary_places
from ctrdist.features.printed import LOOKS_PRINTED, printed_items
from ctrdist.formats.arrays import flattened, is_list, printable


class ListSyntax(NamedTuple):
    """How a list is written in a text cell. These are the feature's keys."""

    separator: str
    printed_lists: bool
    value_separator: str | None = None


@dataclass(frozen=True)
class Items(Cells):
    """The items of all rows' lists, in one array."""

    rows: np.ndarray


def places_in_row(rows: np.ndarray) -> np.ndarray:
    """`rows` rises."""
    lengths = np.bincount(rows)
    return np.arange(len(rows)) - np.repeat(lengths.cumsum() - lengths, lengths)


def as_lists(
    items: np.ndarray | pa.Array, lengths: np.ndarray, is_null: np.ndarray | None = None
) -> pa.ListArray:
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    mask = None if is_null is None else pa.array(is_null)
    return pa.ListArray.from_arrays(offsets, items, mask=mask)


def items_of(column: Cells, syntax: ListSyntax, known_ids: np.ndarray | None = None) -> Items:
    """A map's pair becomes text, joined by the `value_separator`.

    A cell that looks like a printed list is one id if its key is among the sorted `known_ids`.
    """
    lists = column.array if is_list(column.array.type) else _split(column, syntax, known_ids)
    lengths, array = flattened(lists)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    while is_list(array.type):
        lengths, array = flattened(array)
        if syntax.value_separator and cells.is_single(array.type):
            lengths, array = _joined_pairs(lengths, array, syntax.value_separator)
        rows = np.repeat(rows, lengths)
    items = Items(column.raw, column.column, array, rows)
    if not is_pair(array.type):
        return items
    if not syntax.value_separator:
        raise column.refusal("to read its ids and values, give the feature a `value_separator`")
    ids, values = (items.holding(part) for part in array.flatten())
    id_texts = cells.texts(ids)
    value_texts = pa.array(cells.numbers(values)).cast(pa.string())
    return items.holding(pc.binary_join_element_wise(id_texts, value_texts, syntax.value_separator))


def is_pair(kind: pa.DataType) -> bool:
    """Whether it is the type of a map's entries, or a struct like it."""
    names = [field.name for field in kind] if pa.types.is_struct(kind) else []
    named = names in (["key", "value"], ["id", "value"])
    return named and all(cells.is_single(field.type) for field in kind)


def _joined_pairs(
    lengths: np.ndarray, items: pa.Array, separator: str
) -> tuple[np.ndarray, pa.Array]:
    """JSON has no tuples, so a map's pairs come back from it as lists of an id and a number."""
    twos = np.flatnonzero(lengths == 2)
    if not len(twos):
        return lengths, items
    firsts = (lengths.cumsum() - lengths)[twos]
    texts = printable(items) if items.type == pa.binary() else items.cast(pa.string())
    ids, values = texts.take(firsts), texts.take(firsts + 1)
    is_number = pc.match_substring_regex(values, cells.NUMBER)
    paired = pc.and_not(is_number, pc.match_substring(ids, separator)).fill_null(False)
    is_id = np.isin(np.arange(len(texts)), firsts[np.asarray(paired)])
    joined = pc.binary_join_element_wise(ids, values, separator).filter(paired)
    lengths = lengths.copy()
    lengths[twos[np.asarray(paired)]] = 1
    return lengths, pc.replace_with_mask(texts, is_id, joined).filter(~np.roll(is_id, 1))


def _split(column: Cells, syntax: ListSyntax, known_ids: np.ndarray | None) -> pa.Array:
    texts = pc.ascii_trim_whitespace(cells.texts(column))
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    printed = pc.match_substring_regex(texts, LOOKS_PRINTED).fill_null(False).to_numpy(False)
    split = pc.split_pattern(texts, syntax.separator)
    if not (syntax.printed_lists and printed.any()):
        return split
    if known_ids is not None:
        first = pc.list_element(split.filter(printed), 0)
        printed[printed] = vocabulary_places(text_keys(first), known_ids) < 0
    lists: list[list[str] | None] = [None] * len(texts)
    rows = np.flatnonzero(printed)
    for row, cell in zip(rows, printable(texts.take(rows)).to_pylist(), strict=True):
        try:
            lists[row] = printed_items(cell, syntax.separator, syntax.value_separator)
        except ValueError as error:
            column.raw.reject(np.array([row]), column.column, str(error))
    return pc.if_else(printed, pa.array(lists, split.type), split)

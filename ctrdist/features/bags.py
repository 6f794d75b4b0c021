"""Parses cells that hold several ids: lists, maps, or text that is split at a separator."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.config.features import MAX_IDS, Feature, Field
from ctrdist.config.markers import Markers
from ctrdist.features import cells
from ctrdist.features.cells import Cells, Keys
from ctrdist.features.hashing import text_keys, vocabulary_places
from ctrdist.features.padding import Padding, unpadded
from ctrdist.features.printed import LOOKS_PRINTED, printed_items
from ctrdist.formats.arrays import flattened, is_list, printable
from ctrdist.formats.parse import Raw


def bag(
    raw: Raw, field: Field, missing: Markers, padding: Padding, vocabulary: np.ndarray | None
) -> Keys:
    """`vocabulary` is given only under `legacy: [spelling]`."""
    feature, count = field.feature, len(raw.lines)
    items, values = _ids_and_values(raw, field.column, feature, vocabulary)
    rows = items.rows
    assert rows is not None
    found = cells.keys(items, missing, field.counted)
    chosen = unpadded(np.flatnonzero(found.keys), found.keys, rows, padding)
    if values is not None:
        raw.reject(
            rows[chosen[np.isnan(values[chosen])]], field.column, "has an id without a value"
        )
    if feature.id_range:
        ids = cells.numbers(items, missing)[chosen]
        chosen = chosen[(feature.id_range[0] <= ids) & (ids < feature.id_range[1])]
    if feature.sort_ids:
        # Numbers come first. Text follows by its key, which also tells `07` from `7`.
        criteria = [values, found.keys, cells.numbers_among(items)]
        if vocabulary is not None:
            criteria = [values, cells.numbers(items, missing)]
        order = np.lexsort([*(x[chosen] for x in criteria if x is not None), rows[chosen]])
        chosen = chosen[order]
    limit = feature.max_length or MAX_IDS
    long = np.bincount(rows[chosen], minlength=count) > limit
    if feature.pooling == "slots" or not feature.max_length:
        raw.reject(long, field.column, f"has more than the limit of {limit:,} ids")
    if long.any():
        chosen = chosen[places_in_row(rows[chosen]) < limit]
    values, as_given = (x if x is None else x[chosen] for x in (values, found.as_given))
    return Keys(found.keys[chosen], rows[chosen], values, long, as_given)


def places_in_row(rows: np.ndarray) -> np.ndarray:
    """`rows` rises."""
    lengths = np.bincount(rows)
    return np.arange(len(rows)) - np.repeat(lengths.cumsum() - lengths, lengths)


def items_of(column: Cells, feature: Feature, vocabulary: np.ndarray | None = None) -> Cells:
    """The items of all rows. A map's pair becomes text, joined by the `value_separator`."""
    array, rows = column.array, np.arange(len(column.array))
    if not is_list(array.type):
        array = _split(column, feature, vocabulary)
    lengths, array = flattened(array)
    rows = np.repeat(rows, lengths)
    while is_list(array.type):
        lengths, array = flattened(array)
        if feature.value_separator and cells.is_single(array.type):
            lengths, array = _joined_pairs(lengths, array, feature.value_separator)
        rows = np.repeat(rows, lengths)
    items = Cells(column.raw, column.column, array, rows)
    if not is_pair(array.type):
        return items
    if not feature.value_separator:
        raise column.refusal("to read its ids and values, give the feature a `value_separator`")
    ids, values = (items.holding(part) for part in array.flatten())
    texts = cells.texts(ids), pa.array(cells.numbers(values)).cast(pa.string())
    return items.holding(pc.binary_join_element_wise(*texts, feature.value_separator))


def is_pair(kind: pa.DataType) -> bool:
    """Whether it is the type of a map's entries, or a struct like it."""
    names = [field.name for field in kind] if pa.types.is_struct(kind) else []
    named = names in (["key", "value"], ["id", "value"])
    return named and all(cells.is_single(field.type) for field in kind)


def _ids_and_values(
    raw: Raw, column: str, feature: Feature, vocabulary: np.ndarray | None
) -> tuple[Cells, np.ndarray | None]:
    items = items_of(cells.cells(raw, column), feature, vocabulary)
    if feature.value_separator:
        texts = cells.texts(items).fill_null("")
        pairs = pc.split_pattern(texts, feature.value_separator, max_splits=1, reverse=True)
        starts, paired = pairs.offsets.to_numpy()[:-1], np.diff(pairs.offsets) > 1
        given = pc.if_else(paired, pairs.values.take(starts + paired), "1")
        return items.holding(pairs.values.take(starts)), cells.numbers(items.holding(given))
    if not feature.values:
        return items, None
    if feature.dropped:
        return items, np.zeros(0)
    given, count = items_of(cells.cells(raw, feature.values), feature), len(raw.lines)
    assert items.rows is not None and given.rows is not None
    uneven = np.bincount(items.rows, minlength=count) != np.bincount(given.rows, minlength=count)
    raw.reject(uneven, feature.values, f"does not have one value for each id in {column!r}")
    values = np.ones(len(items.rows))
    values[~uneven[items.rows]] = cells.numbers(given)[~uneven[given.rows]]
    return items, values


def _joined_pairs(
    lengths: np.ndarray, items: pa.Array, separator: str
) -> tuple[np.ndarray, pa.Array]:
    """JSON has no tuples, so a map's pairs come back from it as lists of an id and a number."""
    firsts = (lengths.cumsum() - lengths)[twos := np.flatnonzero(lengths == 2)]
    if not len(twos):
        return lengths, items
    texts = printable(items) if items.type == pa.binary() else items.cast(pa.string())
    ids, values = texts.take(firsts), texts.take(firsts + 1)
    is_number = pc.match_substring_regex(values, cells.NUMBER)
    paired = pc.and_not(is_number, pc.match_substring(ids, separator)).fill_null(False)
    is_id = np.isin(np.arange(len(texts)), firsts[np.asarray(paired)])
    joined = pc.binary_join_element_wise(ids, values, separator).filter(paired)
    lengths = lengths.copy()
    lengths[twos[np.asarray(paired)]] = 1
    return lengths, pc.replace_with_mask(texts, is_id, joined).filter(~np.roll(is_id, 1))


def _split(column: Cells, feature: Feature, vocabulary: np.ndarray | None) -> pa.Array:
    texts = pc.ascii_trim_whitespace(cells.texts(column))
    texts = pc.if_else(pc.equal(texts, ""), None, texts)
    printed = pc.match_substring_regex(texts, LOOKS_PRINTED).fill_null(False).to_numpy(False)
    split = pc.split_pattern(texts, feature.separator)
    if not (feature.printed_lists and printed.any()):
        return split
    if vocabulary is not None:  # under `legacy: [spelling]`, `[300,250]` may be one id in it
        first = pc.list_element(split.filter(printed), 0)
        printed[printed] = vocabulary_places(text_keys(first), vocabulary) < 0
    lists: list[list[str] | None] = [None] * len(texts)
    rows = np.flatnonzero(printed)
    for row, cell in zip(rows, printable(texts.take(rows)).to_pylist(), strict=True):
        try:
            lists[row] = printed_items(cell, feature.separator, feature.value_separator)
        except ValueError as error:
            column.raw.reject(np.array([row]), column.column, str(error))
    return pc.if_else(printed, pa.array(lists, split.type), split)

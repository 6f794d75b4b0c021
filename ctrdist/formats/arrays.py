"""Arrow has many layouts for the same values. This reduces them to a few."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ctrdist.formats.spark_vectors import as_float_lists, is_spark_vector

_TEXT = (
    r"^([\x20-\x7e]|[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3})+"
    r"\x00*$"
)
"""Matches bytes that are printable UTF-8, perhaps padded with NULs."""
_HEX = np.frombuffer("".join(f"{byte:02x}" for byte in range(256)).encode(), np.uint16)
_LIST_TYPES = (
    pa.ListType,
    pa.LargeListType,
    pa.FixedSizeListType,
    pa.ListViewType,
    pa.LargeListViewType,
    pa.MapType,
)


def plain(array: pa.Array) -> pa.Array:
    """The same values with no encoding or extension type. Text is `string`, bytes are `binary`,
    and Spark's vectors are lists of floats."""
    kind = array.type
    if kind == pa.string():
        return array
    if kind == pa.uuid():
        return _uuid_texts(array.storage)
    if isinstance(kind, pa.BaseExtensionType):
        return array.storage.cast(pa.bool_()) if kind == pa.bool8() else plain(array.storage)
    if types.is_dictionary(kind):
        return plain(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(kind):
        runs = np.searchsorted(array.run_ends, array.offset + np.arange(len(array)), "right")
        return plain(array.values).take(runs)
    if types.is_large_string(kind) or types.is_string_view(kind) or types.is_null(kind):
        return array.cast(pa.string())
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return array.cast(pa.binary())
    if types.is_fixed_size_binary(kind):
        return with_uuids_as_text(array.cast(pa.binary()))
    if is_spark_vector(kind):
        return as_float_lists(array)
    return array


def is_list(kind: pa.DataType) -> bool:
    """A map counts too: it is a list of (key, value) structs."""
    return isinstance(kind, _LIST_TYPES)


def flattened(lists: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """The length of each list, and all their items. A null list is empty."""
    kind = lists.type
    if types.is_map(kind):
        lists = lists.view(pa.list_(pa.struct([kind.key_field, kind.item_field])))
    return pc.list_value_length(lists).fill_null(0).to_numpy(), plain(lists.flatten())


def with_uuids_as_text(values: pa.Array) -> pa.Array:
    """In a `binary` array, spells each value of 16 bytes that aren't text as a UUID."""
    sixteen = pc.equal(pc.binary_length(values), 16).fill_null(False)
    if not sixteen.true_count:
        return values
    chosen = pc.and_not(sixteen, pc.match_substring_regex(values, _TEXT).fill_null(True))
    spelled = _uuid_texts(values.filter(chosen).cast(pa.binary(16)))
    return pc.replace_with_mask(values, chosen, spelled.cast(pa.binary()))


def with_texts_as_bytes(array: pa.Array) -> pa.Array:
    """Strings here may hold any bytes, which Python and DuckDB would refuse as text."""
    return array.view(_replaced(array.type, pa.string(), pa.binary()))


def with_bytes_as_texts(array: pa.Array) -> pa.Array:
    return array.view(_replaced(array.type, pa.binary(), pa.string()))


def _replaced(kind: pa.DataType, old: pa.DataType, new: pa.DataType) -> pa.DataType:
    if types.is_list(kind):
        return pa.list_(_replaced(kind.value_type, old, new))
    return new if kind == old else kind


def printable(texts: pa.Array) -> pa.Array:
    """Bytes or strings as valid UTF-8, with a backslash escape for each byte that is not."""
    content = texts.view(pa.binary())
    try:
        return content.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([_escaped(value) for value in content.to_pylist()])


def _escaped(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def _uuid_texts(uuids: pa.Array) -> pa.Array:
    content = np.frombuffer(uuids.buffers()[1] or b"", np.uint8)
    content = content[16 * uuids.offset : 16 * (uuids.offset + len(uuids))]
    digits = _HEX[content].view(np.uint8).reshape(-1, 32)
    spelled = np.ascontiguousarray(np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1))
    missing = uuids.is_null().to_numpy(False)
    return pa.array(spelled.view("S36")[:, 0], pa.binary(), mask=missing).view(pa.string())


class TextBuffers(NamedTuple):
    """An array of strings, as compiled loops take it."""

    starts: np.ndarray
    """[strings + 1]"""
    content: np.ndarray
    """The bytes of all strings. A null may have bytes too."""
    valid: np.ndarray


def text_buffers(texts: pa.Array) -> TextBuffers:
    bitmap, offsets, content = texts.buffers()
    starts = np.frombuffer(offsets, np.int32, len(texts) + 1, 4 * texts.offset)
    valid = np.ones(len(texts), np.uint8)
    if texts.null_count:
        bits = np.frombuffer(bitmap, np.uint8, offset=texts.offset // 8)
        valid = np.unpackbits(bits, count=texts.offset % 8 + len(texts), bitorder="little")
        valid = valid[texts.offset % 8 :]
    arrays = TextBuffers(starts, np.frombuffer(content or b"", np.uint8), valid)
    for array in arrays:
        array.flags.writeable = False  # else numba compiles each mix of read-only and writable
    return arrays


def equal_cells(a: pa.Array, b: pa.Array) -> np.ndarray:
    """A mask of where two arrays of one type agree. A null list equals an empty one."""
    if not is_list(a.type):
        both_missing = pc.and_(a.is_null(nan_is_null=True), b.is_null(nan_is_null=True))
        return np.array(pc.or_(pc.equal(a, b).fill_null(False), both_missing))
    (a_lengths, a_items), (b_lengths, b_items) = flattened(a), flattened(b)
    equal = a_lengths == b_lengths
    a_items = a_items.filter(equal.repeat(a_lengths))
    b_items = b_items.filter(equal.repeat(b_lengths))
    rows = np.flatnonzero(equal).repeat(a_lengths[equal])
    equal[rows[~equal_cells(a_items, b_items)]] = False
    return equal

"""Parses cells as keys, numbers, labels or times.

Each reader takes a column of any fitting Arrow type, and rejects the rows that it can't read.
"""

import contextlib
import functools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from ctrdist.errors import JobError
from ctrdist.features.hashing import text_keys
from ctrdist.features.numeric import FLOAT32_MAX, whole_numbers
from ctrdist.features.parsed import Keys
from ctrdist.features.spelling import usual_spelling
from ctrdist.formats.arrays import is_list, plain, printable
from ctrdist.formats.dialect import FileFormat
from ctrdist.formats.parse import Raw

NO_NUMBER = ("", "na", "n/a", "nan", "null", "none", "\\n")
NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
COMMA_NUMBER = r"^[+-]?((\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?|,\d+)([eE][+-]?\d+)?$"
_NOT_FINITE = r"^[+-]?(nan(\(\w*\))?|inf(inity)?)$"
"""The words that Arrow's cast takes too. They must read the same whichever way a column goes."""


@dataclass(frozen=True)
class Cells:
    """A column's cells, or the flattened items of its lists with the row that each came from."""

    raw: Raw
    column: str
    array: pa.Array
    rows: np.ndarray | None = None

    def reject(self, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            self.raw.reject(wrong if self.rows is None else self.rows[wrong], self.column, problem)

    def holding(self, array: pa.Array) -> Self:
        return type(self)(self.raw, self.column, plain(array), self.rows)

    def refusal(self, advice: str) -> JobError:
        kind = self.raw.columns[self.column].type
        return JobError(f"{self.raw.chunk.uri}: the column {self.column!r} holds {kind}; {advice}")


class NumberSyntax(NamedTuple):
    """How a field's numbers are written."""

    missing: tuple[str, ...]
    has_comma: bool

    def read(self, cells: Cells) -> np.ndarray:
        read = comma_numbers if self.has_comma else numbers
        return read(cells, self.missing)

    def text(self, number: float) -> str:
        """Text that is read as this number."""
        text = repr(float(number))
        return text.replace(".", ",") if self.has_comma else text


def cells(raw: Raw, column: str) -> Cells:
    return Cells(raw, column, plain(raw.columns[column]))


def is_single(kind: pa.DataType) -> bool:
    """Whether values of this plain type can be read as one id or number."""
    return not (types.is_nested(kind) or types.is_interval(kind))


def texts(cells: Cells) -> pa.Array:
    """Values as strings, so that an id is the same whether it comes as a number or as text."""
    array = cells.array
    if types.is_string(array.type):
        return array
    if is_list(array.type):
        raise cells.refusal("only a feature of kind multi, sequence or vector reads lists")
    if not is_single(array.type):
        raise cells.refusal("that type can't be read, so store each part in a column of its own")
    if types.is_binary(array.type):
        return array.view(pa.string())
    if not types.is_floating(array.type):
        return array.cast(pa.string())
    values = array.to_numpy(False)
    exact = np.abs(values) < 2.0 ** (np.finfo(values.dtype).nmant + 1)
    cells.reject(~exact & ~np.isnan(values), "is a float too large to be an exact id")
    whole = exact & (values == np.floor(values))
    integers = pa.array(np.where(whole, values, 0).astype(np.int64)).cast(pa.string())
    return pc.if_else(whole, integers, pa.array(values, from_pandas=True).cast(pa.string()))


def any_texts(cells: Cells) -> pa.Array:
    """Like `texts`, for values that are no ids, so that a float may be of any size."""
    if types.is_floating(cells.array.type):
        return pa.array(cells.array.to_numpy(False), from_pandas=True).cast(pa.string())
    return texts(cells)


def blanks_as_nulls(array: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(pc.ascii_trim_whitespace(array), ""), None, array)


def keys(cells: Cells, missing: tuple[str, ...], respelled: bool) -> Keys:
    """If `respelled`, the keys are those of each id's usual spelling."""
    given = texts(cells)
    usual = usual_spelling(given, cells.array.type) if respelled else given
    usual_keys = text_keys(usual)
    given_keys = None if usual is given else text_keys(given)
    if missing:
        is_marker = np.isin(usual_keys, _keys_of(missing))
        if given_keys is not None:
            is_marker |= np.isin(given_keys, _keys_of(missing))
            given_keys[is_marker] = 0
        usual_keys[is_marker] = 0
    return Keys(usual_keys, as_given=given_keys)


@functools.cache
def _keys_of(words: tuple[str, ...]) -> np.ndarray:
    return text_keys(pa.array(words))


def numbers(cells: Cells, missing: tuple[str, ...] = ()) -> np.ndarray:
    """float64 values within float32's range. A missing value is NaN."""
    array = cells.array
    if types.is_string(array.type) and not missing:
        values = whole_numbers(array)
        if values is not None:
            return values
    if not (_is_number(array.type) or types.is_boolean(array.type)):
        array = _parsed(cells, missing)
    doubles = array if types.is_float64(array.type) else array.cast(pa.float64(), safe=False)
    values = doubles.to_numpy(False)
    for word in missing:
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            mark = float(word)
            may_be_rounded = mark % 1 or array.type == pa.float32()
            rounded = float(np.float32(mark)) if may_be_rounded else mark
            values = np.where((values == mark) | (values == rounded), np.nan, values)
    huge = np.abs(values) > FLOAT32_MAX
    if huge.any():
        cells.reject(huge, "is not a finite number")
        values = np.where(huge, np.nan, values)
    return values


def comma_numbers(cells: Cells, missing: tuple[str, ...] = ()) -> np.ndarray:
    """Like `numbers`, where text has a decimal comma and may have points between its thousands."""
    markers = tuple(word.replace(",", ".") for word in missing)
    if not (types.is_string(cells.array.type) or types.is_binary(cells.array.type)):
        return numbers(cells, markers)
    words = pc.ascii_lower(pc.ascii_trim_whitespace(printable(cells.array)))
    absent = pc.is_in(words, pa.array([*NO_NUMBER, *(word.lower() for word in missing)]))
    words = _booleans_as_digits(pc.if_else(absent, None, words))
    wrong = pc.invert(pc.match_substring_regex(words, COMMA_NUMBER)).fill_null(False)
    cells.reject(wrong.to_numpy(False), "is not a number, written as -1234,5 or -1.234,5")
    if cells.raw.chunk.dialect.format is FileFormat.JSONL:
        # Among strings, JSON's own numbers have become text too, and they have a decimal point.
        is_ambiguous = pc.match_substring_regex(words, r"^[^,.]*\.[^,.]*$").fill_null(False)
        problem = "may have a decimal point; store the whole column as JSON numbers, or null"
        cells.reject(is_ambiguous.to_numpy(False), problem)
    digits = pc.replace_substring(pc.if_else(wrong, None, words), ".", "")
    return numbers(cells.holding(pc.replace_substring(digits, ",", ".")), markers)


def numbers_among(cells: Cells) -> np.ndarray:
    """float64 values, with NaN for anything that is no number. No row is rejected."""
    array = cells.array
    if _is_number(array.type):
        return array.cast(pa.float64(), safe=False).to_numpy(False)
    array = texts(cells)
    values = whole_numbers(array)
    if values is not None:
        return values
    array = _booleans_as_digits(pc.ascii_lower(pc.ascii_trim_whitespace(printable(array))))
    array = pc.if_else(pc.match_substring_regex(array, NUMBER), array, None)
    return array.cast(pa.float64()).to_numpy(False)


def _is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))


def _booleans_as_digits(words: pa.Array) -> pa.Array:
    return pc.if_else(
        pc.equal(words, "true"), "1", pc.if_else(pc.equal(words, "false"), "0", words)
    )


def _parsed(cells: Cells, missing: tuple[str, ...]) -> pa.Array:
    array = texts(cells)
    with contextlib.suppress(pa.ArrowInvalid):
        if not missing and not pc.any(pc.equal(array[:100], "")).as_py():  # a failed cast is slow
            return array.cast(pa.float64())
    array = pc.ascii_lower(pc.ascii_trim_whitespace(printable(array)))
    absent = pc.is_in(array, pa.array([*NO_NUMBER, *(word.lower() for word in missing)]))
    array = pc.if_else(absent, None, array)
    with contextlib.suppress(pa.ArrowInvalid):
        return array.cast(pa.float64())
    array = _booleans_as_digits(array)
    wrong = pc.invert(pc.match_substring_regex(array, f"{NUMBER}|{_NOT_FINITE}")).fill_null(False)
    cells.reject(wrong.to_numpy(False), "is not a number, written as -1234.5")
    return pc.if_else(wrong, None, array).cast(pa.float64())


def distinct_texts(cells: Cells) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts, and the place of each cell among them."""
    coded = texts(cells).fill_null("").dictionary_encode()
    return printable(usual_spelling(coded.dictionary, cells.array.type)), coded.indices.to_numpy()

"""One spelling for the ids that tools print in several ways: UUIDs, times and floats.

A vocabulary holds the key of this spelling, and a hashed field hashes it. Stored models rest on
these rules, so their results must never change.
"""

import decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.base.compiled import compiled
from ctrdist.formats.arrays import text_buffers, with_uuids_as_text

_COLON, _PLUS, _MINUS, _POINT, _E, _ZERO, _NINE = b":+-.e09"
_LONG_FLOAT = 15
"""A float with more characters than this may be a float32 that was widened."""
_DATE = r"\d{4}-\d\d-\d\d"
_CLOCK = r"\d\d:\d\d:\d\d"
_FRACTION = r"(?:\.0+|(\.\d*[1-9])0*)?"
_ZONE = r"(?:Z|\+00:?00|([+-]\d\d):?(\d\d))?"
_TIME_RULES = {
    rf"^({_DATE})T({_CLOCK})": r"\1 \2",
    rf"^((?:{_DATE} )?{_CLOCK}){_FRACTION}{_ZONE}$": r"\1\2\3\4",
    rf"^({_DATE}) 00:00:00$": r"\1",
}


def usual_spelling(texts: pa.Array, kind: pa.DataType) -> pa.Array:
    """`texts` spells values of the type `kind`. Returns the same object if it needs no change."""
    if pa.types.is_integer(kind) or not len(texts):
        return texts
    if pa.types.is_decimal(kind):  # Arrow prints a zero with ten decimals as 0E-10
        return pc.replace_substring_regex(texts, r"^0E[+-]\d+$", "0")
    if pa.types.is_binary(kind):
        texts = with_uuids_as_text(texts.view(pa.binary())).view(pa.string())
    may_have_times, may_have_floats = _candidates(*text_buffers(texts))
    if may_have_times:
        for pattern, replacement in _TIME_RULES.items():
            texts = pc.replace_substring_regex(texts, pattern, replacement)
    if may_have_floats:
        texts = _without_exponents(_without_float32_noise(texts))
    return texts


@compiled(nogil=True)
def _candidates(starts: np.ndarray, content: np.ndarray, _: np.ndarray) -> tuple[bool, bool]:
    """Whether any text may be a time, and whether any may be a float with an exponent or with
    many digits. It looks at a few bytes of each, which is far faster than a regex."""
    has_punctuation = False
    column = content[starts[0] : starts[-1]]
    for i in range(len(column)):  # the CPU tests many bytes at once here, and most ids have none
        has_punctuation |= (column[i] < _ZERO) | (column[i] == _COLON)
    if not has_punctuation:
        return False, False
    times = floats = False
    for row in range(len(starts) - 1):
        start, stop = np.int64(starts[row]), np.int64(starts[row + 1])
        length = stop - start
        if length < 4:
            continue
        if length >= 8 and content[start + 2] == _COLON and content[start + 5] == _COLON:
            times = True
        if length >= 19 and content[start + 13] == _COLON and content[start + 16] == _COLON:
            times = True
        for sign in (stop - 2, stop - 3):
            is_sign = (content[sign] == _PLUS) | (content[sign] == _MINUS)
            if is_sign and content[sign - 1] == _E:
                floats = True
        if length > _LONG_FLOAT:
            for point in range(start + 1, start + 9):
                if content[point] == _POINT and _ZERO <= content[point - 1] <= _NINE:
                    floats = True
    return times, floats


def _without_exponents(texts: pa.Array) -> pa.Array:
    """Arrow, pandas and Polars each turn to an exponent at another size."""
    chosen = pc.match_substring_regex(texts, r"^-?\d(\.\d+)?e[+-]\d\d?$").fill_null(False)
    if not chosen.true_count:
        return texts
    spelled = [format(decimal.Decimal(text), "f") for text in texts.filter(chosen).to_pylist()]
    return pc.replace_with_mask(texts, chosen, pa.array(spelled))


def _without_float32_noise(texts: pa.Array) -> pa.Array:
    """Python prints the float32 4.99 as 4.989999771118164."""
    is_fraction = pc.match_substring_regex(texts, r"^-?\d{1,7}\.\d+(e-\d\d?)?$")
    long = pc.and_(pc.greater(pc.binary_length(texts), _LONG_FLOAT), is_fraction).fill_null(False)
    if not long.true_count:
        return texts
    doubles = pc.if_else(long, texts, None).cast(pa.float64())
    singles = doubles.cast(pa.float32())
    return pc.if_else(pc.equal(singles, doubles).fill_null(False), singles.cast(pa.string()), texts)

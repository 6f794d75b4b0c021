"""Guesses the feature kind of a column from a sample, or why it is to be left out."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.features import cells
from ctrdist.formats.arrays import is_list
from ctrdist.suggest import lists
from ctrdist.suggest.cycles import FEW_ROWS, TOO_MANY_ROWS
from ctrdist.suggest.sample import Sample
from ctrdist.suggest.schemas import MISSING_MARK
from ctrdist.suggest.texts import Guess, TextColumn

HASH_FROM_VALUES = 2_000_000
"""A column that is expected to hold more values is hashed, which needs no counting."""
_MOST = 0.9
"""A column is of a kind if more than this share of its values are."""
_MOST_MARKERS = 5
_LONGEST_SCALE = 300
_QUANTILES: dict[str, object] = {"kind": "numeric", "buckets": "ranked"}
_COMMA_QUANTILES = _QUANTILES | {"decimal": ","}

ID_NAME = re.compile(r"(^|[\W_])(ids?|zip|code|key|user|item)($|[\W_])", re.I)
_INDEX_NAME = re.compile(r"(row_?)?id|index|idx|unnamed: \d+", re.I)
TIME_NAME = re.compile(r"time|date|^ts$", re.I)
_MARKER = re.compile(r"#.*|\D*")
"""What may stand for "none" among numbers: a spreadsheet's error, or text without a digit."""

_ISO_DATE = r"^\d{4}-\d\d-\d\d"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_YEAR = r"(19|20)\d\d"
_OTHER_DATE = (
    rf"^(\d\d?/\d\d?/\d\d|\d\d?[-/.]\d\d?[-/.]{_YEAR}|{_YEAR}[-/.]\d\d?[-/.]\d\d?"
    rf"|\d\d?[- ]{_MONTH}[- ]({_YEAR}|\d\d)|{_MONTH} \d\d?,? {_YEAR})($|,? +\d\d?:\d\d|T\d)"
)
_COMMA_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(,\d{3})+$"
_POINT_THOUSANDS = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+$"
_UNIT = r"[\p{Sc}%]"
_DIGIT_GROUPS = r"\d{1,3}([,.' \x{a0}\x{202f}\x{2019}]\d{3})+"
_FORMATTED_NUMBER = rf"^[-+\x{{2212}}(]?{_UNIT}? ?-?({_DIGIT_GROUPS}|\d+)([.,]\d+)?\pZ?{_UNIT}?\)?$"
_ROUNDED = r"^\d([.,]\d{1,6})?E\+(09|1\d)$"
"""How a spreadsheet saves a long whole number."""

TIME = Guess(
    why="a time, whose values don't come again; `kind: time` reads its hour and weekday, and "
    "data.split can go by it"
)


def guess_feature(name: str, sample: Sample) -> Guess:
    array = sample.columns[name]
    if re.fullmatch(r"__index_level_\d+__", name):
        return Guess(why="the index of a pandas frame")
    if is_list(array.type):
        return lists.guess_typed(name, sample) or _constant(sample)
    if not cells.is_single(array.type):
        return Guess(why=f"no feature reads its type, {str(array.type)[:100]!r}")
    column = TextColumn(name, sample)
    if column.is_constant:
        return _constant(sample)
    return (
        lists.guess_printed(column)
        or _as_time(column)
        or _as_index(column)
        or _as_numbers(column)
        or _as_formatted_numbers(column)
        or lists.guess_joined(column)
        or _as_ids(column)
    )


def guess_ids(name: str, sample: Sample) -> Guess:
    """For a column that is known to hold ids."""
    return _categories(TextColumn(name, sample))


def _constant(sample: Sample) -> Guess:
    rows = "every row" if sample.whole else "every row of the sample"
    return Guess(why=f"it is the same in {rows}")


def _as_time(column: TextColumn) -> Guess | None:
    if column.share(_ISO_DATE) > _MOST:
        return TIME
    if column.share(f"{_ISO_DATE}|{_OTHER_DATE}") > _MOST:
        return Guess(
            why=f"dates such as {column.example(_OTHER_DATE)}, a form that isn't read; written as "
            "2024-03-31, they suit `kind: time` and data.split.column"
        )
    return None


def _as_index(column: TextColumn) -> Guess | None:
    return _row_id(column) if column.is_unique and _INDEX_NAME.fullmatch(column.name) else None


def _as_numbers(column: TextColumn) -> Guess | None:
    is_number = column.matches(cells.NUMBER)
    is_comma_number = column.matches(cells.COMMA_NUMBER)
    has_comma = _decimal_commas(column)
    if has_comma.any():
        doubt = f"took {column.values[int(has_comma.argmax())].as_py()!r} for one number"
        guess = Guess(_COMMA_QUANTILES, "numbers with a decimal comma", doubt)
        return _with_strays(column, is_comma_number, guess)
    if _has_points_between_thousands(column):
        doubt = (
            f"took the point in {column.example(_POINT_THOUSANDS)} for that between thousands, as "
            "other columns have decimal commas"
        )
        guess = Guess(_COMMA_QUANTILES, "numbers with points between thousands", doubt)
        return _with_strays(column, is_comma_number, guess)
    if is_number.mean() <= _MOST:
        return None
    return _with_strays(column, is_number, _amounts_or_ids(column, column.values.filter(is_number)))


def _decimal_commas(column: TextColumn) -> np.ndarray:
    """Which values can only be read with a decimal comma, if the column is of such numbers."""
    is_comma_number = column.matches(cells.COMMA_NUMBER)
    has_comma = is_comma_number & ~column.matches(f"{cells.NUMBER}|{_COMMA_THOUSANDS}")
    is_usual = has_comma.any() and is_comma_number.mean() > _MOST and has_comma.mean() > 0.05
    return has_comma & is_usual


def _has_points_between_thousands(column: TextColumn) -> bool:
    """`2.500` alone is 2.5, but it is 2,500 in a file whose other numbers have decimal commas."""
    is_grouped = column.matches(_POINT_THOUSANDS)
    has_other_point = column.matches(cells.NUMBER) & column.matches(r"\.") & ~is_grouped
    if not is_grouped.any() or has_other_point.any() or column.share(cells.COMMA_NUMBER) <= _MOST:
        return False
    sample = column.sample
    if not sample.is_stored_as_text(column.name):
        return False
    texts = filter(sample.is_stored_as_text, sample.columns)
    return any(_decimal_commas(TextColumn(name, sample)).any() for name in texts)


def _amounts_or_ids(column: TextColumn, texts: pa.Array) -> Guess:
    x = texts.cast(pa.float64()).to_numpy()
    if (x != np.floor(x)).any():
        return Guess(_QUANTILES, "numbers")
    if TIME_NAME.search(column.name) and x.min() > 1e7:
        return TIME
    if column.is_unique and (np.diff(x) > 0).mean() > 0.99:
        return Guess(why="a row number: it rises from row to row")
    if ID_NAME.search(column.name) or column.share(r"^0\d") or np.abs(x).max() > 2**40:
        is_inexact = (np.abs(x) >= 2**53) & pc.match_substring(texts, "e").to_numpy(False)
        is_inexact |= pc.match_substring_regex(texts, _ROUNDED).to_numpy(False)
        if is_inexact.any():
            example = texts[int(is_inexact.argmax())].as_py()
            return Guess(why=f"ids that have lost digits, such as {example!r}; save them as text")
        return _as_ids(column)
    ids = _categories(column)
    _, counts = np.unique(x, return_counts=True)
    distinct = len(counts)
    if distinct <= 32:
        return ids
    if 2 * distinct > np.ptp(x) and not column.is_unique and not _is_a_scale(counts):
        return Guess(ids.settings, ids.why, "whole numbers with few gaps, taken for ids")
    return Guess(_QUANTILES, "numbers", "whole numbers, taken for amounts and not for ids")


def _is_a_scale(counts: np.ndarray) -> bool:
    """Whether sorted values with these counts look like ages or years: there are not many, and
    each is about as frequent as the next."""
    if len(counts) > _LONGEST_SCALE:
        return False
    logs = np.log(counts)
    return bool(np.square(np.diff(logs)).mean() < logs.var() / 4)


def _with_strays(column: TextColumn, is_number: np.ndarray, guess: Guess) -> Guess:
    """Amends the `guess` for the column's numbers, if other values are among them."""
    if is_number.all() or not guess.settings:
        return guess
    strays = pc.unique(column.values.filter(~is_number)).to_pylist()
    place = column.sample.place(int(column.rows[is_number.argmin()]))
    named = f"{strays[0][:40]!r} in {place} is not a number"
    if guess.settings.get("kind") == "numeric":
        if len(strays) <= _MOST_MARKERS and all(map(_MARKER.fullmatch, strays)):
            markers = [*strays, MISSING_MARK] if column.has_missing_mark else strays
            doubt = f"{named}, so the feature's `missing` lists it"
            return Guess(guess.settings | {"missing": markers}, guess.why, doubt)
        has_fractions = "decimal" in guess.settings or column.share(r"\.\d") > 0.5
        if has_fractions and column.is_mostly_distinct:
            doubt = f"{named}; mend it, list it in `missing`, or set data.max_bad_share"
            return Guess(guess.settings, guess.why, doubt)
    ids = _as_ids(column)
    doubt = f"mostly numbers, but {named}; if it means none, see `missing`"
    return Guess(ids.settings, ids.why, doubt)


def _as_formatted_numbers(column: TextColumn) -> Guess | None:
    """Such as `$5`, `12%` or `1,234`, whose comma may set off thousands or decimals."""
    is_formatted = column.matches(_FORMATTED_NUMBER)
    is_plain = column.matches(cells.NUMBER)
    if (is_formatted | is_plain).mean() <= _MOST:
        return None
    example = column.values[int((is_formatted & ~is_plain).argmax())].as_py()
    problem = f"numbers such as {example!r}, a form that isn't read; write them as 1234.5"
    if column.is_mostly_distinct:
        return Guess(why=problem)
    ids = _categories(column)
    return Guess(ids.settings, ids.why, f"taken for categories: {problem}")


def _as_ids(column: TextColumn) -> Guess:
    return _row_id(column) if column.is_unique else _categories(column)


def _row_id(column: TextColumn) -> Guess:
    rows = "every row" if column.sample.whole else "every row of the sample"
    return Guess(why=f"a row id: {rows} has another value, such as {column.example('')}")


def _categories(column: TextColumn) -> Guess:
    """Picks `hash_size` or `min_count` from an estimate of the number of distinct values.

    The estimate is Heaps' law, whose exponent is the fraction of distinct values that were seen
    once.
    """
    sample = column.sample
    growth = (column.counts == 1).mean()
    expected = len(column.counts) * (sample.rows / sample.size) ** growth
    why = f"{len(column.counts):,} values in the sample"
    if expected > HASH_FROM_VALUES:
        rounded = int(float(f"{expected:.0e}"))
        return Guess({"hash_size": min(rounded, 10_000_000)}, why)
    if growth <= 0.1 or sample.rows < FEW_ROWS:
        return Guess({"min_count": 1}, why)
    return Guess({"min_count": 4 if sample.rows < TOO_MANY_ROWS else 10}, why)

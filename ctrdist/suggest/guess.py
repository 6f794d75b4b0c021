"""Guesses the label column, and the feature kind of every other column, from a sample."""

import contextlib
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.errors import JobError, suggestion
from ctrdist.features import cells
from ctrdist.features.bags import is_pair
from ctrdist.features.printed import LOOKS_PRINTED, printed_items
from ctrdist.features.vectors import split_floats
from ctrdist.formats.arrays import flattened, is_list
from ctrdist.formats.columns import fold, positions
from ctrdist.objectives.binary import NEGATIVE, POSITIVE, label_word
from ctrdist.suggest.sample import Sample

MISSING_MARK = "?"
HASH_FROM_VALUES = 2_000_000
"""A column that is expected to hold more values is hashed, which needs no counting."""
_LABEL_NAMES = ("label", "click", "clicked", "is_click", "clk", "target", "y")
_ID_NAME = re.compile(r"(^|[\W_])(ids?|zip|code|key|user|item)($|[\W_])|^c\d+$", re.I)
_INDEX_NAME = re.compile(r"(row_?)?id|index|idx|unnamed: \d+", re.I)


@dataclass(frozen=True)
class Guess:
    settings: dict[str, Any] = field(default_factory=dict)
    """Job keys. A column that is left out has none."""
    why: str = ""
    doubt: str = ""


def guess_label(sample: Sample, given: str | None, positive: str | None) -> Guess:
    name, doubt = (_named(sample, given), "") if given is not None else _likely_label(sample)
    words = _label_words(sample.columns[name])
    shown = {word: text for text, word in _spellings(sample.columns[name]).items()}
    settings: dict[str, Any] = {"label": name}
    if not words:
        raise JobError(f"the column {name!r} holds no labels; `ctrdist predict` scores such rows")
    if positive is None and set(words) <= {*POSITIVE, *NEGATIVE}:
        return Guess(settings, doubt=doubt)
    if positive is None and all(re.match(cells.NUMBER, w) and 0 <= float(w) <= 1 for w in words):
        doubt = (
            f"the label {name!r} lies between 0 and 1, so it is taken for a click rate; name the "
            "impressions in data.weight, or set `task: regression`"
        )
        return Guess(settings, doubt=doubt)
    if positive is None and len(words) == 2:
        positive = shown[words.most_common()[-1][0]]
        doubt += f"{'; ' * bool(doubt)}took {positive!r}, the rarer label, for a click (--positive)"
    if positive is None and all(re.match(cells.NUMBER, word) for word in words):
        doubt = f"the label {name!r} holds {len(words):,} numbers, so the task is regression"
        return Guess(settings | {"task": "regression"}, doubt=doubt)
    if positive is None:
        raise JobError(
            f"the column {name!r} holds {len(words):,} values, such as {next(iter(shown))!r}; name "
            "that of a click with --positive, or another column with --label (the first is 0)"
        )
    if label_word(positive) not in words and sample.whole:
        hint = suggestion(positive, shown.values())
        raise JobError(f"--positive: the column {name!r} never holds {positive!r}; {hint}")
    others = [shown[word] for word in words if word != label_word(positive)]
    settings |= {"positive": positive} | ({"negative": others[0]} if len(others) == 1 else {})
    return Guess(settings, doubt=doubt)


def guess_feature(name: str, sample: Sample) -> Guess:
    column = sample.columns[name]
    if re.fullmatch(r"__index_level_\d+__", name):
        return Guess(why="the index of a pandas frame")
    if is_list(column.type):
        return _bag(column, sample)
    if not cells.is_single(column.type):
        return Guess(why="its type can't be read")
    column = pc.utf8_trim_whitespace(column)
    values = column.filter(_present(column))
    counts = pc.value_counts(values).field("counts").to_numpy()
    if not len(values) or (len(counts) == 1 and len(values) == len(column)):
        return _constant(sample)
    if printed := _printed_vector(values) or _printed_bag(values):
        return printed
    unique = 20 <= len(counts) == len(column)
    numeric = pc.match_substring_regex(values, cells.NUMBER).to_numpy(False)
    if re.fullmatch(r"I\d+", name) and numeric.all():
        return Guess({"kind": "numeric", "buckets": "log_squared"}, "counts")
    if _share(values, r"^\d{4}-\d\d-\d\d") == 1:
        return Guess(why="a time, whose values don't come again; data.split can go by it")
    if unique and (_INDEX_NAME.fullmatch(name) or not numeric.all()):
        sure = _INDEX_NAME.fullmatch(name) or sample.whole
        doubt = "" if sure else "left out, as no value comes twice in the sample"
        return Guess(why="a row id: every row has another value", doubt=doubt)
    ids = Guess(_ids(counts, sample), f"{len(counts):,} values in the sample")
    if numeric.all():
        return _numbers(name, values, ids, unique)
    if _share(values, r"^\d+:[-+.\deE]+( +\d+:[-+.\deE]+)+$") > 0.5:
        return Guess({"kind": "multi", "separator": " ", "value_separator": ":"}, "id:value pairs")
    for separator in "|^;":
        if _share(values, re.escape(separator)) > 0.05:
            settings = {"kind": "multi", "separator": separator, "pooling": "mean"}
            return Guess(settings, "lists", f"taken for lists, split at {separator!r}")
    if _share(values, r"^-?[\d.]+,\d+$") > 0.3:
        return Guess(ids.settings, ids.why, "taken for categories; write numbers as 1234.5")
    if numeric.mean() > 0.9:
        stray = values.filter(~numeric)[0].as_py()
        doubt = f"mostly numbers, but taken for categories; if {stray!r} means none, see `missing`"
        return Guess(ids.settings, ids.why, doubt)
    return ids


def _numbers(name: str, values: pa.Array, as_ids: Guess, unique: bool) -> Guess:
    x = values.cast(pa.float64()).to_numpy()
    distinct, quantiles = len(np.unique(x)), {"kind": "numeric", "buckets": 32}
    if (x != np.floor(x)).any():
        return Guess(quantiles, "numbers")
    if re.search(r"time|date|^ts$", name, re.I) and x.min() > 1e7:
        return Guess(why="a time, whose values don't come again; data.split can go by it")
    if unique and (np.diff(x) > 0).mean() > 0.99:
        return Guess(why="a row number: it rises from row to row")
    if _ID_NAME.search(name) or _share(values, r"^0\d") or np.abs(x).max() > 2**40:
        return Guess(why="a row id: every row has another value") if unique else as_ids
    if distinct <= 32:
        return as_ids
    if 2 * distinct > np.ptp(x) and not unique:
        return Guess(as_ids.settings, as_ids.why, "whole numbers with few gaps, taken for ids")
    return Guess(quantiles, "numbers", "whole numbers, taken for amounts and not for ids")


def _bag(column: pa.Array, sample: Sample) -> Guess:
    lengths, items = flattened(column)
    if not (longest := int(lengths.max())):
        return _constant(sample)
    if sample.format == "libffm" or (is_pair(items.type) and _has_numbers(items.field("value"))):
        return Guess({"kind": "multi", "value_separator": ":"}, "id:value pairs")
    if sample.format == "libsvm":
        slots = longest if sample.whole else math.ceil(1.25 * longest)
        settings: dict[str, Any] = {"kind": "multi", "value_separator": ":"}
        if slots > 256:
            return Guess(settings, "", "too many ids for slots, so summed; make fields by id_range")
        doubt = f"a slot for each of up to {slots} ids; a longer row is refused"
        settings |= {"pooling": "slots", "max_length": slots}
        return Guess(settings, "id:value pairs", doubt)
    if pa.types.is_floating(items.type) and (vector := _vector(lengths, items)):
        return vector
    while is_list(items.type):
        _, items = flattened(items)
    if not cells.is_single(items.type) or _has_fractions(items):
        return Guess(why="its lists hold no ids", doubt="left out; if it weights ids, see `values`")
    return Guess({"kind": "multi", "pooling": "mean"}, f"lists of up to {longest:,} in the sample")


def _vector(lengths: np.ndarray, floats: pa.Array) -> Guess | None:
    """Floats that aren't whole, and nearly always equally many."""
    rows = np.bincount(lengths[lengths > 0])
    if not _has_fractions(floats) or rows.max() < 0.9 * rows.sum():
        return None
    return Guess({"kind": "vector", "length": int(rows.argmax())}, "lists of floats")


def _printed_vector(values: pa.Array) -> Guess | None:
    if _share(values, r"^[\[({]?\s*[-+.\deE]+([\s,|]+[-+.\deE]+)+\s*[\])}]?$") < 0.9:
        return None
    if _share(values, r"^-?[\d.]+,\d+$") > 0.3:  # numbers with a decimal comma
        return None
    with contextlib.suppress(pa.ArrowInvalid):
        lengths, items = flattened(split_floats(values[:1000], "|"))
        return _vector(lengths, items.cast(pa.float64()))
    return None


def _has_numbers(items: pa.Array) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(is_kind(items.type) for is_kind in kinds)


def _has_fractions(items: pa.Array) -> bool:
    """pandas turns integer ids into floats if one is missing."""
    return pa.types.is_floating(items.type) and bool(
        (np.nan_to_num(items.to_numpy(False)) % 1).any()
    )


def _printed_bag(values: pa.Array) -> Guess | None:
    if _share(values, LOOKS_PRINTED) < 1:
        return None
    shown = values[:1000].to_pylist()
    for settings in ({"pooling": "mean"}, {"value_separator": ":"}):
        with contextlib.suppress(ValueError):
            lists = [printed_items(cell, "|", settings.get("value_separator")) for cell in shown]
            if all(items == [cell] for items, cell in zip(lists, shown, strict=True)):
                return None  # ids in brackets
            return Guess({"kind": "multi", **settings}, "printed lists")
    return None


def _constant(sample: Sample) -> Guess:
    doubt = "" if sample.whole else "left out, as it is the same in every row of the sample"
    return Guess(why="it is the same in every row", doubt=doubt)


def _ids(counts: np.ndarray, sample: Sample) -> dict[str, Any]:
    """Picks `hash_size` or `min_count` from an estimate of the number of distinct values.

    The estimate is Heaps' law, whose exponent is the fraction of distinct values that were seen
    once.
    """
    growth = (counts == 1).sum() / max(len(counts), 1)
    expected = len(counts) * (sample.rows / sample.size) ** growth
    if expected > HASH_FROM_VALUES:
        return {"hash_size": min(int(float(f"{expected:.0e}")), 10_000_000)}
    return {"min_count": 10 if sample.rows > 20_000 else 2} if growth > 0.1 else {"min_count": 1}


def _named(sample: Sample, given: str) -> str:
    if re.fullmatch(r"-?\d+", given) and given not in sample.names:
        if not -len(sample.names) <= int(given) < len(sample.names):
            last = len(sample.names) - 1
            raise JobError(f"--label: positions go from 0 to {last}, and -1 is the last")
        given = sample.names[int(given)]
    names = list(sample.columns)
    return names[positions("the data", [given], names)[given]]


def _likely_label(sample: Sample) -> tuple[str, str]:
    by_name = {fold(name): name for name in sample.columns}
    if named := [by_name[name] for name in _LABEL_NAMES if name in by_name]:
        return named[0], ""
    binary = [name for name, column in sample.columns.items() if len(_label_words(column)) == 2]
    ends = [name for name in (sample.names[0], sample.names[-1]) if name in binary]
    if not ends or "I1" in sample.names:
        raise JobError(
            "no column looks like the label; name it with --label. Rows without one can't be "
            "trained on, but `ctrdist predict` scores them"
        )
    return ends[0], f"took {ends[0]!r} for the label (--label)"


def _spellings(column: pa.Array) -> dict[str, str]:
    if not cells.is_single(column.type):
        return {}
    texts = pc.unique(column.drop_null()).to_pylist()
    return {text.strip(): label_word(text) for text in texts if text.strip()}


def _label_words(column: pa.Array) -> Counter[str]:
    words = _spellings(column)
    texts = column.drop_null().to_pylist() if words else []
    return Counter(words[text.strip()] for text in texts if text.strip())


def _present(texts: pa.Array) -> pa.Array:
    absent = pa.array([*cells.NO_NUMBER, MISSING_MARK])
    return pc.and_(texts.is_valid(), pc.invert(pc.is_in(pc.utf8_lower(texts), absent)))


def _share(texts: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(texts, pattern)).as_py() or 0)

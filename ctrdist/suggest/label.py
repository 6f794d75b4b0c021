"""Guesses the label column from a sample, and what its values mean."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.errors import JobError, suggestion
from ctrdist.features import cells
from ctrdist.formats.columns import fold, positions
from ctrdist.objectives.binary import NEGATIVE, POSITIVE, label_word
from ctrdist.suggest.sample import Sample

_LABEL_NAMES = ("label", "click", "clicked", "is_click", "clk", "target", "y")


@dataclass(frozen=True)
class LabelGuess:
    column: str
    is_regression: bool = False
    positive: str | None = None
    negative: str | None = None
    doubt: str = ""

    @property
    def settings(self) -> dict[str, str]:
        """The keys that `data` and a task have in common."""
        keys = {"label": self.column, "positive": self.positive, "negative": self.negative}
        return {key: value for key, value in keys.items() if value is not None}

    def clicks(self, sample: Sample) -> np.ndarray:
        """For a binary label. See `clicks_in`."""
        positive = None if self.positive is None else [self.positive]
        return clicks_in(sample.columns[self.column], positive)


class _Choice(NamedTuple):
    column: str
    doubt: str = ""


def guess_label(sample: Sample, given: str | None, positive: str | None) -> LabelGuess:
    choice = _likely_label(sample) if given is None else _Choice(_named(sample, given))
    if not choice:
        raise JobError(
            "no column looks like the label; name it with --label, or for retrieval name --user "
            "and --item. Other rows can't be trained on, but `ctrdist predict` scores them"
        )
    name, doubt = choice
    words = _label_words(sample.columns[name])
    shown = {word: text for text, word in _spellings(sample.columns[name]).items()}
    if not words:
        raise JobError(f"the column {name!r} holds no labels; `ctrdist predict` scores such rows")
    if positive is None:
        are_numbers = all(re.match(cells.NUMBER, word) for word in words)
        if set(words) <= {*POSITIVE, *NEGATIVE}:
            return LabelGuess(name, doubt=doubt)
        if are_numbers and all(0 <= float(word) <= 1 for word in words):
            doubt = (
                f"the label {name!r} lies between 0 and 1, so it is taken for a click rate; name "
                "the impressions in data.weight, or set `task: regression`"
            )
            return LabelGuess(name, doubt=doubt)
        if are_numbers and len(words) != 2:
            doubt = f"the label {name!r} holds {len(words):,} numbers, so the task is regression"
            return LabelGuess(name, is_regression=True, doubt=doubt)
        if len(words) != 2:
            raise JobError(
                f"the column {name!r} holds {len(words):,} values, such as {next(iter(shown))!r}; "
                "name that of a click with --positive, or another column with --label (the first "
                "is 0)"
            )
        rarer, _ = words.most_common()[-1]
        positive = shown[rarer]
        took = f"took {positive!r}, the rarer label, for a click (--positive)"
        doubt = f"{doubt}; {took}" if doubt else took
    if label_word(positive) not in words and sample.whole:
        hint = suggestion(positive, shown.values())
        raise JobError(f"--positive: the column {name!r} never holds {positive!r}; {hint}")
    others = [shown[word] for word in words if word != label_word(positive)]
    negative = others[0] if len(others) == 1 else None
    return LabelGuess(name, positive=positive, negative=negative, doubt=doubt)


def rarer_share(sample: Sample, label: LabelGuess) -> float | None:
    """The share of the rarer of a binary label's two values. None for any other label."""
    words = _label_words(sample.columns[label.column])
    if label.is_regression or not (label.positive or set(words) <= {*POSITIVE, *NEGATIVE}):
        return None
    rate = float(np.nanmean(label.clicks(sample)))
    return min(rate, 1 - rate)


def clicks_in(texts: pa.Array, positive: Sequence[str] | None) -> np.ndarray:
    """1 for a click, 0 for none, and NaN for an empty label."""
    click_words = set(map(label_word, positive)) if positive else POSITIVE
    coded = texts.fill_null("").dictionary_encode()
    words = [label_word(text) for text in coded.dictionary.to_pylist()]
    meanings = np.array([word in click_words if word else np.nan for word in words], float)
    return meanings[coded.indices.to_numpy()]


def _named(sample: Sample, given: str) -> str:
    """The column of this name, or else at this position."""
    if re.fullmatch(r"-?\d+", given) and given not in sample.names:
        if not -len(sample.names) <= int(given) < len(sample.names):
            last = len(sample.names) - 1
            raise JobError(f"--label: positions go from 0 to {last}, and -1 is the last")
        given = sample.names[int(given)]
    names = list(sample.columns)
    return names[positions("the data", [given], names)[given]]


def has_a_label(sample: Sample) -> bool:
    return _likely_label(sample) is not None


def _likely_label(sample: Sample) -> _Choice | None:
    by_name = {fold(name): name for name in sample.columns}
    named = [by_name[name] for name in _LABEL_NAMES if name in by_name]
    if named:
        return _Choice(named[0])
    ends = [name for name in (sample.names[0], sample.names[-1]) if name in sample.columns]
    binary = [name for name in ends if len(_label_words(sample.columns[name])) == 2]
    if not binary or "I1" in sample.names:
        return None
    return _Choice(
        binary[0], f"took {binary[0]!r} for the label (--label, or --user and --item for retrieval)"
    )


def _spellings(column: pa.Array) -> dict[str, str]:
    """The label word for each text in the column."""
    if not cells.is_single(column.type):
        return {}
    texts = pc.unique(column.drop_null()).to_pylist()
    return {text.strip(): label_word(text) for text in texts if text.strip()}


def _label_words(column: pa.Array) -> Counter[str]:
    words = _spellings(column)
    texts = column.drop_null().to_pylist() if words else []
    return Counter(words[text.strip()] for text in texts if text.strip())

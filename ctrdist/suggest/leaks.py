"""Finds columns that give the label away, such as a purchase that only a click can lead to."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.features.cells import NUMBER
from ctrdist.objectives.binary import POSITIVE, label_word
from ctrdist.suggest.sample import Sample

_PURE = 0.99
_CHANCE = math.log(1e-9)
_ADVICE = "; remove it unless it is known before the label is"


def leaks(sample: Sample, target: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """A warning for each of these columns that needs one. `target` holds the label's job keys."""
    texts, binary = sample.columns[target["label"]], target.get("task") != "regression"
    labels = _as_numbers(texts)
    if "positive" not in target and ((labels > 0) & (labels < 1)).any():  # rates
        binary = False
    if binary:
        positive = {label_word(target["positive"])} if "positive" in target else POSITIVE
        words = [label_word(text or "") for text in texts.to_pylist()]
        labels = np.array([word in positive if word else np.nan for word in words], float)
    single = (name for name in names if sample.columns[name].type == pa.string())
    found = {name: _leak_in(sample.columns[name], labels, binary) for name in single}
    return {name: warning for name, warning in found.items() if warning}


def _as_numbers(texts: pa.Array) -> np.ndarray:
    texts = pc.ascii_trim_whitespace(texts)
    numbers = pc.if_else(pc.match_substring_regex(texts, NUMBER), texts, None)
    return numbers.cast(pa.float64()).to_numpy(False)


def _leak_in(values: pa.Array, labels: np.ndarray, binary: bool) -> str:
    known = ~np.isnan(labels)
    if _ranks_alike(_as_numbers(values), labels, binary):
        return "may give the label away, as it sorts the rows by their label" + _ADVICE
    if not binary or not 0 < labels[known].mean() < 1:
        return ""
    coded = values.filter(known).fill_null("").dictionary_encode()
    codes, labels = coded.indices.to_numpy(), labels[known]
    counts = np.bincount(codes)
    # Each value by itself, and then all but the most frequent: a click's time, or its dwell time.
    for groups in (codes, codes != counts.argmax()):
        for label in (1, 0):
            if (pure := _pure_groups(groups, labels == label)).any():
                example = f"is {coded.dictionary[int(pure.argmax())].as_py()[:40]!r}"
                if groups is not codes:
                    usual = coded.dictionary[int(counts.argmax())].as_py()[:40]
                    example = f"is {'not ' * bool(pure[1])}{repr(usual) if usual else 'empty'}"
                outcome = "positive" if label else "negative"
                return (
                    f"may give the label away: where it {example}, the label is {outcome}{_ADVICE}"
                )
    return ""


def _pure_groups(groups: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The groups whose rows are all hits, beyond chance, if together they hold enough of the hits.

    A flag needs to hold few of the rarer label's rows. Among many values, some are pure by nature.
    """
    sizes, pure_rows = np.bincount(groups, minlength=2), np.bincount(groups, hits, 2)
    unlikely = pure_rows * math.log(hits.mean()) + math.log(len(sizes)) < _CHANCE
    pure = unlikely & (pure_rows >= _PURE * sizes)
    needed = 0.9 if hits.mean() > 0.7 else 0.01 if len(sizes) <= 3 else 0.5
    return pure & (pure_rows[pure].sum() >= needed * hits.sum())


def _ranks_alike(numbers: np.ndarray, labels: np.ndarray, binary: bool) -> bool:
    both = ~np.isnan(numbers) & ~np.isnan(labels)
    x, y = numbers[both], labels[both]
    if (
        len(x) < max(50, len(labels) / 2)
        or not np.ptp(x)
        or not np.ptp(y)
        or (binary and min(y.sum(), (1 - y).sum()) < 10)
    ):
        return False
    if not binary:
        return bool(abs(np.corrcoef(_ranks(x), _ranks(y))[0, 1]) > _PURE)
    auc = (_ranks(x)[y == 1].mean() - (y.sum() + 1) / 2) / (1 - y).sum()
    return bool(max(auc, 1 - auc) > _PURE)


def _ranks(x: np.ndarray) -> np.ndarray:
    """From 1, and the mean rank for ties."""
    return np.mean([pc.rank(pa.array(x), tiebreaker=side) for side in ("min", "max")], axis=0)

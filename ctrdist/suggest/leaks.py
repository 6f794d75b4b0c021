"""Finds columns that give the label away, such as a purchase that only a click can lead to."""

import contextlib
import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.features.printed import LOOKS_PRINTED, printed_items
from ctrdist.formats.arrays import flattened, is_list, printable
from ctrdist.formats.files import Span, find_files
from ctrdist.formats.parse import parse
from ctrdist.suggest.label import LabelGuess, clicks_in
from ctrdist.suggest.reading import chunks
from ctrdist.suggest.sample import Sample, sampled_column
from ctrdist.suggest.texts import Guess

_PURE = 0.99
_CHANCE = math.log(1e-9)
_ADVICE = "remove it unless it is known before the label is"
_ROWS_PER_CLASS = 500
"""How many histories of clicked rows are searched for their candidate, and as many of others."""
_FEWEST_ROWS = 20


class _Histories(NamedTuple):
    """The lists of some sampled rows."""

    rows: np.ndarray
    items: pa.Array
    owners: np.ndarray
    """For each item, its list's place in `rows`."""

    def share_holding(self, candidates: pa.Array) -> float:
        """How many of the lists hold their own row's candidate."""
        is_candidate = pc.equal(self.items, candidates.take(self.rows[self.owners]))
        holders = self.owners[is_candidate.fill_null(False).to_numpy(False)]
        return len(np.unique(holders)) / len(self.rows)


def leaks(sample: Sample, label: LabelGuess, guesses: Mapping[str, Guess]) -> list[str]:
    """A warning for each column of a feature that needs one."""
    texts = sample.columns[label.column]
    labels = _as_numbers(texts)
    are_rates = label.positive is None and ((labels > 0) & (labels < 1)).any()
    is_binary = not (label.is_regression or are_rates)
    if is_binary:
        labels = label.clicks(sample)
    features = {name: guess.settings for name, guess in guesses.items() if guess.settings}
    warnings = []
    for name in features:
        if sample.columns[name].type == pa.string():
            evidence = _evidence_in(sample.columns[name], labels, is_binary)
            if evidence:
                warnings.append(f"{name!r} may give the label away{evidence}; {_ADVICE}")
    candidates = {
        name: sample.columns[name] for name, keys in features.items() if "kind" not in keys
    }
    for name, keys in features.items():
        if is_binary and keys.get("kind") == "multi" and "value_separator" not in keys:
            separator = str(keys.get("separator", "|"))
            warnings += _history_leaks(name, sample.columns[name], separator, candidates, labels)
    return warnings


def history_leaks(job: Job) -> list[str]:
    """A warning for each of the job's sequences that already holds its clicked candidates.

    It reads one chunk, and only if the job has a sequence. What is wrong with the files is left
    for preparing to report.
    """
    pairs = [
        (field, field.target)
        for field in fields_of(job.features)
        if field.target and field.column and field.target.column and not field.built
    ]
    tasks = [task for task in job.all_tasks if task.binary]
    if not pairs or not tasks:
        return []
    columns = [field.column for pair in pairs for field in pair]
    wanted = list(dict.fromkeys([tasks[0].label, *columns]))
    warnings = []
    with contextlib.suppress(JobError):
        # In the newest file, users have the longest histories.
        chunk = next(chunks(Span(0, find_files(job.data.train)[-1]), job.data, wanted), None)
        if chunk is None:
            return []
        parts = [parse(chunk, wanted, job.data.label)]
        sampled = {name: sampled_column(parts, name) for name in wanted}
        if sampled[tasks[0].label].type != pa.string():
            return []
        labels = clicks_in(sampled[tasks[0].label], tasks[0].positive)
        for sequence, target in pairs:
            candidates = {target.column: sampled[target.column]}
            history = sampled[sequence.column]
            separator = sequence.feature.separator
            warnings += _history_leaks(sequence.column, history, separator, candidates, labels)
    return warnings


def _history_leaks(
    name: str,
    lists: pa.Array,
    separator: str,
    candidates: Mapping[str, pa.Array],
    labels: np.ndarray,
) -> list[str]:
    """People do come back to an item, but not for nearly every click, and not always to click."""
    clicked = _histories(lists, separator, np.flatnonzero(labels == 1))
    unclicked = _histories(lists, separator, np.flatnonzero(labels == 0))
    if clicked is None or unclicked is None:
        return []
    warnings = []
    for candidate, values in candidates.items():
        if values.type != pa.string():
            continue
        if_clicked = clicked.share_holding(values)
        if if_clicked < 0.25:
            continue
        if_unclicked = unclicked.share_holding(values)
        if (if_clicked >= 0.9 and if_unclicked <= 0.5) or if_unclicked <= 0.02 * if_clicked:
            warnings.append(
                f"{name!r} may give the label away: it already holds the row's {candidate!r} in "
                f"{if_clicked:.0%} of the clicked rows, and in {if_unclicked:.0%} of the others; "
                "a history must end before its row's own event"
            )
    return warnings


def _histories(lists: pa.Array, separator: str, rows: np.ndarray) -> _Histories | None:
    """Those of evenly spaced `rows`. None if these are too few, or hold no ids."""
    if len(rows) < _FEWEST_ROWS:
        return None
    rows = rows[:: math.ceil(len(rows) / _ROWS_PER_CLASS)]
    lists = lists.take(rows)
    if lists.type == pa.string():
        split = [_items_in(text, separator) for text in lists.fill_null("").to_pylist()]
        lists = pa.array(split, pa.list_(pa.string()))
    if not is_list(lists.type):
        return None
    lengths, items = flattened(lists)
    if not cells.is_single(items.type):
        return None
    texts = printable(items) if items.type == pa.binary() else items.cast(pa.string())
    return _Histories(rows, texts, np.repeat(np.arange(len(rows)), lengths))


def _items_in(text: str, separator: str) -> list[str]:
    if re.match(LOOKS_PRINTED, text):
        with contextlib.suppress(ValueError):
            return printed_items(text, separator, None)
    return [item.strip() for item in text.split(separator) if item.strip()]


def _as_numbers(texts: pa.Array) -> np.ndarray:
    texts = pc.ascii_trim_whitespace(texts)
    numbers = pc.if_else(pc.match_substring_regex(texts, cells.NUMBER), texts, None)
    return numbers.cast(pa.float64()).to_numpy(False)


def _evidence_in(values: pa.Array, labels: np.ndarray, is_binary: bool) -> str:
    """How these values give the label away, as the end of a sentence. Empty if they don't."""
    is_known = ~np.isnan(labels)
    if _ranks_alike(_as_numbers(values), labels, is_binary):
        return ", as it sorts the rows by their label"
    if not is_binary or not 0 < labels[is_known].mean() < 1:
        return ""
    coded = values.filter(is_known).fill_null("").dictionary_encode()
    codes = coded.indices.to_numpy()
    outcomes = {"positive": labels[is_known] == 1, "negative": labels[is_known] == 0}
    for outcome, hits in outcomes.items():
        is_pure = _pure_groups(codes, hits)
        if is_pure.any():
            value = coded.dictionary[int(is_pure.argmax())].as_py()[:40]
            return f": where it is {value!r}, the label is {outcome}"
    # All but the most frequent value may be one group, as with a click's time or its dwell time.
    usual_code = int(np.bincount(codes).argmax())
    usual = coded.dictionary[usual_code].as_py()[:40]
    shown = repr(usual) if usual else "empty"
    for outcome, hits in outcomes.items():
        usual_is_pure, others_are_pure = _pure_groups(codes != usual_code, hits)
        if others_are_pure:
            return f": where it is not {shown}, the label is {outcome}"
        if usual_is_pure:
            return f": where it is {shown}, the label is {outcome}"
    return ""


def _pure_groups(groups: np.ndarray, hits: np.ndarray) -> np.ndarray:
    """The groups whose rows are all hits, beyond chance, if together they hold enough hits."""
    sizes = np.bincount(groups, minlength=2)
    group_hits = np.bincount(groups, hits, minlength=2)
    is_unlikely = group_hits * math.log(hits.mean()) + math.log(len(sizes)) < _CHANCE
    is_pure = is_unlikely & (group_hits >= _PURE * sizes)
    if hits.mean() > 0.7:
        needed_share = 0.9
    elif len(sizes) <= 3:  # a flag needs to hold few of the rarer label's rows
        needed_share = 0.01
    else:  # among many values, some are pure by nature
        needed_share = 0.5
    return is_pure & (group_hits[is_pure].sum() >= needed_share * hits.sum())


def _ranks_alike(numbers: np.ndarray, labels: np.ndarray, is_binary: bool) -> bool:
    has_both = ~np.isnan(numbers) & ~np.isnan(labels)
    x = numbers[has_both]
    y = labels[has_both]
    if len(x) < max(50, len(labels) / 2) or not np.ptp(x) or not np.ptp(y):
        return False
    if not is_binary:
        return bool(abs(np.corrcoef(_ranks(x), _ranks(y))[0, 1]) > _PURE)
    positives = y.sum()
    negatives = len(y) - positives
    if min(positives, negatives) < 10:
        return False
    auc = (_ranks(x)[y == 1].mean() - (positives + 1) / 2) / negatives
    return bool(max(auc, 1 - auc) > _PURE)


def _ranks(x: np.ndarray) -> np.ndarray:
    """From 1, and the mean rank for ties."""
    return np.mean([pc.rank(pa.array(x), tiebreaker=side) for side in ("min", "max")], axis=0)

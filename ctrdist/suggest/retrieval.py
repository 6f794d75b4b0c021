"""The defaults of a retrieval job, and which of its fields describe the item."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from ctrdist.config.data import Data
from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.config.keys import keys_of
from ctrdist.config.load import changed
from ctrdist.formats.columns import fold
from ctrdist.formats.files import find_files
from ctrdist.suggest.cycles import TOO_MANY_ROWS
from ctrdist.suggest.reading import columns_of
from ctrdist.suggest.sample import Sample, take_sample
from ctrdist.suggest.sizing import (
    FEWEST_ROWS_TO_HOLD_OUT,
    batch_for,
    held_out_share,
    training_rows,
    two_digits,
)

_MOST_HELD_OUT = 50_000
"""Events. Each is held against all items."""
_TRAINED_ROWS = 10_000_000
_MOST_EPOCHS = 20
_UPDATE_FACTOR = 0.3
_MOST_CHANGES = 0.1
"""An attribute may change, but less than this times as often as it would in shuffled rows."""


def retrieval_choices(rows: int, predicts_next_items: bool) -> dict[str, object]:
    """docs/retrieval.md has their reasons."""
    shared = {
        "model.dim": 64,
        "train.batch_size": min(batch_for(rows), 2048),
        "train.epochs": min(max(_TRAINED_ROWS // max(rows, 1), 1), _MOST_EPOCHS),
        "train.decay": "linear",
        "train.lr": 0.003,
        "train.shuffle_rows": 2**20,
        "tables.lr": 0.03,
    }
    if predicts_next_items:
        return shared | {"model.dropout": 0.2, "model.temperature": 0.07, "tables.shrink": 0.5}
    return shared | {"model.layers": 0, "tables.shrink": 1}


def update_rates(earlier: Job) -> dict[str, object]:
    """At a first run's full rates, one day would undo what its falling rates had settled."""
    factor = 1 if earlier.train.update_from else _UPDATE_FACTOR
    return {
        "train.lr": two_digits(factor * earlier.train.lr),
        "tables.lr": two_digits(factor * earlier.tables.lr),
        "tables.initial_sum": earlier.tables.initial_sum,
        "train.decay": earlier.train.decay,
    }


def split_for(rows: int, user: str, has_times: bool) -> dict[str, object]:
    """The value of `data.split`."""
    if has_times and FEWEST_ROWS_TO_HOLD_OUT <= rows < TOO_MANY_ROWS:
        return {"last_of": user, "valid": 1}
    return {"valid": held_out_events(rows)}


def held_out_events(rows: int) -> float:
    """Their share, in a random split."""
    return held_out_share(rows, _MOST_HELD_OUT)


def with_retrieval_defaults(job: Job) -> Job:
    """A job that fixes its epochs needs no validation rows, and gets none."""
    assert job.retrieval
    given = {name for name, key in keys_of(job).items() if key.given}
    rows = training_rows(job)
    choices = retrieval_choices(rows, job.predicts_next_items)
    defaults = {name: value for name, value in choices.items() if name not in given}
    if job.train.warm_start or job.model.init_from:  # it would forget the earlier run
        defaults.pop("tables.shrink", None)
    has_chosen = any(name.startswith("data.split.") and name != "data.split.seed" for name in given)
    if not (has_chosen or job.data.valid or "train.epochs" in given):
        defaults["data.split"] = split_for(rows, job.retrieval.user, bool(job.data.time))
    return changed(job, defaults)


def with_item_features(job: Job) -> Job:
    """In the user's tower, an item's attribute would give the item away.

    Those from the items' side table always join `retrieval.item_features`. Those of the log are
    guessed if the job leaves that key out, or if an update adds them.
    """
    if not job.retrieval:
        return job
    item, named = job.retrieval.item, job.retrieval.item_features
    fields = [
        field
        for field in fields_of(job.features)
        if field.column not in ("", item, job.retrieval.user) and not field.built
    ]
    of_item = set()
    if fields and item in (job.data.join or {}):
        files = find_files((job.data.join or {})[item])
        for file in (files[0], files[-1]):
            of_item |= {*map(fold, columns_of(file.uri, Data(encoding=job.data.encoding), [item]))}
        of_item.discard(fold(job.data.time or ""))
    to_guess = {fold(f.column) for f in fields if named is None or f.feature.added} - of_item
    if to_guess:
        sample = take_sample(job.data.train, job.data)
        of_item |= {*map(fold, attributes_of(sample, item, to_guess))}
    found = [field.name for field in fields if fold(field.column) in of_item]
    return changed(job, {"retrieval.item_features": list(dict.fromkeys([*(named or ()), *found]))})


def attributes_of(sample: Sample, key: str, among: Collection[str]) -> list[str]:
    """The columns whose value follows from that of `key`. `among` has their folded names."""
    columns = {fold(name): column for name, column in sample.columns.items()}
    attributes = []
    for name in sample.columns:
        if fold(name) in among and fold(key) in columns:
            keys = columns[fold(key)]
            values = pa.array(list(map(str, sample.columns[name].to_pylist())))
            shuffled = values.take(np.random.default_rng(0).permutation(len(values)))
            if _changes(keys, values) < _MOST_CHANGES * _changes(keys, shuffled):
                attributes.append(name)
    return attributes


def _changes(keys: pa.Array, values: pa.Array) -> int:
    """How many values the keys have besides their first."""
    pairs = pa.table({"key": keys, "value": values})
    return len(pairs.group_by(["key", "value"]).aggregate([])) - len(keys.unique())

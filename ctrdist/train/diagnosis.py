"""Why a model is likely to have broken, and which checkpoint is from before that."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.checkpoint.stored import committed, open_checkpoint
from ctrdist.config.job import Job
from ctrdist.errors import Damaged
from ctrdist.formats.arrays import is_list
from ctrdist.loading.order import turns_of
from ctrdist.model.network import Network
from ctrdist.model.towers import Towers
from ctrdist.prepare.shards import read_row_groups
from ctrdist.stored.history import read_lines
from ctrdist.train.spec import RunSpec

_LARGE = 1e4
"""An input of this size can make a loss overflow."""
_SEARCHED_ROWS = 2**18


class _Suspect(NamedTuple):
    column: str
    """The user's name for it."""
    advice: str


def likely_cause(spec: RunSpec, network: Network | Towers, split: str) -> str:
    train, tables = spec.job.train, spec.job.tables
    rates = (
        f"train.lr={train.lr:g} with {train.optimizer}, "
        f"tables.lr={tables.lr:g} with {tables.optimizer}"
    )
    rows = _sample(spec, split, _SEARCHED_ROWS)
    sizes = {
        suspect: _largest_magnitude(rows[encoded])
        for encoded, suspect in _suspects(spec, network).items()
        if encoded in rows.column_names
    }
    if max(sizes.values(), default=0) < _LARGE:
        return f"The likely cause is too high a learning rate ({rates}); lower it in a new run_dir"
    largest = max(sizes, key=lambda suspect: sizes[suspect])
    return (
        f"The likely cause is the column {largest.column!r}, which reaches {sizes[largest]:.3g}; "
        f"{largest.advice}. If not, lower the learning rates ({rates})"
    )


def last_good_checkpoint(job: Job, trained_rows: float) -> str | None:
    """The newest one whose weights went on to give a finite loss, and for clicks a sane one."""
    highest = sum(task.weight * task.objective.highest_sane_loss(job) for task in job.all_tasks)
    high_steps = [line["step"] for line in read_lines(job.run_dir) if (line["loss"] or 0) > highest]
    first_high_step = min(high_steps, default=math.inf)
    for uri in committed(job.run_dir):
        with contextlib.suppress(Damaged):
            checkpoint = open_checkpoint(uri)
            is_early = checkpoint.progress.step < first_high_step - 1
            if is_early and checkpoint.totals().trained_rows < trained_rows:
                return uri
    return None


def label_deviation(spec: RunSpec, task: int, rows: int) -> float:
    """From a sample of the training rows, because older prepared data doesn't record it."""
    labels = _values(_sample(spec, "train", rows)[spec.layout.labels[task]]).astype(float)
    errors = labels - spec.prepared.splits["train"].label_means[task]
    return float(np.sqrt(np.nanmean(errors**2)))


def _suspects(spec: RunSpec, network: Network | Towers) -> dict[str, _Suspect]:
    """The inputs whose size matters, by their encoded column."""
    layout, job = spec.layout, spec.job
    suspects = {"weight": _Suspect(job.data.weight or "", "rescale it")}
    for encoded, task in zip(layout.labels, job.all_tasks, strict=True):
        is_standardised = task.objective.is_linear and network.label_moments is not None
        if not is_standardised:
            suspects[encoded] = _Suspect(task.label, "rescale it")
    for name, encoded in layout.vector_columns.items():
        suspects[encoded] = _Suspect(name, "rescale it")
    for name, encoded in layout.number_columns.items():
        suspects[encoded] = _Suspect(name, "give it `scale: log` or `buckets`")
    for lookup, columns in zip(layout.lookups, layout.lookup_columns, strict=True):
        if columns.values:
            suspects[columns.values] = _Suspect(lookup.field, "rescale its values")
    return suspects


def _sample(spec: RunSpec, split: str, rows: int) -> pa.Table:
    stored = spec.prepared.splits[split]
    uris = list(stored.shards)
    turns = turns_of(tuple(stored.shards.values()), stored.records_of(rows), rank=0, world=1)
    row_groups = (turn.row_group for turn in turns if turn.row_group)
    return read_row_groups((uris[shard], group) for shard, group in row_groups)


def _largest_magnitude(column: pa.ChunkedArray) -> float:
    return float(np.nanmax(np.abs(_values(column)), initial=0))


def _values(column: pa.ChunkedArray) -> np.ndarray:
    return (pc.list_flatten(column, recursive=True) if is_list(column.type) else column).to_numpy()

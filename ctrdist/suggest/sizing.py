"""The number of rows, and the defaults that follow from it in a job without `cycles`."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ctrdist import storage
from ctrdist.base.threads import ahead
from ctrdist.config.data import Data
from ctrdist.config.job import Job
from ctrdist.config.keys import keys_of
from ctrdist.config.load import changed
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import wanted_columns
from ctrdist.formats import columnar
from ctrdist.formats.dialect import FileFormat
from ctrdist.formats.files import Span, find_files, format_of, opened
from ctrdist.suggest.reading import chunks

SAMPLED_FILES = 8
FEWEST_ROWS_TO_HOLD_OUT = 100
BASE_BATCH = 4096
"""The largest default batch. The default rates are made for batches of up to this size."""
_MANY_ROWS = 1_000_000


def with_sized_defaults(job: Job) -> Job:
    """Fills in the batch size, the MLP and the schedule, where the job leaves them out.

    A job that fixes its epochs needs no validation rows, and gets none.
    """
    given = {name for name, key in keys_of(job).items() if key.given}
    wanted = {"train.batch_size"}
    if "mlp" in type(job.model).model_fields and "model.mlp.widths" not in given:
        wanted |= {"model.mlp.widths", "model.mlp.dropout"}
    if "train.epochs" not in given:
        wanted |= {"train.epochs", "validation.patience", "validation.every_steps"}
    chose_a_split = "valid" in job.data.splits or job.data.split.column
    if "train.epochs" not in given and not chose_a_split:
        wanted.add("data.split.valid")
    wanted -= given
    if not wanted:
        return job
    defaults = sized_defaults(training_rows(job), job.train.batch_size)
    held_out = "data.split.valid" in wanted and defaults["data.split.valid"]
    if not (held_out or "valid" in job.data.splits):  # nothing could stop it before it overfits
        defaults |= {"train.epochs": 1, "validation.patience": None, "validation.every_steps": None}
    return changed(job, {name: defaults[name] for name in sorted(wanted)})


def sized_defaults(rows: int, given_batch: int = BASE_BATCH) -> dict[str, Any]:
    """Small data gets several epochs and early stopping. Large data overfits after one epoch."""
    small = rows < _MANY_ROWS
    validated = rows >= FEWEST_ROWS_TO_HOLD_OUT
    steps = rows // max(given_batch, BASE_BATCH)
    return {
        "data.split.valid": held_out_share(rows),
        "model.mlp.widths": [400, 400, 400] if rows > 100_000 else [64, 64],
        "model.mlp.dropout": 0.2 if small else 0.0,
        "train.batch_size": batch_for(rows),
        "train.epochs": 10 if small and validated else 1,
        "validation.patience": 2 if small and validated else None,
        "validation.every_steps": None if small else max(steps // 10, 200),
    }


def batch_for(rows: int) -> int:
    """A power of two that leaves at least 100 steps an epoch."""
    return min(2 ** max(int(math.log2(max(rows, 1) / 100)), 5), BASE_BATCH)


def two_digits(value: float) -> float:
    """They are easier to read in `job.yaml`."""
    return float(f"{value:.2g}")


def held_out_share(rows: int, most: int = _MANY_ROWS) -> float:
    """A tenth of the rows, and no more than about `most`."""
    if rows < FEWEST_ROWS_TO_HOLD_OUT:
        return 0
    return min(0.1, float(f"{most / rows:.0e}"))


def training_rows(job: Job) -> int:
    files = find_files(job.data.train)
    return estimated_rows(files, job.data, wanted_columns(Encoder(job, {}), "train"))


class _Density(NamedTuple):
    rows: int
    file_bytes: float


def estimated_rows(files: Sequence[storage.File], data: Data, columns: Collection[str]) -> int:
    """From the rows for each byte in a few files."""

    def density(file: storage.File) -> _Density:
        with opened(file.uri) as source:
            stored_as = format_of(source)
            if isinstance(stored_as, FileFormat):
                return _Density(columnar.row_count(source, stored_as), file.size)
        unread = chunks(Span(0, file), data, list(columns))
        first = next(unread, None)
        if first is None:
            return _Density(0, file.size)
        rows = len(first.bounds.lines) - 1
        if next(unread, None) is None:
            return _Density(rows, file.size)
        # The reader runs a chunk ahead.
        return _Density(rows, min(first.file_bytes / 2, 0.99 * file.size))

    sampled = list(ahead(density, files[:: math.ceil(len(files) / SAMPLED_FILES)], 2))
    rows = sum(part.rows for part in sampled)
    sampled_bytes = sum(part.file_bytes for part in sampled)
    return round(rows * sum(file.size for file in files) / sampled_bytes)

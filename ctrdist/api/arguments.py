"""The kinds of argument that several commands take: places, columns and jobs."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence

from ctrdist.base.console import log
from ctrdist.config.job import Job
from ctrdist.config.load import JobSource, head_path, load_job

Place = str | os.PathLike[str]
"""A path or a URI."""
Column = str | int
"""A column's name. A frame's columns may be numbers, which stand for their text."""
Columns = Column | Sequence[Column]


def column_name(column: Column | None) -> str | None:
    return None if column is None else str(column)


def is_one_column(columns: Columns) -> bool:
    return isinstance(columns, str) or not isinstance(columns, Iterable)


def column_list(columns: Columns | None) -> list[str]:
    if columns is None:
        return []
    if isinstance(columns, Iterable) and not is_one_column(columns):
        return [str(column) for column in columns]
    return [str(columns)]


def loaded_job(
    source: JobSource, overrides: Sequence[str] = ()
) -> contextlib.AbstractContextManager[Job]:
    return taken_job(load_job(source, overrides), source)


@contextlib.contextmanager
def taken_job(job: Job, source: JobSource | None = None) -> Iterator[Job]:
    """Each command passes its job through this once. It warns of keys that have no effect, and
    inside the block a head beside the job's `source` can be imported."""
    log_warnings(job.model.warnings())
    with head_path(job, source):
        yield job


def log_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        log(f"Warning: {warning}.")

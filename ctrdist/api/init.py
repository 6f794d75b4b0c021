"""`ctrdist init`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ctrdist import storage
from ctrdist.api.arguments import Column, Columns, Place, column_list, column_name
from ctrdist.base.console import log
from ctrdist.errors import JobError
from ctrdist.storage import outputs
from ctrdist.stored.run_folder import RunFolder

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows


def init(
    data: "Rows",
    output: Place,
    label: Columns | None = None,
    positive: str | int | None = None,
    overwrite: bool = False,
    encoding: str | None = None,
    join: "Mapping[Column, Rows] | None" = None,
    time: Column | None = None,
    group: Column | None = None,
    user: Column | None = None,
    item: Column | None = None,
) -> list[str]:
    """Writes a job file from a sample of the data. Returns the guesses that it is unsure of.

    It prints how text is read, and which columns are left out. Several
    labels become `tasks`. Rows in memory are written into the job's `run_dir`. `join`, `time`
    and `group` are the keys of `data`. A log without a label, or with a `user` and an `item`, gets
    a job for retrieval.
    """
    from ctrdist.api import stored_rows
    from ctrdist.formats.frames import paths_in
    from ctrdist.suggest.draft import draft_job

    target = outputs.place_for(output, overwrite)
    run_dir = f"{os.path.dirname(target)}/runs/{Path(target).stem}"
    labels = column_list(label)
    positive = None if positive is None else str(positive)
    patterns = paths_in(data)
    _check_target(target, patterns or [])
    columns = {"time": time, "group": group, "user": user, "item": item}
    given: dict[str, object] = {key: column_name(column) for key, column in columns.items()}
    with stored_rows.folder_in(RunFolder(run_dir)) as folder:
        if join:
            given["join"] = side_files = folder.side_files_of(join)
            _check_target(target, [file for files in side_files.values() for file in files])
        files = folder.files_of(data)
        if patterns:
            given["encoding"] = encoding
        else:
            stored_rows.check_named(labels, data)
        draft = draft_job(files, run_dir, labels, positive, given=given)
    decisions = list(map(folder.reworded, draft.decisions))
    doubts = list(map(folder.reworded, draft.doubts))
    storage.write(target, draft.text.encode())
    for decision in decisions:
        log(decision)
    return doubts


def _check_target(target: str, patterns: Sequence[str]) -> None:
    inputs = [file for pattern in patterns for file in storage.find(pattern)]
    outputs.check_file(target, inputs, "a job file", _is_drafted)
    for pattern in patterns:
        if storage.real(target).startswith(f"{storage.real(pattern)}/"):
            raise JobError(
                f"{target} would be read as rows of {pattern}; put it outside that folder"
            )


def _is_drafted(file: storage.Source) -> bool:
    from ctrdist.suggest.draft import FIRST_WORDS

    start = FIRST_WORDS.encode()
    return file.read_at(len(start), 0) == start

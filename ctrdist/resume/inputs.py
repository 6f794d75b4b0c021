"""The raw files that a run began with, so that a resume can tell at once which have changed."""

import dataclasses
from collections.abc import Sequence

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import CARRIED, wanted_columns
from ctrdist.formats.files import Span
from ctrdist.prepare.passes import Files
from ctrdist.resume.compatibility import way_out
from ctrdist.stored.formats import INPUTS
from ctrdist.stored.run_folder import RunFolder
from ctrdist.suggest.reading import chunks

_UNRECORDED = ("test", CARRIED)
"""`data.test` may change from one start to the next."""


def record(job: Job, files: Files) -> None:
    listed = {
        split: [dataclasses.astuple(file) for file in files[split]]
        for split in files
        if split not in _UNRECORDED
    }
    INPUTS.write(job.folder.inputs, {"files": listed})


def recorded(run_dir: str) -> Files:
    """Empty for a run that has no record."""
    content = INPUTS.read(RunFolder(run_dir).inputs)
    listed = content["files"] if content else {}
    return {split: [storage.File(*file) for file in files] for split, files in listed.items()}


def check_same_files(job: Job, now: Files) -> None:
    """Refuses files that were only added, or only removed. Files that were moved or written again
    may hold the same rows, which only preparing them can show."""
    for split, before in recorded(job.run_dir).items():
        old = set(before)
        new = set(now.get(split, ()))
        if old < new:
            added = [file for file in now[split] if file not in old]
            if split in job.data.splits:
                added = [file for file in added if _has_rows(job, file)]
            if added:
                raise _refusal(job, f"data.{split} has gained {named(added)}")
        elif new and new < old:
            lost = [file for file in before if file not in new]
            raise _refusal(job, f"data.{split} has lost {named(lost)}")


def changed_files(job: Job, now: Files) -> str:
    """Names the files that are new or changed, if the run has a record."""
    old = {file for files in recorded(job.run_dir).values() for file in files}
    listed = (files for split, files in now.items() if split not in _UNRECORDED)
    changed = [file for files in listed for file in files if file not in old]
    return f"{named(changed)} changed, or came new" if old and changed else ""


def _has_rows(job: Job, file: storage.File) -> bool:
    return any(chunks(Span(0, file), job.data, wanted_columns(Encoder(job, {}), "valid")))


def named(files: Sequence[storage.File]) -> str:
    first, *others = files
    return f"{first.uri} and {len(others):,} more" if others else first.uri


def _refusal(job: Job, change: str) -> JobError:
    return JobError(
        f"{job.run_dir} holds a run on other rows: {change}. To go on with the files that it "
        f"began with, add checkpoint.same_files=true. {way_out(job)}"
    )

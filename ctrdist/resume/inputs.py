"""The raw files that a run began with, so that a resume can tell at once which have changed."""

import dataclasses
from collections.abc import Sequence

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import wanted_columns
from ctrdist.formats.files import Span
from ctrdist.prepare.passes import Files
from ctrdist.resume.compatibility import way_out
from ctrdist.stored.formats import INPUTS
from ctrdist.stored.run_folder import RunFolder
from ctrdist.suggest.reading import chunks

_SPLITS = ("train", "valid")
"""`data.test` may change from one start to the next."""


def record(job: Job, files: Files) -> None:
    listed = {s: list(map(dataclasses.astuple, files[s])) for s in _SPLITS if s in files}
    INPUTS.write(job.folder.inputs, {"files": listed})


def recorded(run_dir: str) -> Files:
    """Empty for a run that has no record."""
    listed = (INPUTS.read(RunFolder(run_dir).inputs) or {}).get("files", {})
    return {split: [storage.File(*file) for file in files] for split, files in listed.items()}


def check_same_files(job: Job, now: Files) -> None:
    """Refuses files that were only added, or only removed. Files that were moved or written again
    may hold the same rows, which only preparing them can show."""
    for split, before in recorded(job.run_dir).items():
        old, new = set(before), set(now.get(split, ()))
        if old < new and (added := [f for f in now[split] if f not in old and _has_rows(job, f)]):
            raise _refusal(job, f"data.{split} has gained {named(added)}")
        if new < old and new:
            raise _refusal(
                job, f"data.{split} has lost {named([f for f in before if f not in new])}"
            )


def changed_files(job: Job, now: Files) -> str:
    """Names the files that are new or changed, if the run has a record."""
    old = {file for files in recorded(job.run_dir).values() for file in files}
    changed = [file for split in _SPLITS for file in now.get(split, ()) if file not in old]
    return f"{named(changed)} changed, or came new" if old and changed else ""


def _has_rows(job: Job, file: storage.File) -> bool:
    return any(chunks(Span(0, file), job.data, wanted_columns(Encoder(job, {}), "valid")))


def named(files: Sequence[storage.File]) -> str:
    return files[0].uri + f" and {len(files) - 1:,} more" * (len(files) > 1)


def _refusal(job: Job, change: str) -> JobError:
    return JobError(
        f"{job.run_dir} holds a run on other rows: {change}. To go on with the files that it "
        f"began with, add checkpoint.same_files=true. {way_out(job)}"
    )

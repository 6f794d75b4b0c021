"""The run folder's own files. A user's file with one of their names is never replaced."""

import contextlib

from ctrdist import storage
from ctrdist.checkpoint.stored import committed
from ctrdist.config.job import Job
from ctrdist.config.load import check_job, resolved_text
from ctrdist.config.yaml_text import parse_yaml
from ctrdist.daily.source import is_within
from ctrdist.errors import JobError
from ctrdist.stored.run_folder import RunFolder

_RUN_FILES = {
    "curves.json", "evaluation.json", "failed.json", "hung", "inputs.json", "metrics.jsonl",
    "result.json", "status.json", "stop", "trace.json", "updates.json", "mlflow.json",
    "profile.json",
}  # fmt: skip


def check_folder(run_dir: str) -> None:
    """Refuses a folder that holds no run, but files that a run would replace."""
    names = set(storage.children(run_dir))
    if not (taken := names & _RUN_FILES) or "job.used.yaml" in names:
        return
    began = "job.yaml" in names and "inputs.json" in names and "prepared" in names
    if not (began or _is_written_job(RunFolder(run_dir).job) or any(committed(run_dir))):
        raise JobError(
            f"run_dir: {run_dir} holds no run, and a run would replace its {min(taken)}; name "
            "another folder"
        )


def write_job(job: Job) -> None:
    """Writes `job.yaml`. If the user keeps a file of that name there, writes `job.used.yaml`."""
    uri = job.folder.job
    if storage.exists(job.folder.used_job) or (storage.exists(uri) and not _is_written_job(uri)):
        uri = job.folder.used_job
    storage.write(uri, _text_of(job))


def _text_of(job: Job) -> bytes:
    return f"# The job of this run, with the value of every key.\n{resolved_text(job)}".encode()


def _is_written_job(uri: str) -> bool:
    """Whether the file is exactly what `write_job` makes of the job in it."""
    with contextlib.suppress(JobError, FileNotFoundError):
        tree = parse_yaml(text := storage.read(uri), uri)
        return isinstance(tree, dict) and _text_of(check_job(tree, uri)) == text
    return False


def check_not_among_the_rows(job: Job) -> None:
    """A run's files would be read as rows the next time."""
    for place in (*job.data.train, *(job.data.valid or ()), *(job.data.test or ())):
        if is_within(job.run_dir, place) and storage.is_folder(place):
            raise JobError(
                f"run_dir: {job.run_dir} would be read as rows of {place}; name a folder outside it"
            )

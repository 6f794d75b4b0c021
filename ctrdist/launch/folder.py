"""The run folder's own files. A user's file with one of their names is never replaced."""

from ctrdist import storage
from ctrdist.checkpoint.stored import committed
from ctrdist.config.job import Job
from ctrdist.config.load import check_job, resolved_text
from ctrdist.config.yaml_text import parse_yaml
from ctrdist.daily.source import is_within
from ctrdist.errors import JobError
from ctrdist.stored.run_folder import RunFolder


def check_folder(run_dir: str) -> None:
    """Refuses a folder that holds no run, but files that a run would replace."""
    folder = RunFolder(run_dir)
    entries = folder.entries()
    at_risk = entries & folder.replaced_files
    if at_risk and not _holds_a_run(folder, entries):
        name = min(at_risk).rpartition("/")[2]
        raise JobError(
            f"run_dir: {run_dir} holds no run, and a run would replace its {name}; name another "
            "folder"
        )


def _holds_a_run(folder: RunFolder, entries: set[str]) -> bool:
    return (
        folder.used_job in entries
        or entries.issuperset([folder.job, folder.inputs, folder.prepared])
        or _is_written_job(folder.job)
        or any(committed(folder.uri))
    )


def write_job(job: Job) -> None:
    """Writes `job.yaml`. If the user keeps a file of that name there, writes `job.used.yaml`."""
    folder = job.folder
    is_taken = storage.exists(folder.used_job) or (
        storage.exists(folder.job) and not _is_written_job(folder.job)
    )
    storage.write(folder.used_job if is_taken else folder.job, _text_of(job))


def _text_of(job: Job) -> bytes:
    return f"# The job of this run, with the value of every key.\n{resolved_text(job)}".encode()


def _is_written_job(uri: str) -> bool:
    """Whether the file is exactly what `write_job` makes of the job in it."""
    try:
        text = storage.read(uri)
        tree = parse_yaml(text, uri)
        return isinstance(tree, dict) and _text_of(check_job(tree, uri)) == text
    except (JobError, FileNotFoundError):
        return False


def check_not_among_the_rows(job: Job) -> None:
    """A run's files would be read as rows the next time."""
    for place in (*job.data.train, *(job.data.valid or ()), *(job.data.test or ())):
        if is_within(job.run_dir, place) and storage.is_folder(place):
            raise JobError(
                f"run_dir: {job.run_dir} would be read as rows of {place}; name a folder outside it"
            )

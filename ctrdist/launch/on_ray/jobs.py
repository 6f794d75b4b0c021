"""`train` as a job on a cluster, through Ray's Jobs API."""

import contextlib
import importlib.util
import logging
import os
import shutil
import sys
import tempfile
import time
import urllib.parse
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import requests
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

import ctrdist
from ctrdist.base.threads import in_background
from ctrdist.config.job import Job
from ctrdist.config.load import job_text, load_job
from ctrdist.errors import JobError, RunError
from ctrdist.launch.on_ray.private import VERSIONS
from ctrdist.launch.resolve import check_model
from ctrdist.model import heads

T = TypeVar("T")

_ANSWER_SECONDS = 10
"""For the first request, which tells whether a dashboard is there."""
_CALL_SECONDS = 300
"""For each later one, which may upload the job or download its log."""
_STOP_SECONDS = 600
"""How long Ray waits for a stopped job to save its checkpoint."""


def submit(job: Job, address: str) -> str:
    """Ships this ctrdist, the job merged with its bases and overrides, and any custom head."""
    check_model(job)
    if not heads.is_importable(heads.head_class(job.model)):
        raise JobError(f"model.head: to submit it, move {job.model.head} to a module of its own")
    name = f"ctrdist-{uuid.uuid4().hex[:10]}"
    with _client(address) as client, tempfile.TemporaryDirectory() as folder:
        text = job_text(load_job(job, ["resources.address=auto"]))
        Path(folder, "job.yaml").write_text(text, "utf-8")
        _copy_module("ctrdist", Path(folder))
        if job.model.head:
            module, _, _ = job.model.head.partition(":")
            top_level, _, _ = module.partition(".")
            _copy_module(top_level, Path(folder))
        _in_time(
            client.submit_job,
            entrypoint="exec python -m ctrdist train job.yaml",
            submission_id=name,
            runtime_env={
                "working_dir": folder,
                "env_vars": {
                    "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_SECONDS),
                    # At full size, the autoscaler reports each queued task as one it can't place.
                    "RAY_SCHEDULER_EVENTS": "0",
                },
            },
            metadata={"run_dir": job.run_dir, "ctrdist": ctrdist.__version__},
        )
    return name


def status(name: str, address: str) -> str:
    with _client(address) as client:
        info = _info(client, name)
        lines = _in_time(client.get_job_logs, name).strip().splitlines()
    return "\n".join([f"{name}: {info.status.value.lower()}", *lines[-1:]])


def follow(name: str, address: str) -> None:
    """Prints the job's log until it ends, and raises if it did not succeed."""
    with _client(address) as client:
        shown = 0
        while True:
            info = _info(client, name)  # before the log, so that an ended job's log is whole
            log = _in_time(client.get_job_logs, name)
            print(log[shown:], end="", file=sys.stderr, flush=True)
            shown = len(log)
            if info.status.is_terminal():
                break
            time.sleep(1)
    if info.status == JobStatus.SUCCEEDED:
        return
    message = f"the job {name} {info.status.value.lower()}"
    if info.driver_exit_code == 2:
        raise JobError(message)
    if not info.driver_exit_code:  # ctrdist did not end it, so only Ray knows the cause
        first_line, _, _ = (info.message or "").partition("\n")
        message += f": {first_line}"
    raise RunError(message)


def stop(name: str, address: str) -> str:
    with _client(address) as client:
        _info(client, name)
        _in_time(client.stop_job, name)
        while not _info(client, name).status.is_terminal():
            time.sleep(1)
    return status(name, address)


@contextlib.contextmanager
def _client(address: str) -> Iterator[JobSubmissionClient]:
    url = urllib.parse.urlsplit(address)
    if url.scheme not in ("http", "https") or not url.netloc or "@" in url.netloc:
        raise JobError("--address: give the URL of Ray's dashboard, as in http://127.0.0.1:8265")
    address = address.rstrip("/")
    token = _token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    logging.getLogger("ray").setLevel(logging.ERROR)
    try:
        _check(address, headers)
        # Without this header, Ray 2.61's client demands a token, though the cluster needs none.
        yield _in_time(JobSubmissionClient, address, headers=headers or {"Authorization": ""})
    except (requests.RequestException, ConnectionError, TimeoutError) as error:
        if isinstance(error, requests.exceptions.SSLError):
            cause = "its certificate was refused"
        elif isinstance(error, requests.ReadTimeout | TimeoutError):
            cause = "it does not answer"
        else:
            cause = "there is no connection"
        raise RunError(f"can't reach Ray's dashboard at {address}: {cause}") from None


def _in_time(call: Callable[..., T], *arguments: object, **options: object) -> T:
    """Ray's client would wait for ever. This raises TimeoutError."""
    return in_background(lambda: call(*arguments, **options)).result(_CALL_SECONDS)


def _check(address: str, headers: dict[str, str]) -> None:
    answer = requests.get(f"{address}/api/version", headers=headers, timeout=_ANSWER_SECONDS)
    if answer.status_code in (401, 403):
        problem = "refused the token" if headers else "needs a token"
        raise RunError(f"the cluster at {address} {problem}; put the cluster's in RAY_AUTH_TOKEN")
    try:
        version = str(answer.json()["ray_version"])
    except (ValueError, KeyError, TypeError):
        raise RunError(
            f"{address} is not Ray's dashboard (HTTP {answer.status_code}); try port 8265"
        ) from None
    if not any(version.startswith(f"{minor}.") for minor in VERSIONS):
        raise RunError(
            f"the cluster runs Ray {version}, and this ctrdist needs {' or '.join(VERSIONS)}"
        )


def _token() -> str:
    """The auth token, from the environment variable or file that Ray itself reads."""
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    if not token and path.is_file():
        token = path.read_text()
    return token.strip()


def _info(client: JobSubmissionClient, name: str) -> JobDetails:
    try:
        return _in_time(client.get_job_info, name)
    except RuntimeError as error:  # Ray raises this for any HTTP status
        failure = error
    with contextlib.suppress(RuntimeError):
        jobs = _in_time(client.list_jobs)
        if not any(name in (job.submission_id, job.job_id) for job in jobs):
            raise JobError(f"the cluster has no job {name!r}")
    raise RunError(f"the cluster failed to answer: {failure}")


def _copy_module(name: str, folder: Path) -> None:
    spec = importlib.util.find_spec(name)
    assert spec
    if spec.submodule_search_locations:
        ignore = shutil.ignore_patterns("__pycache__", ".*")
        for package in spec.submodule_search_locations:
            shutil.copytree(package, folder / name, ignore=ignore, dirs_exist_ok=True)
    else:
        shutil.copy(str(spec.origin), folder)

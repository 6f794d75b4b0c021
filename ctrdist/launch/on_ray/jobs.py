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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
import requests

import ctrdist
from ctrdist.config.job import Job
from ctrdist.config.load import job_text, load_job
from ctrdist.errors import JobError, RunError
from ctrdist.launch.on_ray.ray_internals import job_client
from ctrdist.launch.resolve import check_model
from ctrdist.model import heads

_ANSWER_SECONDS = 10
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
        for module in ("ctrdist", *filter(None, [job.model.head])):
            _copy_module(module.partition(":")[0].partition(".")[0], Path(folder))
        client.submit_job(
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
        last = client.get_job_logs(name).strip().splitlines()[-1:]
    return "\n".join([f"{name}: {info.status.value.lower()}", *last])


def follow(name: str, address: str) -> None:
    """Prints the job's log until it ends, and raises if it did not succeed."""
    with _client(address) as client:
        shown, ended = 0, False
        while not ended:
            ended = (info := _info(client, name)).status.is_terminal()
            log = client.get_job_logs(name)
            print(log[shown:], end="", file=sys.stderr, flush=True)
            shown = len(log)
            time.sleep(0 if ended else 1)
    if info.status.value != "SUCCEEDED":
        kind = JobError if info.driver_exit_code == 2 else RunError
        first = (info.message or "").partition("\n")[0]
        cause = "" if info.driver_exit_code else f": {first}"
        raise kind(f"the job {name} {info.status.value.lower()}{cause}")


def stop(name: str, address: str) -> str:
    with _client(address) as client:
        _info(client, name)
        client.stop_job(name)
        while not _info(client, name).status.is_terminal():
            time.sleep(1)
    return status(name, address)


@contextlib.contextmanager
def _client(address: str) -> Iterator[Any]:
    url = urllib.parse.urlsplit(address)
    if url.scheme not in ("http", "https") or not url.netloc or "@" in url.netloc:
        raise JobError("--address: give the URL of Ray's dashboard, as in http://127.0.0.1:8265")
    address, token = address.rstrip("/"), _token()
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    logging.getLogger("ray").setLevel(logging.ERROR)
    try:
        _check(address, headers)
        yield job_client(address, headers)
    except (requests.RequestException, ConnectionError) as error:
        causes = {"SSLError": "its certificate was refused", "ReadTimeout": "it does not answer"}
        cause = causes.get(type(error).__name__, "there is no connection")
        raise RunError(f"can't reach Ray's dashboard at {address}: {cause}") from None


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
    if version.split(".")[:2] != ray.__version__.split(".")[:2]:
        raise RunError(f"the cluster runs Ray {version}, and this ctrdist needs {ray.__version__}")


def _token() -> str:
    """The auth token, from the environment variable or file that Ray itself reads."""
    token = os.environ.get("RAY_AUTH_TOKEN", "")
    path = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
    return (token or (path.read_text() if path.is_file() else "")).strip()


def _info(client: Any, name: str) -> Any:
    try:
        return client.get_job_info(name)
    except RuntimeError as error:  # Ray raises this for any HTTP status
        failure = error
    with contextlib.suppress(RuntimeError):
        if not any(name in (job.submission_id, job.job_id) for job in client.list_jobs()):
            raise JobError(f"the cluster has no job {name!r}")
    raise RunError(f"the cluster failed to answer: {failure}")


def _copy_module(name: str, folder: Path) -> None:
    spec = importlib.util.find_spec(name)
    assert spec
    for package in spec.submodule_search_locations or ():
        ignore = shutil.ignore_patterns("__pycache__", ".*")
        shutil.copytree(package, folder / name, ignore=ignore, dirs_exist_ok=True)
    if not spec.submodule_search_locations:
        shutil.copy(str(spec.origin), folder)

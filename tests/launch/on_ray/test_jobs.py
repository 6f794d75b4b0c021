"""`ctrdist submit` against servers of the test's own. `make test-cluster` has a real cluster."""

import io
import json
import socket
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import ray

from ctrdist.launch.on_ray import jobs
from ctrdist.launch.on_ray.private import VERSIONS
from tests.jobs import job_file, make_job

SILENCE = object()


@pytest.fixture
def submit(tmp_path, command, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    path = job_file(make_job(tmp_path), tmp_path / "job.yaml")
    return lambda address: command("submit", path, "--address", address, "train.epochs=2")


@pytest.fixture
def dashboard(monkeypatch):
    """Answers by the longest key of `answers` in the request's line, and keeps the bodies."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    test_ended = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.bodies[self.command] = body
            key = max(
                (key for key in server.answers if key in f"{self.command} {self.path}"), key=len
            )
            if server.answers[key] is SILENCE:
                test_ended.wait()
                return
            status, content = server.answers[key]
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        do_GET = do_PUT = do_POST = answer

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.bodies = f"http://127.0.0.1:{server.server_port}", {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        test_ended.set()
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "token", "message"),
    [
        ((401, ""), "", "needs a token"),
        ((403, ""), "hunter2", "refused the token"),
        ((200, {"ray_version": "2.9.0"}), "", "runs Ray 2.9.0"),
        ((404, "nothing"), "", "is not Ray's dashboard"),
    ],
)
def test_a_refusal_names_its_cause(submit, dashboard, monkeypatch, answer, token, message):
    dashboard.answers = {"": answer}
    monkeypatch.setenv("RAY_AUTH_TOKEN", token)
    status, said = submit(dashboard.url)
    assert status == 1 and message in said and len(said.splitlines()) == 1 and "hunter2" not in said


def test_a_wrong_address_is_named(submit, monkeypatch):
    monkeypatch.setattr(jobs, "_ANSWER_SECONDS", 0.5)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert submit(address)[0] == 2
        assert "there is no connection" in submit(f"http://{address}")[1]
        silent.listen()
        assert "it does not answer" in submit(f"http://{address}")[1]


@pytest.mark.parametrize("minor", VERSIONS)
def test_a_cluster_may_run_any_version_that_we_take(dashboard, command, minor):
    details = {"type": "SUBMISSION", "status": "RUNNING", "entrypoint": ""}
    dashboard.answers = {
        "version": (200, {"ray_version": f"{minor}.1"}),
        "jobs": (200, details),
        "/logs": (200, {"logs": ""}),
    }
    assert command("status", "a", "--address", dashboard.url) == (0, "a: running\n")


def test_a_dashboard_that_falls_silent_is_given_up(dashboard, command, monkeypatch):
    monkeypatch.setattr(jobs, "_CALL_SECONDS", 0.5)
    dashboard.answers = {"version": (200, {"ray_version": ray.__version__}), "jobs": SILENCE}
    status, said = command("status", "a", "--address", dashboard.url)
    assert status == 1 and "it does not answer" in said


@pytest.mark.parametrize(("ending", "code"), [("SUCCEEDED", 0), ("FAILED", 1), ("FAILED", 2)])
def test_it_ships_the_job_shows_the_log_and_ends_as_the_job_did(
    submit, dashboard, monkeypatch, ending, code
):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "hunter2")
    details = {"type": "SUBMISSION", "status": ending, "entrypoint": "", "driver_exit_code": code}
    dashboard.answers = {
        "version": (200, {"ray_version": ray.__version__}),
        "GET /api/packages": (404, ""),
        "PUT": (200, ""),
        "POST /": (200, {"job_id": "a", "submission_id": "a"}),
        "jobs": (200, details),
        "/logs": (200, {"logs": "the job's own words\n"}),
    }
    status, said = submit(dashboard.url)
    assert status == code and "the job's own words" in said
    with zipfile.ZipFile(io.BytesIO(dashboard.bodies["PUT"])) as shipped:
        text = shipped.read("job.yaml").decode()
        assert "epochs: 2" in text and "ctrdist/train/step.py" in shipped.namelist()
    assert "hunter2" not in text + dashboard.bodies["POST"].decode()

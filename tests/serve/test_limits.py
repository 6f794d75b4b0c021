"""The server under too much load, in this process, with small limits and a head that can wait."""

import contextlib
import errno
import http.client
import json
import shutil
import socket
import threading
import time
import urllib.parse

import pytest

from ctrdist import api, storage
from ctrdist.errors import JobError
from ctrdist.score import blocks
from ctrdist.serve import connections, live, routes, server
from ctrdist.serve.limits import Limits
from ctrdist.serve.live import LiveBundle
from tests.jobs import make_rows
from tests.serve.served import samples, switch

pytestmark = pytest.mark.timeout(300)
BODY = json.dumps({"rows": make_rows(1)}).encode()
HEAD = b"POST /score HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n"
PATIENT = {"read_seconds": 600, "queue_seconds": 600, "slow_upload_seconds": 600}
"""So that a slow machine reaches no time limit but the one that a test sets."""


class Running:
    """A server with one scoring thread in each queue. Its head waits while `gate` is clear."""

    def __init__(self, port, stack):
        self.port, self._stack = port, stack
        self.gate, self.blocks, self.logged = threading.Event(), 0, []
        self.gate.set()

    def before_block(self, *_):
        self.blocks += 1
        self.gate.wait()

    def send(self, content):
        connection = self._stack.enter_context(socket.create_connection(("127.0.0.1", self.port)))
        connection.sendall(content)
        return connection

    def post(self, body=BODY, declared=None, path="/score", headers=""):
        head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {declared or len(body)}\r\n"
        return self.send(f"{head}{headers}\r\n".encode() + body)

    def get(self, path):
        with self.send(f"GET {path} HTTP/1.1\r\nHost: a\r\n\r\n".encode()) as connection:
            return answer(connection)

    def metric(self, name):
        return samples(self.get("/metrics").text).get(name, 0)

    def count(self, status):
        return self.metric(f'ctrdist_requests_total{{status="{status}"}}')

    def occupy(self, body=BODY):
        """Keeps a scoring thread in the head until the gate opens."""
        self.gate.clear()
        connection = self.post(body)
        until(lambda: self.blocks == 1)
        return connection


def answer(connection):
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.text = response.read().decode()
    return response


def is_told_to_retry(connection):
    response = answer(connection)
    return (response.status, response.getheader("Retry-After")) == (503, "1")


def until(condition):
    while not condition():
        time.sleep(0.01)


@pytest.fixture(scope="module")
def bundle(trained):
    return LiveBundle(str(trained / "bundle"), print)


@pytest.fixture
def start(bundle, monkeypatch):
    monkeypatch.setattr(routes, "cores", lambda: 1)

    def started(name="ctrdist", **limits):
        listener = stack.enter_context(server.listen("127.0.0.1", 0))
        running = Running(listener.getsockname()[1], stack)
        limits = Limits(**PATIENT | {"drain_seconds": 0} | limits)
        running.server = server.Server(bundle, None, name, running.logged.append, limits)
        running.thread = threading.Thread(target=running.server.run, args=([listener],))
        running.thread.start()
        network = bundle.model.predictor.network
        stack.enter_context(network.register_forward_pre_hook(running.before_block))
        stack.callback(running.thread.join)
        stack.callback(setattr, running.server, "should_exit", True)
        stack.callback(running.gate.set)
        return running

    with contextlib.ExitStack() as stack:
        yield started


@pytest.mark.parametrize("limit", [{"queue_length": 2}, {"queue_bytes": 3 * len(BODY)}], ids=str)
def test_a_full_queue_refuses_before_the_body_comes_and_the_probes_answer(start, limit):
    running = start(**limit)
    taken = [running.occupy(), running.post(), running.post()]
    until(lambda: running.metric("ctrdist_queued") == 2)
    assert is_told_to_retry(running.post(b"", declared=len(BODY)))
    assert running.get("/v2/health/ready").status == 200
    running.gate.set()
    assert [answer(connection).status for connection in taken] == [200] * 3
    assert answer(running.post()).status == 200
    assert (running.count(200), running.count(503)) == (4, 1)


def test_a_request_waits_for_a_thread_only_so_long(start):
    running = start(queue_seconds=1)
    first = running.occupy()
    assert is_told_to_retry(running.post())
    running.gate.set()
    assert answer(first).status == 200 and running.blocks == 1


def test_the_work_of_clients_that_hung_up_is_dropped(start, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 1)
    running = start()
    clients = [running.occupy(json.dumps({"rows": make_rows(50)}).encode())]
    clients += [running.post(BODY.ljust(size)) for size in range(0, 400_000, 20_000)]
    until(lambda: running.metric("ctrdist_queued") == 20)
    for client in clients:
        client.close()
    until(lambda: running.count(499) == 21)
    running.gate.set()
    assert answer(running.post()).status == 200
    assert running.blocks == 2  # the first of the fifty, and the last request's


def test_a_small_request_does_not_wait_behind_large_ones(start):
    running = start(large_bytes=len(BODY))
    running.occupy(BODY + b" ")
    running.post(BODY + b" ")
    until(lambda: running.metric("ctrdist_queued") == 1)
    assert answer(running.post(b"{}")).status == 400


@pytest.mark.parametrize(
    "sent",
    [b"", HEAD[:25], HEAD + b"{"],
    ids=["nothing", "half the headers", "half the body"],
)
def test_a_stalled_client_is_refused_and_its_connection_closed(start, sent):
    connection = start(read_seconds=0.2).send(sent)
    assert is_told_to_retry(connection)
    while connection.recv(1000):
        pass


def test_a_client_that_sends_all_of_a_refused_body_can_read_the_answer(start):
    running = start(queue_bytes=1000)
    small, large = running.post(b" " * 100_000), running.post(b" " * 10_000_000)
    assert is_told_to_retry(small) and is_told_to_retry(large)
    small.sendall(b"GET /v2 HTTP/1.1\r\nHost: a\r\n\r\n")
    assert answer(small).status == 200 and large.recv(1) == b""


def test_scoring_may_take_longer_than_reading_may(start):
    running = start(read_seconds=1)
    first = running.occupy()
    assert is_told_to_retry(running.send(b""))
    running.gate.set()
    assert answer(first).status == 200


def test_the_connection_that_has_been_idle_longest_makes_room(start):
    running = start(connections=3)
    busy, oldest, newer = running.occupy(), running.send(b""), running.send(b"")
    assert running.get("/v2/health/live").status == 200
    assert is_told_to_retry(oldest)
    running.gate.set()
    newer.sendall(b"GET /v2 HTTP/1.1\r\nHost: a\r\n\r\n")
    assert answer(busy).status == answer(newer).status == 200


def test_a_connection_that_has_just_come_outlasts_one_that_was_answered(start, monkeypatch):
    monkeypatch.setattr(connections, "_NEW_SECONDS", 600)
    running, request = start(connections=2), b"GET /v2 HTTP/1.1\r\nHost: a\r\n\r\n"
    new, answered = running.send(b""), running.send(request)
    assert answer(answered).status == running.get("/v2/health/live").status == 200
    new.sendall(request)
    assert answer(new).status == 200


def test_the_oldest_of_too_many_uploads_makes_room(start):
    running, stalled = start(uploads=2), []
    for count in (1, 2):
        stalled.append(running.post(BODY[:5], declared=len(BODY)))
        until(lambda count=count: running.metric("ctrdist_uploads") == count)
    assert answer(running.post()).status == 200
    assert is_told_to_retry(stalled[0])
    stalled[1].sendall(BODY[5:])
    assert answer(stalled[1]).status == 200


@pytest.mark.parametrize(
    ("slow_seconds", "sent", "status"),
    [(600, len(BODY), 200), (600, 950, 503), (0.5, 950, 200)],
    ids=["a smaller one comes in", "a larger one waits", "a larger one displaces a slow one"],
)
def test_a_stalled_upload_gives_up_its_bytes(start, slow_seconds, sent, status):
    running = start(upload_bytes=1000, slow_upload_seconds=slow_seconds)
    stalled = running.post(b" " * 940, declared=2000)
    until(lambda: running.metric("ctrdist_uploads") == 1)
    time.sleep(0.5 if slow_seconds < 1 else 0)
    assert answer(running.post(BODY.ljust(sent))).status == status
    assert running.metric("ctrdist_uploads") == (0 if status == 200 else 1)
    assert status == 503 or is_told_to_retry(stalled)


def test_a_stalled_upload_does_not_keep_the_server_from_ending(start):
    running = start(finish_seconds=0)
    stalled = running.post(b"{", declared=99)
    until(lambda: running.metric("ctrdist_uploads") == 1)
    running.server.should_exit = True
    running.thread.join()
    assert is_told_to_retry(stalled)


def test_a_failure_and_a_compressed_body_are_counted(start, monkeypatch):
    running = start()
    assert answer(running.post(headers="Content-Encoding: gzip\r\n")).status == 415
    monkeypatch.setattr(running.gate, "wait", lambda: 1 / 0)
    failed = answer(running.post())
    assert failed.status == 500 and "its log" in json.loads(failed.text)["error"]
    assert "ZeroDivisionError" in running.logged[0]
    assert running.count(415) == running.count(500) == 1


@pytest.mark.parametrize("name", ["ads.v2", "{x:int} é%2F?"])
def test_the_model_answers_to_its_name(start, name):
    running, path = start(name), f"/v2/models/{urllib.parse.quote(name)}"
    inputs = [
        {"name": column, "shape": [1], "datatype": "BYTES", "data": [value]}
        for column, value in make_rows(1)[0].items()
    ]
    body = json.dumps({"inputs": inputs}).encode()
    assert json.loads(answer(running.post(body, path=f"{path}/infer")).text)["model_name"] == name
    for route in (path, f"{path}/ready", f"{path}/versions/1"):
        assert json.loads(running.get(route).text)["name"] == name
    assert running.get("/v2/models/ctrdist/ready").status == 404
    assert answer(running.post(body, path="/v2/models/ctrdist/infer")).status == 404


@pytest.mark.parametrize("name", ["", "..", "a/b", "a\n"])
def test_a_name_that_no_url_can_hold_is_refused(trained, name):
    with pytest.raises(JobError, match="--name"):
        api.serve(trained / "bundle", port=0, name=name)


def test_a_calibrated_bundle_has_another_id(bundle):
    manifest = bundle.model.predictor.manifest
    calibrated = manifest.model_copy(update={"calibration": [(1.0, 0.1)]})
    assert live.bundle_id(manifest) == bundle.model.bundle_id != live.bundle_id(calibrated)


def test_a_bundle_that_found_the_temporary_folder_full_is_tried_again(
    trained, tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (link := tmp_path / "current").symlink_to(trained / "bundle")
    logged = []
    served = LiveBundle(str(link), logged.append)
    switch(link, shutil.copytree(trained / "bundle", tmp_path / "new"))
    first = served.model
    with monkeypatch.context() as patch:
        patch.setattr(storage, "copy", full)
        served.refresh()
    assert served.model is first and "No space left" in logged[0]
    until(lambda: served.refresh() or served.model is not first)
    assert served.changes == {"loaded": 1, "refused": 0, "postponed": 1}


def test_requests_that_wait_together_are_scored_together_as_each_is_alone(start):
    rows = make_rows(6)
    bodies = [{"rows": [row]} for row in rows] + [{"rows": rows[:2]}]
    odd = [{"tags": ["t1:2"]}, {"user": 1e20}, {"user": True}, {"price": "cheap"}, {"price": 1e39}]
    wrong = [{"rows": [rows[0] | cells]} for cells in odd] + [{"rows": [{"user": "u1"}]}, {}]
    running = start()

    def answers(bodies):
        sent = [running.post(json.dumps(body).encode()) for body in bodies]
        if not running.gate.is_set():
            until(lambda: running.metric("ctrdist_queued") == len(bodies))
            running.gate.set()
        return [json.loads(answer(connection).text) for connection in sent]

    alone = [answers([body])[0] for body in bodies + wrong]
    for company in (bodies, bodies + wrong[:3], bodies + wrong):
        running.blocks = 0
        running.occupy()
        for together, expected in zip(answers(company), alone, strict=False):
            assert together.get("error") == expected.get("error")
            assert together.get("scores") == pytest.approx(expected.get("scores"), abs=1e-6)
        assert running.blocks == 2 or company is not bodies

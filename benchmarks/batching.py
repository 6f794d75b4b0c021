"""One row a request, from one client and from sixteen, on the Criteo sample's model.

    python -m benchmarks.batching [OTHER_CHECKOUT]

The clients share the server's cores, so they are plain sockets in one thread. With another checkout
of ctrdist, its server takes turns with this one's. It needs CTRDIST_TEST_DATA.
"""

import contextlib
import json
import os
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from statistics import median

from benchmarks import workload
from benchmarks.latency import raw_rows
from ctrdist.config import recipes
from tests.serve.served import served

ROUNDS, SECONDS = 5, 3


def load(url: str, bodies: list[bytes], clients: int) -> tuple[float, float]:
    """Requests a second, and the median milliseconds. Each client waits for its answer."""
    host, port = url.removeprefix("http://").split(":")
    head = b"POST /score HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n"
    latencies: list[float] = []
    sent_at, received = {}, {}

    def send(connection: socket.socket) -> None:
        body = bodies[len(latencies) % len(bodies)]
        sent_at[connection], received[connection] = time.perf_counter(), b""
        connection.sendall(head % len(body) + body)

    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(clients):
            connection = stack.enter_context(socket.create_connection((host, int(port))))
            selector.register(connection, selectors.EVENT_READ)
            send(connection)
        end = time.perf_counter() + SECONDS
        while time.perf_counter() < end:
            for key, _ in selector.select():
                received[key.fileobj] += key.fileobj.recv(2**16)
                if received[key.fileobj].endswith(b"}"):
                    assert received[key.fileobj].startswith(b"HTTP/1.1 200")
                    latencies.append(time.perf_counter() - sent_at[key.fileobj])
                    send(key.fileobj)
    return len(latencies) / SECONDS, 1000 * median(latencies)


def main() -> None:
    data = os.path.abspath(os.environ["CTRDIST_TEST_DATA"])
    bodies = [json.dumps({"rows": [row]}).encode() for row in raw_rows(f"{data}/criteo/valid.tsv")]
    checkouts = {"this one": os.getcwd()} | {path: os.path.abspath(path) for path in sys.argv[1:]}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        os.symlink(data, f"{folder}/data")
        # The last checkout makes the bundle, as a later release reads an earlier one's.
        maker = os.environ | {"PYTHONPATH": [*checkouts.values()][-1]}
        job = recipes.folder() / "criteo/sample.yaml"
        for command in (
            ["train", job, "run_dir=run", "data.test=null"],
            ["export", "run", "bundle"],
        ):
            subprocess.check_call(
                [sys.executable, "-m", "ctrdist", *command], cwd=folder, env=maker
            )
        urls = {}
        for name, path in checkouts.items():
            with contextlib.chdir(path):
                urls[name] = stack.enter_context(served(f"{folder}/bundle")).url
        turns = [(name, clients) for name in urls for clients in (1, 16)]
        rounds = [[load(urls[name], bodies, n) for name, n in turns] for _ in range(1 + ROUNDS)]
    print(workload.hardware())
    for (name, clients), results in zip(turns, zip(*rounds[1:], strict=True), strict=True):
        rates, latencies = zip(*results, strict=True)
        print(
            f"{name}, {clients} client(s): {workload.spread(rates)} requests/s, "
            f"median {workload.spread(latencies, '.3f')} ms"
        )


if __name__ == "__main__":
    main()

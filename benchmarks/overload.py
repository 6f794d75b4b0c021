"""`ctrdist serve` at ten times the load that it can take, on the Criteo sample's model.

    python -m benchmarks.overload [--rows 500] [--bundle BUNDLE]

It needs CTRDIST_TEST_DATA, and trains the model unless BUNDLE is one of it. It exits with 1 if a
target is missed, or if the clients could not send the whole load.
"""

import argparse
import asyncio
import contextlib
import http.client
import itertools
import json
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import psutil

from benchmarks import workload
from benchmarks.latency import ITEM, raw_rows
from ctrdist import api
from ctrdist.config import recipes
from tests.serve.served import served

FACTOR, SECONDS, CALM_SECONDS = 10, 30, 5
HANG_UP_EVERY, STALLED_UPLOADS, STALLED_HEADERS = 5, 120, 200
PATIENCE_SECONDS = 5
"""After this long, any client hangs up."""
WINDOW, USUAL_FACTOR = 20, 1.5
"""Latency is back once this many answers in a row are 200, with a median within this factor."""
PROBES = "/v2/health/live", "/v2/health/ready"
Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def post(body: bytes, declared: int | None = None) -> bytes:
    head = f"POST /score HTTP/1.1\r\nHost: a\r\nContent-Length: {declared or len(body)}\r\n\r\n"
    return head.encode() + body


async def exchange(stream: Stream, request: bytes) -> int:
    """The answer's status."""
    reader, writer = stream
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head.lower())
    await reader.readexactly(int(length[1]))
    return int(head.split()[1])


class Clients:
    """They keep their connections alive, and open another whenever all are in use."""

    def __init__(self, port: int) -> None:
        self.port, self.outcomes, self._free = port, Counter[int | str](), list[Stream]()
        self._running = set[asyncio.Task]()

    async def connect(self) -> Stream:
        return await asyncio.open_connection("127.0.0.1", self.port)

    async def ask(self, request: bytes) -> int | str:
        stream = None
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                while self._free and self._free[-1][0].at_eof():
                    self._free.pop()[1].close()
                stream = self._free.pop() if self._free else await self.connect()
                outcome: int | str = await exchange(stream, request)
            self._free.append(stream)
            stream = None
        except TimeoutError:
            outcome = "timed out"
        except (OSError, asyncio.IncompleteReadError):
            outcome = "cut off"
        finally:
            if stream:
                stream[1].transport.abort()
        self.outcomes[outcome] += 1
        return outcome

    async def hang_up(self, request: bytes) -> None:
        with contextlib.suppress(OSError):
            _, writer = await self.connect()
            writer.write(request)
            writer.close()
        self.outcomes["hung up"] += 1

    async def stall(self, start: memoryview, delay: float) -> None:
        """Sends the start of a request, and does so again whenever the server hangs up."""
        await asyncio.sleep(delay)
        loop = asyncio.get_running_loop()
        while True:
            with contextlib.suppress(OSError), socket.socket() as connection:
                connection.setblocking(False)
                await loop.sock_connect(connection, ("127.0.0.1", self.port))
                await loop.sock_sendall(connection, start)
                while await loop.sock_recv(connection, 4096):
                    pass

    async def at_rate(self, request: bytes, rate: float, hang_up_every: int | None) -> int:
        """Starts requests on a schedule for `SECONDS`, answered or not. Returns how many."""
        sent, start = 0, time.monotonic()
        while (elapsed := time.monotonic() - start) < SECONDS:
            while sent <= rate * elapsed:
                hangs_up = hang_up_every and sent % hang_up_every == 0
                task = asyncio.create_task((self.hang_up if hangs_up else self.ask)(request))
                self._running.add(task)
                task.add_done_callback(self._running.discard)
                sent += 1
            await asyncio.sleep(0.002)
        return sent

    def close(self) -> None:
        while self._free:
            self._free.pop()[1].close()


async def latencies(clients: Clients, request: bytes, seconds: float) -> list[float]:
    """Of one client's requests, each sent once the last is answered."""
    times, end = [], time.monotonic() + seconds
    while (start := time.monotonic()) < end:
        assert await clients.ask(request) == 200
        times.append(time.monotonic() - start)
    return times


async def recovery(port: int, request: bytes, usual: float) -> float:
    """Seconds until the end of the first window of usual answers."""
    clients, times, start = Clients(port), list[float](), time.monotonic()
    while len(times) < WINDOW or median(times[-WINDOW:]) > USUAL_FACTOR * usual:
        sent = time.monotonic()
        if sent > start + SECONDS:
            return float("inf")
        if await clients.ask(request) == 200:
            times.append(time.monotonic() - sent)
        else:
            times.clear()
    return time.monotonic() - start


def probe(port: int, seconds: float) -> list[float]:
    """Ten times a second, on a new connection, as a kubelet does. A failure takes for ever."""
    times, end = [], time.monotonic() + seconds
    for path in itertools.cycle(PROBES):
        if (start := time.monotonic()) > end:
            break
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=SECONDS)
        try:
            connection.request("GET", path)
            is_up = connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            is_up = False
        connection.close()
        times.append(time.monotonic() - start if is_up else float("inf"))
        time.sleep(0.1)
    return times


def mebibytes(pid: int, name: str) -> float:
    """`VmRSS` is the process's resident memory, and `VmHWM` the most that it has ever been."""
    return int(re.search(rf"{name}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 2**10


def others_cpu_seconds() -> float:
    """The CPU time of the whole machine, less that of this process and its children."""
    machine, this = psutil.cpu_times(), psutil.Process()
    ours = [process.cpu_times() for process in (this, *this.children())]
    busy = sum(machine) - machine.idle - machine.iowait
    return busy - sum(times.user + times.system for times in ours)


async def measure(port: int, pid: int, request: bytes, prober: ProcessPoolExecutor) -> bool:
    idle, calm, others = mebibytes(pid, "VmRSS"), Clients(port), others_cpu_seconds()
    usual = median(await latencies(calm, request, CALM_SECONDS))
    saturating = (latencies(calm, request, CALM_SECONDS) for _ in range(4 * len(workload.CORES)))
    capacity = sum(map(len, await asyncio.gather(*saturating))) / CALM_SECONDS
    calm.close()
    others = (others_cpu_seconds() - others) / (2 * CALM_SECONDS)
    print(f"usual latency {1000 * usual:.1f} ms; capacity {capacity:,.0f} requests/s")
    print(f"other processes used {others:.2f} cores meanwhile")

    clients, large_clients, others = Clients(port), Clients(port), others_cpu_seconds()
    upload = memoryview(post(b" " * 15_000_000, declared=16_000_000))
    stalls = [(upload, STALLED_UPLOADS), (upload[:25], STALLED_HEADERS)]
    stalling = [
        asyncio.create_task(clients.stall(start, delay=CALM_SECONDS * number / count))
        for start, count in stalls
        for number in range(count)
    ]
    probing = prober.submit(probe, port, SECONDS + 2)
    large = post(b'{"rows": [' + b"1," * 5_000_000 + b"1]}")
    sent, _ = await asyncio.gather(
        clients.at_rate(request, FACTOR * capacity, HANG_UP_EVERY),
        large_clients.at_rate(large, 1, hang_up_every=None),
    )
    for task in stalling:
        task.cancel()
    back = await recovery(port, request, usual)
    others = (others_cpu_seconds() - others) / (SECONDS + back)
    probes, peak = await asyncio.wrap_future(probing), mebibytes(pid, "VmHWM")

    factor = sent / SECONDS / capacity
    print(f"load: {sent / SECONDS:,.0f} requests/s, {factor:.1f}× capacity, for {SECONDS} s")
    print(f"outcomes: {dict(clients.outcomes)}; of 10 MB bodies: {dict(large_clients.outcomes)}")
    print(f"memory: {idle:.0f} MiB idle, {peak:.0f} MiB at most: {peak / idle:.2f}× (target: 2)")
    print(f"probes: median {median(probes):.3f} s, slowest {max(probes):.3f} s (target: 1)")
    print(f"usual latency is back after {back:.2f} s (target: 2)")
    print(f"other processes used {others:.2f} cores meanwhile")
    return factor > 0.99 * FACTOR and peak < 2 * idle and max(probes) < 1 and back < 2


def trained_bundle(folder: str, data: str) -> str:
    files = f"data.train={data}/criteo/train.tsv.gz", f"data.valid={data}/criteo/valid.tsv"
    job = str(recipes.folder() / "criteo/sample.yaml")
    api.train(job, f"run_dir={folder}/run", *files, "data.test=null", "train.epochs=1")
    api.export(f"{folder}/run", bundle := f"{folder}/bundle")
    return bundle


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500, help="candidates in each request")
    parser.add_argument("--bundle")
    options, data = parser.parse_args(), os.path.abspath(os.environ["CTRDIST_TEST_DATA"])
    rows = raw_rows(f"{data}/criteo/valid.tsv")[: options.rows]
    content = {
        "rows": [{column: row[column] for column in ITEM} for row in rows],
        "shared": {column: value for column, value in rows[0].items() if column not in ITEM},
    }
    print(workload.hardware())
    # The probes come from a process of their own, so that they don't wait for the busy clients.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as prober,
        served(options.bundle or trained_bundle(folder, data)) as server,
    ):
        port = int(server.url.rpartition(":")[2])
        prober.submit(probe, port, 0.1).result()
        request = post(json.dumps(content).encode())
        return 0 if asyncio.run(measure(port, server.process.pid, request, prober)) else 1


if __name__ == "__main__":
    sys.exit(main())

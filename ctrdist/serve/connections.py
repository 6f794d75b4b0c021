"""Bounds on the open connections, and on how long one may keep the server waiting.

Uvicorn has neither: it waits for a request's headers for ever, and `limit_concurrency` closes no
connection and refuses the probes too.
"""

import asyncio
import contextlib
import resource
import time
from collections.abc import Iterator
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

from ctrdist.serve.limits import RETRY_SECONDS, Limits

STATE_KEY = "connection"
"""A request's `Connection` is under this key of its ASGI state."""
_FIRST_READ_BYTES, _READ_BYTES = 2**16, 2**18
"""Until a request has been taken on, reads are smaller, as a refused one's last read is kept."""
_UNWANTED_BYTES = 2**19
"""How much of a refused body is parsed, so that its connection can be used again."""
_NEW_SECONDS = 2
_GOODBYE = (
    "HTTP/1.1 503 Service Unavailable\r\n"
    f"Retry-After: {RETRY_SECONDS}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
).encode()


class Connections:
    """Past the limit, a new connection takes the place of the one that has been idle longest."""

    def __init__(self, limits: Limits) -> None:
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._most = min(limits.connections, open_files // 2)  # a new bundle needs files too
        self._idle_seconds = limits.read_seconds
        self._open = set[Connection]()
        self._idle = dict[Connection, float]()
        """Since when each has waited for its client to send or to read, oldest first."""
        self._timer: asyncio.TimerHandle | None = None
        self.buffer = memoryview(bytearray(_READ_BYTES))
        """All can share it, as the event loop hands on each read before it makes the next."""

    def protocol(self, app_state: dict[str, Any], **arguments: Any) -> "Connection":
        """For Uvicorn's option `http`."""
        return Connection(self, app_state, arguments)

    def add(self, connection: "Connection") -> None:
        self._open.add(connection)
        self.start_clock(connection)
        if len(self._open) > self._most:
            self._dismiss(self._most_dispensable())

    def remove(self, connection: "Connection") -> None:
        self.stop_clock(connection)
        self._open.discard(connection)

    def start_clock(self, connection: "Connection") -> None:
        self.stop_clock(connection)
        if connection in self._open:
            self._idle[connection] = time.monotonic()
            if not self._timer:
                self._set_timer(self._idle_seconds)

    def stop_clock(self, connection: "Connection") -> None:
        self._idle.pop(connection, None)

    def _most_dispensable(self) -> "Connection":
        """Spares those that have only just come, as a busy loop may not have read them yet."""
        recently = time.monotonic() - _NEW_SECONDS
        settled = (c for c, since in self._idle.items() if c.has_asked or since < recently)
        return next(settled, next(iter(self._idle)))

    def _set_timer(self, seconds: float) -> None:
        """One timer does for all, which is cheaper than two for each request."""
        self._timer = asyncio.get_running_loop().call_later(seconds, self._dismiss_overdue)

    def _dismiss_overdue(self) -> None:
        self._timer = None
        while self._idle:
            oldest, since = next(iter(self._idle.items()))
            seconds_left = since + self._idle_seconds - time.monotonic()
            if seconds_left > 0:
                self._set_timer(seconds_left)
                return
            self._dismiss(oldest)

    def _dismiss(self, connection: "Connection") -> None:
        self.remove(connection)
        connection.dismiss()


class Connection(asyncio.BufferedProtocol):
    """Passes a socket's events on to Uvicorn's protocol."""

    _transport: asyncio.Transport

    def __init__(
        self, connections: Connections, app_state: dict[str, Any], arguments: dict[str, Any]
    ) -> None:
        self._connections = connections
        self._http = H11Protocol(app_state=app_state | {STATE_KEY: self}, **arguments)
        self._task: asyncio.Task[Any] | None = None
        """That of the request which has been taken on."""
        self._unwanted_bytes, self._is_lingering = 0, False
        self.has_asked, self.is_lost = False, False

    @property
    def is_paused(self) -> bool:
        return not self._transport.is_reading()

    def begin_request(self) -> None:
        self.has_asked, self._unwanted_bytes = True, 0
        self._connections.start_clock(self)

    @contextlib.contextmanager
    def taken_on(self) -> Iterator[None]:
        """While a request is read and scored, which have time limits of their own.

        If the client hangs up meanwhile, the current task is cancelled.
        """
        self._connections.stop_clock(self)
        self._task = asyncio.current_task()
        try:
            yield
        finally:
            self._task = None
            self._connections.start_clock(self)

    def dismiss(self) -> None:
        if not self._is_lingering:
            self._transport.write(_GOODBYE)
        self._transport.abort()  # `close` would wait for a client that reads nothing

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        self._transport = transport
        self._http.connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        if self._task:
            self._task.cancel()
        self._connections.remove(self)
        self._http.connection_lost(exc)
        del self._http  # it refers to this, and the cycle would keep its buffers until a collection

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._task or self._is_lingering:
            return self._connections.buffer
        return self._connections.buffer[:_FIRST_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if self._is_lingering:
            return
        if not self._task:
            self._unwanted_bytes += nbytes
        if self._unwanted_bytes > _UNWANTED_BYTES:
            self._linger()
        else:
            self._http.data_received(bytes(self._connections.buffer[:nbytes]))

    def eof_received(self) -> None:
        self._http.eof_received()

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _linger(self) -> None:
        """Drops the rest unparsed. Closing now would reset a client that has yet to read why."""
        self._is_lingering = True
        self._transport.write_eof()

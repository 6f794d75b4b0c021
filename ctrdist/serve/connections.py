"""Bounds on the open connections, and on how long one may keep the server waiting.

Uvicorn has neither: it waits for a request's headers for ever, and `limit_concurrency` closes no
connection and refuses the probes too.
"""

import asyncio
import contextlib
import resource
import time
from collections.abc import Iterator
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ctrdist.serve.limits import RETRY_SECONDS, Limits

STATE_KEY = "connection"
"""A request's `Connection` is under this key of its ASGI state."""
_READ_BYTES = 2**18
_FIRST_READ_BYTES = 2**16
"""Reads are smaller until a request is admitted, as Uvicorn keeps a refused request's last read."""
_UNWANTED_BYTES = 2**19
"""How much of a refused body is parsed, so that its connection can be used again."""
_NEW_SECONDS = 2
"""How long a connection that has sent no request counts as new."""
_GOODBYE = (
    "HTTP/1.1 503 Service Unavailable\r\n"
    f"Retry-After: {RETRY_SECONDS}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"
).encode()


class Connections:
    """Past the limit, a new connection takes the place of the one that has been idle longest."""

    def __init__(self, limits: Limits) -> None:
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        # Half of the files are left for loading a new bundle.
        self._max_open = min(limits.connections, open_files // 2)
        self._idle_seconds = limits.read_seconds
        self._open = set[Connection]()
        self._idle = dict[Connection, float]()
        """When each idle connection began to wait for its client, oldest first."""
        self._timer: asyncio.TimerHandle | None = None
        self.buffer = memoryview(bytearray(_READ_BYTES))
        """Shared by all connections, as the event loop handles each read before the next."""

    def protocol(self, app_state: dict[str, Any], **arguments: Any) -> "Connection":
        """For Uvicorn's option `http`."""
        return Connection(self, app_state, arguments)

    def add(self, connection: "Connection") -> None:
        self._open.add(connection)
        self.start_clock(connection)
        if len(self._open) > self._max_open:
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
        """Spares new connections, whose requests a busy event loop may not have read yet."""
        recently = time.monotonic() - _NEW_SECONDS
        for connection, idle_since in self._idle.items():
            if connection.has_asked or idle_since < recently:
                return connection
        return next(iter(self._idle))

    def _set_timer(self, seconds: float) -> None:
        """One timer for all connections is cheaper than two for each request."""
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
        self._http = HttpToolsProtocol(app_state=app_state | {STATE_KEY: self}, **arguments)
        self._task: asyncio.Task[Any] | None = None
        """The task of the admitted request, while there is one."""
        self._unwanted_bytes = 0
        self._is_lingering = False
        self.has_asked = False
        self.is_lost = False

    @property
    def is_paused(self) -> bool:
        return not self._transport.is_reading()

    def begin_request(self) -> None:
        self.has_asked = True
        self._unwanted_bytes = 0
        self._connections.start_clock(self)

    @contextlib.contextmanager
    def admitted(self) -> Iterator[None]:
        """Stops the idle clock while a request is read and scored, which have their own limits.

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
        self._transport = cast(asyncio.Transport, transport)
        self._http.connection_made(self._transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_lost = True
        if self._task:
            self._task.cancel()
        self._connections.remove(self)
        self._http.connection_lost(exc)
        del self._http  # breaks a cycle that would keep its buffers until the next collection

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

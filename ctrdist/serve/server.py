"""`ctrdist serve`: the process, on Uvicorn."""

import contextlib
import gc
import ipaddress
import signal
import socket
import sys
from collections.abc import Iterator
from types import FrameType

import uvicorn

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.base.threads import repeating
from ctrdist.errors import JobError, RunError
from ctrdist.serve.connections import Connections
from ctrdist.serve.limits import Limits
from ctrdist.serve.live import LiveBundle
from ctrdist.serve.routes import Routes

_DISK_POLL_SECONDS = 0.5
_STORE_POLL_SECONDS = 10
_SWITCH_SECONDS = 0.0005
"""How soon a scoring thread must give up the GIL. The event loop waits that long after each system
call, and with Python's 5 ms a few hundred connections would keep a probe waiting for seconds."""


def run(
    bundle: str,
    host: str,
    port: int,
    token: str | None,
    log: Logger,
    name: str,
    ranker: str | None = None,
) -> None:
    if token == "":
        raise JobError("CTRDIST_TOKEN is empty; give it a secret, or unset it to serve without one")
    if name in ("", ".", "..") or "/" in name or not name.isprintable():
        raise JobError(
            f"--name: {name!r} can't be one part of a URL's path; try letters and digits"
        )
    with _short_pauses():
        _serve(LiveBundle(bundle, log, ranker), host, port, token, log, name)


def _serve(
    live: LiveBundle, host: str, port: int, token: str | None, log: Logger, name: str
) -> None:
    server = Server(live, token, name, log, Limits())
    listener = listen(host, port)
    address, port = listener.getsockname()[:2]
    if not (token or ipaddress.ip_address(address).is_loopback):
        log("Warning: anyone who can reach this port can score rows; set CTRDIST_TOKEN.")
    url_host = f"[{address}]" if listener.family == socket.AF_INET6 else address
    poll_seconds = _DISK_POLL_SECONDS if storage.is_local(live.uri) else _STORE_POLL_SECONDS
    with listener, repeating(server.refresh, poll_seconds), contextlib.suppress(KeyboardInterrupt):
        log(f"Serving {live.uri} at http://{url_host}:{port}")
        server.run([listener])


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise RunError(f"can't listen on {host}, port {port}: {error}") from None
    # asyncio sets this only on sockets of its own. Without it, each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """After SIGTERM it is not ready, but serves on for a while, with no keep-alive."""

    def __init__(
        self, live: LiveBundle, token: str | None, name: str, log: Logger, limits: Limits
    ) -> None:
        self._live = live
        self.routes = Routes(live, token, name, log, limits, lambda: not self.should_exit)
        config = uvicorn.Config(
            self.routes.application(),
            loop="uvloop",
            http=Connections(limits).protocol,  # type: ignore[arg-type]  # it only calls this
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_lame_duck=limits.drain_seconds,
            timeout_graceful_shutdown=limits.finish_seconds,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        with contextlib.closing(self.routes):
            super().run(sockets)

    def refresh(self) -> None:
        if not self.should_exit:  # loading a large bundle would hold up the exit
            self._live.refresh()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT:  # from a person, who has no load balancer to wait for
            self.config.timeout_lame_duck = 0
        super().handle_exit(sig, frame)


@contextlib.contextmanager
def _short_pauses() -> Iterator[None]:
    """Keeps the GIL from being held for long. Enter it before loading a model that may be freed."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # else each full collection visits all of torch's objects, for a third of a second
    try:
        yield
    finally:
        gc.unfreeze()
        sys.setswitchinterval(before)

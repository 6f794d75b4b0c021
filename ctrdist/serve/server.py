"""`ctrdist serve`: the routes, on Starlette and Uvicorn."""

import asyncio
import contextlib
import functools
import ipaddress
import secrets
import socket
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from ctrdist import __version__, storage
from ctrdist.console import Logger
from ctrdist.errors import JobError, RunError
from ctrdist.serve import protocols
from ctrdist.serve.live import LiveBundle
from ctrdist.serve.monitoring import ServerMetrics
from ctrdist.serve.protocols import MODEL_NAME, Answer, TooLarge
from ctrdist.threads import repeating
from ctrdist.train.machines import cores

MAX_BYTES = 2**24
_JSON_LENGTH = "Inference-Header-Content-Length"
Endpoint = Callable[[Request], Awaitable[Response]]


def run(bundle: str, host: str, port: int, token: str | None, log: Logger, name: str) -> None:
    if token == "":
        raise JobError("CTRDIST_TOKEN is empty; give it a secret, or unset it to serve without one")
    live = LiveBundle(bundle, log)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise RunError(f"can't listen on {host}, port {port}: {error}") from None
    # asyncio sets this only on sockets of its own. Without it, each response waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    address, port = listener.getsockname()[:2]
    if not (token or ipaddress.ip_address(address).is_loopback):
        log("Warning: anyone who can reach this port can score rows; set CTRDIST_TOKEN.")
    # Requests run side by side, one to a core, so each keeps to one thread.
    pool = ThreadPoolExecutor(cores(), "scoring", torch.set_num_threads, (1,))
    app = application(live, token, pool, name)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    watching = repeating(live.refresh, 0.5 if storage.is_local(bundle) else 10)
    with listener, pool, watching, contextlib.suppress(KeyboardInterrupt):
        log(f"Serving {bundle} at http://{f'[{address}]' if ':' in address else address}:{port}")
        server.run([listener])


def application(
    live: LiveBundle, token: str | None, pool: ThreadPoolExecutor, name: str = MODEL_NAME
) -> Starlette:
    metrics = ServerMetrics(live)

    async def scoring(request: Request, answer: Callable[..., Answer]) -> Response:
        with metrics.seconds.time():
            try:
                work = functools.partial(answer, live.predictor, await _body(request))
                found = await asyncio.get_running_loop().run_in_executor(pool, work)
                metrics.rows.inc(found.rows)
                response = _response(found)
            except JobError as error:
                response = _failure(413 if isinstance(error, TooLarge) else 400, str(error))
        metrics.requests.labels(response.status_code).inc()
        return response

    async def score(request: Request) -> Response:
        return await scoring(request, protocols.score)

    async def infer(request: Request) -> Response:
        length = request.headers.get(_JSON_LENGTH, str(MAX_BYTES))
        if not (length.isdecimal() and len(length) < 20):
            return _failure(400, f"{_JSON_LENGTH} must be a number of bytes")
        return await scoring(request, functools.partial(protocols.infer, json_bytes=int(length)))

    async def model(request: Request) -> Response:
        return JSONResponse(protocols.metadata(live.predictor))

    async def prometheus(request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def guarded(endpoint: Endpoint) -> Endpoint:
        async def checked(request: Request) -> Response:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            right = secrets.compare_digest(given.encode("latin-1"), (token or "").encode())
            if token and not (right and scheme.lower() == "bearer"):
                raise HTTPException(401, "send the bearer token", {"WWW-Authenticate": "Bearer"})
            return await endpoint(request)

        return checked

    about = {"name": "ctrdist", "version": __version__, "extensions": ["binary_tensor_data"]}
    routes = [
        Route("/score", guarded(score), methods=["POST"]),
        Route("/metrics", guarded(prometheus)),
        Route("/v2", guarded(_constant(about))),
        Route("/v2/health/live", _constant({"live": True})),
        Route("/v2/health/ready", _constant({"ready": True})),
    ]
    for path in (f"/v2/models/{name}", f"/v2/models/{name}/versions/1"):
        routes += [
            Route(path, guarded(model)),
            Route(f"{path}/ready", _constant({"name": name, "ready": True})),
            Route(f"{path}/infer", guarded(infer), methods=["POST"]),
        ]
    return Starlette(routes=routes, exception_handlers={HTTPException: _refusal})


async def _body(request: Request) -> bytes:
    if request.headers.get("Content-Encoding", "identity") != "identity":
        raise HTTPException(415, "send the body uncompressed")
    body, declared = bytearray(), int(request.headers.get("Content-Length", 0))
    try:
        parts = request.stream()
        while max(len(body), declared) <= MAX_BYTES:
            if not (part := await anext(parts, b"")):
                return bytes(body)
            body += part
    except ClientDisconnect:
        raise JobError("the body was cut off") from None
    raise TooLarge(f"the body is larger than the limit of {MAX_BYTES:,} bytes")


def _response(answer: Answer) -> Response:
    response = JSONResponse(answer.content)
    if not answer.binary:
        return response
    headers = {_JSON_LENGTH: str(len(response.body))}
    return Response(bytes(response.body) + answer.binary, 200, headers, "application/octet-stream")


def _constant(content: object) -> Endpoint:
    async def endpoint(request: Request) -> Response:
        return JSONResponse(content)

    return endpoint


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


def _failure(status: int, message: str) -> Response:
    return JSONResponse({"error": message}, status)

"""The server's routes, on Starlette, and the way of a scoring request through its limits."""

import asyncio
import functools
import secrets
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from ctrdist import __version__
from ctrdist.base.console import Logger
from ctrdist.base.hardware import cores
from ctrdist.errors import JobError
from ctrdist.score.recommender import as_recommender
from ctrdist.serve import protocols
from ctrdist.serve.batching import scores_alone, scores_together
from ctrdist.serve.connections import STATE_KEY, Connection
from ctrdist.serve.limits import RETRY_SECONDS, Limits, Overloaded, TooLarge
from ctrdist.serve.live import LiveBundle, ServedModel
from ctrdist.serve.monitoring import ServerMetrics
from ctrdist.serve.protocols import JSON_LENGTH, Answer, Call, RecommendRequest
from ctrdist.serve.queue import Queue, Ticket
from ctrdist.serve.uploads import Uploads, check_size

BUNDLE_HEADER = "Ctrdist-Bundle"
HUNG_UP = 499
"""nginx's status for a client that left before its answer. Only the metrics show it."""
_LONGEST_ERROR = 2000
"""Characters. A message may quote a name from the request, which can be of any length."""
_Parser = Callable[[ServedModel, bytes], Call | RecommendRequest]
"""Reads a body in one protocol."""


class _Asked(NamedTuple):
    parse: _Parser
    body: bytes


class Routes:
    def __init__(
        self,
        live: LiveBundle,
        token: str | None,
        name: str,
        log: Logger,
        limits: Limits,
        is_ready: Callable[[], bool],
    ) -> None:
        self._live = live
        self._token = token
        self._name = name
        self._log = log
        self._limits = limits
        self._is_ready = is_ready
        self._uploads = Uploads(limits)
        # Large bodies take seconds and much memory, so they get only some of the cores.
        self._large_bodies = Queue(max(cores() // 2, 1), limits, self._answers)
        self._small_bodies = Queue(cores(), limits, self._answers)
        self._metrics = ServerMetrics(live)
        self._metrics.uploads.set_function(lambda: len(self._uploads))
        self._metrics.queued.set_function(lambda: len(self._small_bodies) + len(self._large_bodies))

    def application(self) -> ASGIApp:
        routes = [
            Route("/score", self._score, methods=["POST"]),
            Route("/recommend", self._recommend, methods=["POST"]),
            Route("/metrics", self._prometheus),
            Route("/v2", self._server_metadata),
            Route("/v2/health/live", self._alive),
            Route("/v2/health/ready", self._ready),
        ]
        for path in ("/v2/models/{name}", "/v2/models/{name}/versions/1"):
            routes += [
                Route(path, self._model_metadata),
                Route(f"{path}/ready", self._model_ready),
                Route(f"{path}/infer", self._infer, methods=["POST"]),
            ]
        starlette = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

        async def application(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "http":
                _connection(scope).begin_request()
            await starlette(scope, receive, send)

        return application

    def close(self) -> None:
        self._small_bodies.close()
        self._large_bodies.close()

    async def _alive(self, request: Request) -> Response:
        return JSONResponse({"live": True})

    async def _ready(self, request: Request) -> Response:
        return self._readiness({})

    async def _model_ready(self, request: Request) -> Response:
        self._check_name(request)
        return self._readiness({"name": self._name})

    def _readiness(self, content: Mapping[str, str]) -> Response:
        ready = self._is_ready()
        return JSONResponse({**content, "ready": ready}, 200 if ready else 503)

    async def _server_metadata(self, request: Request) -> Response:
        self._check_token(request)
        extensions = ["binary_tensor_data"]
        return JSONResponse({"name": "ctrdist", "version": __version__, "extensions": extensions})

    async def _model_metadata(self, request: Request) -> Response:
        self._check_token(request)
        self._check_name(request)
        model = self._live.model
        if model.reader.job.retrieval:
            raise HTTPException(404, "Not Found: a retrieval model answers only POST /recommend")
        metadata = protocols.metadata(model.predictor, self._name)
        return JSONResponse(metadata, headers={BUNDLE_HEADER: model.bundle_id})

    async def _prometheus(self, request: Request) -> Response:
        self._check_token(request)
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _score(self, request: Request) -> Response:
        return await self._counted(request, protocols.score)

    async def _recommend(self, request: Request) -> Response:
        return await self._counted(request, protocols.recommend)

    async def _infer(self, request: Request) -> Response:
        json_length = request.headers.get(JSON_LENGTH)
        infer = functools.partial(protocols.infer, name=self._name, json_length=json_length)
        return await self._counted(request, infer)

    async def _counted(self, request: Request, parse: _Parser) -> Response:
        """Gives every outcome of a scoring request its status, and counts it."""
        start = time.perf_counter()
        try:
            response = await self._admitted(request, parse)
        except HTTPException as error:
            response = await _refusal(request, error)
        except Overloaded as error:
            response = _retry_later(str(error))
        except asyncio.CancelledError:
            if _connection(request.scope).is_lost:
                response = Response(status_code=HUNG_UP)
            else:  # Uvicorn is ending, and would answer 500
                response = _retry_later("the server is stopping")
        except TooLarge as error:
            response = _failure(413, str(error))
        except ClientDisconnect:
            response = Response(status_code=HUNG_UP)
        if response.status_code not in (200, 401):  # a scored answer names the model that it used
            response.headers.setdefault(BUNDLE_HEADER, self._live.model.bundle_id)
        self._metrics.requests.labels(response.status_code).inc()
        if response.status_code not in (503, HUNG_UP):  # quick refusals would hide a slow server
            self._metrics.seconds.observe(time.perf_counter() - start)
        return response

    async def _admitted(self, request: Request, parse: _Parser) -> Response:
        self._check_token(request)
        self._check_name(request)
        if request.headers.get("Content-Encoding", "identity") != "identity":
            raise HTTPException(415, "send the body uncompressed")
        declared = int(request.headers.get("Content-Length", 0))
        check_size(declared)
        self._queue_for(declared).check_room(declared)
        connection = _connection(request.scope)
        with connection.admitted():
            body = await self._uploads.read(request)
            # After a large part Uvicorn stops reading, and sees no hang-up until it is asked.
            if connection.is_paused and await request.is_disconnected():
                raise ClientDisconnect
            # A request for recommendations is much work, however small its body is.
            may_be_batched = parse is not protocols.recommend
            queue = self._queue_for(len(body))
            return await queue.run(_Asked(parse, body), len(body), may_be_batched)

    def _queue_for(self, size: int) -> Queue[_Asked, Response]:
        return self._large_bodies if size > self._limits.large_bytes else self._small_bodies

    def _answers(self, tickets: Sequence[Ticket[_Asked, Response]]) -> list[Response]:
        """Runs on a scoring thread. An error ends here, as its traceback holds the parsed body."""
        model = self._live.model
        responses: dict[int, Response] = {}
        calls: dict[int, Call] = {}
        for number, ticket in enumerate(tickets):
            try:
                parsed = ticket.item.parse(model, ticket.item.body)
                if isinstance(parsed, RecommendRequest):
                    responses[number] = self._recommendations(model, parsed)
                else:
                    calls[number] = parsed
            except Exception as error:
                responses[number] = self._failure_of(error)
        together = scores_together(model.reader, calls)
        for number, call in calls.items():
            try:
                abandoned = tickets[number].abandoned
                scores = together.get(number) or scores_alone(model.predictor, call, abandoned)
                responses[number] = _response(call.answer(scores))
                self._metrics.rows.inc(call.size)
            except Exception as error:  # a custom head may raise anything
                responses[number] = self._failure_of(error)
        for response in responses.values():
            response.headers[BUNDLE_HEADER] = model.bundle_id
        return [responses[number] for number in range(len(tickets))]

    def _recommendations(self, model: ServedModel, request: RecommendRequest) -> Response:
        ranker = self._live.ranker.model if self._live.ranker else None
        recommended = as_recommender(model.reader).recommend(
            request.rows, request.top, request.seen, ranker.predictor if ranker else None
        )
        self._metrics.rows.inc(len(request.rows))
        self._metrics.unknown_users.inc(recommended.unknown_users)
        content = recommended._asdict() | {"bundle": model.bundle_id}
        return JSONResponse(content | {"ranker": ranker.bundle_id} if ranker else content)

    def _failure_of(self, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=HUNG_UP)
        if isinstance(error, JobError):
            return _failure(413 if isinstance(error, TooLarge) else 400, str(error))
        self._log(f"Error: a request failed.\n{''.join(traceback.format_exception(error))}")
        return _failure(500, "the server failed; its log has the cause")

    def _check_token(self, request: Request) -> None:
        if not self._token:
            return
        scheme, _, given = request.headers.get("Authorization", "").partition(" ")
        matches = secrets.compare_digest(given.encode("latin-1"), self._token.encode())
        if not (matches and scheme.lower() == "bearer"):
            raise HTTPException(401, "send the bearer token", {"WWW-Authenticate": "Bearer"})

    def _check_name(self, request: Request) -> None:
        if request.path_params.get("name", self._name) != self._name:
            raise HTTPException(404, "Not Found: the server's `--name` is another")


def _connection(scope: Scope) -> Connection:
    return scope["state"][STATE_KEY]


def _response(answer: Answer) -> Response:
    response = JSONResponse(answer.content)
    if not answer.binary:
        return response
    headers = {JSON_LENGTH: str(len(response.body))}
    return Response(bytes(response.body) + answer.binary, 200, headers, "application/octet-stream")


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return _failure(error.status_code, error.detail, error.headers)


def _retry_later(cause: str) -> Response:
    return _failure(503, f"{cause}; try again", {"Retry-After": str(RETRY_SECONDS)})


def _failure(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return JSONResponse({"error": message[:_LONGEST_ERROR]}, status, headers)

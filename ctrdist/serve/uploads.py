"""Reads the bodies of requests, within bounds on their number, their bytes and their time."""

import asyncio
from dataclasses import dataclass, field

from starlette.requests import Request

from ctrdist.serve.limits import MAX_BYTES, Limits, Overloaded, TooLarge


@dataclass(eq=False)
class _Upload:
    started: float
    deadline: asyncio.Timeout
    parts: list[bytes] = field(default_factory=list)
    size: int = 0


class Uploads:
    """Only bytes that have arrived take room. When it is full, the largest slow upload is evicted.

    If the room went to whoever came first, a few stalled clients could keep out all the others.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._bytes = 0
        self._open = dict[_Upload, None]()
        """An ordered set, oldest first."""

    def __len__(self) -> int:
        return len(self._open)

    async def read(self, request: Request) -> bytes:
        """Raises Starlette's `ClientDisconnect` if the client hangs up."""
        try:
            async with asyncio.timeout(self._limits.read_seconds) as deadline:
                upload = _Upload(asyncio.get_running_loop().time(), deadline)
                try:
                    return await self._read(request, upload)
                finally:
                    self._remove(upload)
        except TimeoutError:
            raise Overloaded("the body arrived too slowly") from None

    async def _read(self, request: Request, upload: _Upload) -> bytes:
        self._open[upload] = None
        if len(self._open) > self._limits.uploads:
            self._evict(next(iter(self._open)))
        async for part in request.stream():
            if upload in self._open:
                upload.parts.append(part)
                upload.size += len(part)
                self._bytes += len(part)
                check_size(upload.size)
                self._make_room()
            if upload not in self._open:
                raise Overloaded("too many bodies are being read")
        return b"".join(upload.parts)

    def _make_room(self) -> None:
        while self._bytes > self._limits.upload_bytes:
            slow_since = asyncio.get_running_loop().time() - self._limits.slow_upload_seconds
            slow = [upload for upload in self._open if upload.size and upload.started < slow_since]
            self._evict(max(slow or self._open, key=lambda upload: upload.size))

    def _evict(self, upload: _Upload) -> None:
        self._remove(upload)
        if not upload.deadline.expired():
            upload.deadline.reschedule(0)

    def _remove(self, upload: _Upload) -> None:
        if upload in self._open:
            del self._open[upload]
            self._bytes -= upload.size
            upload.parts.clear()


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise TooLarge(f"the body is larger than the limit of {MAX_BYTES:,} bytes")

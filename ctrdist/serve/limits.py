"""What one request may ask of the server, and how much the server takes on at once."""

from dataclasses import dataclass

from ctrdist.errors import JobError

MAX_BYTES = 2**24
MAX_ROWS = 10_000
MAX_USERS = 100
"""The rows of one request for recommendations."""
MAX_BRACKETS = 2**20
"""Lists and objects in a body. Each takes 30 times its text in memory, and slows the collector."""
RETRY_SECONDS = 1


class TooLarge(JobError):
    """A request is past a stated limit."""


class Overloaded(Exception):
    """The server has no room or time for a request, which may be sent again."""


@dataclass(frozen=True)
class Limits:
    connections: int = 1024
    read_seconds: float = 10
    """For a request's headers, and again for its body."""
    uploads: int = 256
    upload_bytes: int = 2 * MAX_BYTES
    """What has arrived of all the bodies that are being read."""
    slow_upload_seconds: float = 1
    """When there is no room, an upload that has taken longer gives way to the others."""
    large_bytes: int = 2**20
    """Larger bodies have a queue and threads of their own."""
    tiny_bytes: int = 2**12
    """Bodies of up to this size that wait together are scored together."""
    batch_requests: int = 64
    queue_length: int = 256
    queue_bytes: int = 2 * MAX_BYTES
    """The bodies that wait in one queue, or are being scored from it."""
    queue_seconds: float = 1
    """The longest wait for a thread. Once the queue is half that far behind, it takes no more."""
    drain_seconds: int = 5
    """How long the server goes on after SIGTERM, while load balancers learn of it."""
    finish_seconds: int = 10
    """How long it then waits for the requests that it has begun."""

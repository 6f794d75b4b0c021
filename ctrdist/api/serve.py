"""`ctrdist serve`."""

import os

from ctrdist import storage
from ctrdist.api.arguments import Place
from ctrdist.base.console import log
from ctrdist.errors import require


def serve(
    bundle: Place,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str = "ctrdist",
    ranker: Place | None = None,
) -> None:
    """Scores or recommends over HTTP until it is stopped, and follows changes of the bundles."""
    require("serve", "starlette", "uvicorn", "httptools", "uvloop", "prometheus_client")
    from ctrdist.serve.server import run

    token = os.environ.get("CTRDIST_TOKEN")
    ranker_uri = storage.absolute(ranker) if ranker else None
    run(storage.absolute(bundle), host, port, token, log, name, ranker_uri)

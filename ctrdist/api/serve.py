"""`ctrdist serve`."""

import os

from ctrdist import storage
from ctrdist.api.arguments import Place
from ctrdist.base.console import log
from ctrdist.errors import require


def serve(bundle: Place, host: str = "127.0.0.1", port: int = 8000, name: str = "ctrdist") -> None:
    """Scores rows over HTTP until it is stopped, and follows changes of the bundle."""
    require("serve", "starlette", "uvicorn", "httptools", "uvloop", "prometheus_client")
    from ctrdist.serve.server import run

    run(storage.absolute(bundle), host, port, os.environ.get("CTRDIST_TOKEN"), log, name)

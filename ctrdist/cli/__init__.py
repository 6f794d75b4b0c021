"""The `ctrdist` command. Each subcommand calls the function of its name in `ctrdist.api`."""

import signal
import sys
from collections.abc import Sequence

from ctrdist.base.console import log
from ctrdist.base.process import reuse_freed_memory
from ctrdist.cli.parsing import parse
from ctrdist.errors import JobError, RunError


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    call = parse(arguments)
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = call.function(*call.arguments, **call.options)
        text = call.show(result)
        if text:
            print(text)
    except (JobError, RunError, OSError) as error:
        log(f"ctrdist: {error}")
        return 2 if isinstance(error, JobError) else 1
    except KeyboardInterrupt:
        log("ctrdist: interrupted")
        return 1
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return 0


def run() -> int:
    """The `ctrdist` entry point. Unlike `main`, it may change the process for good."""
    if sys.platform == "linux":
        reuse_freed_memory()
    return main()

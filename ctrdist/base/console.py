"""Messages and progress bars, for a terminal, a log file or a notebook."""

import sys
from collections.abc import Callable
from typing import Any, TextIO

from tqdm import tqdm

Logger = Callable[[str], None]


def log(text: str) -> None:
    """Prints a line above any progress bar."""
    tqdm.write(text, _stream())


def discard(text: str) -> None:
    """A `Logger` that drops messages, for those that reach the user another way."""


def progress_bar(**options: Any) -> tqdm:
    """A bar that is redrawn every 0.2 s in a terminal or notebook, and every 10 s in a log file."""
    interval = 0.2 if _in_notebook() or _stream().isatty() else 10
    return tqdm(file=_stream(), mininterval=interval, miniters=1, **options)


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


def _stream() -> TextIO:
    """stderr, except in Jupyter, which shows stderr in red as if something had failed."""
    return sys.stdout if _in_notebook() else sys.stderr

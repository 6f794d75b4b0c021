"""numba's compiler, with its cache wherever there is a folder to keep one in."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `numba.njit(cache=True, **options)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # numba can write neither beside the source nor in the home folder
            return numba.njit(**options)(function)

    return decorate

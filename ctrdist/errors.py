"""The errors that are shown to the user as one plain message, without a traceback."""

import difflib
import importlib.util
from collections.abc import Iterable

_MAX_CHOICES = 45


class JobError(Exception):
    """The job or its data is wrong, so trying again can't help. The command exits with 2."""


class Damaged(JobError):
    """A stored file is not what was written."""


class Rejected(JobError):
    """An update's checks found its rows, or the model that they gave, to be broken."""


class RunError(Exception):
    """The job is valid, but the machines or their storage failed. The command exits with 1."""


class Diverged(RunError, JobError):
    """The model is broken: too many losses, or its scores, are not finite. The exit status is 2."""


class Stopped(RunError):
    """The run was asked to stop, and did."""


class StoreError(OSError):
    """A disk or object store failed in a way that may be transient, so the job restarts."""


def suggestion(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: its nearest spelling, or else the choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    if nearest:
        return f"did you mean {by_lower[nearest[0]]!r}?"
    shown = list(by_lower.values())
    if len(shown) > _MAX_CHOICES:
        shown = [*shown[:_MAX_CHOICES], "…"]
    return f"the choices are {', '.join(shown)}"


def require(extra: str, *modules: str) -> None:
    """Fails with the pip command that installs an optional part of ctrdist."""
    for module in modules:
        if not importlib.util.find_spec(module):
            raise JobError(f'{module} is not installed; run: pip install "ctrdist[{extra}]"')

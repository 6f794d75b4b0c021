"""A command line becomes a call of a function in `ctrdist.api`."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ctrdist.cli.commands import Show, make_parser
from ctrdist.config.job import Job

_OVERRIDE = re.compile(rf"({'|'.join(Job.model_fields)})(\.[^=/]*)?=|\w+\.[\w.]+=")
"""Begins with a job key, or with what looks like a misspelled one. A path may hold `=` too."""


class ApiCall(NamedTuple):
    function: Callable[..., Any]
    arguments: list[str | list[str]]
    options: dict[str, Any]
    show: Show


def parse(words: Sequence[str] | None) -> ApiCall:
    parser = make_parser()
    namespace, rest = parser.parse_known_args(words)
    options = vars(namespace)
    function = options.pop("function")
    show = options.pop("show")
    # argparse takes no positional arguments after an option, so later overrides are left over.
    takes_rest = "overrides" in options and not any(word.startswith("-") for word in rest)
    if rest and not takes_rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")

    # Python takes the arguments up to `*overrides` by position only.
    arguments: list[str | list[str]] = []
    if "job" in options:
        arguments = [options.pop("job"), *options.pop("overrides"), *rest]
    elif "new_run" in options:
        later = [*options.pop("data"), options.pop("new_run"), *options.pop("overrides"), *rest]
        arguments = [options.pop("run"), *_update_arguments(later)]
    return ApiCall(function, arguments, options, show)


def _update_arguments(words: list[str]) -> list[str | list[str]]:
    """DATA may be several words, so argparse can't tell where NEW_RUN and the overrides begin."""
    places = len(words)
    while places > 2 and _OVERRIDE.match(words[places - 1]):
        places -= 1
    *data, new_run = words[:places]
    return [data, new_run, *words[places:]]

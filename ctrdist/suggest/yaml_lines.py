"""Writes a job file line by line, so that each line may have a comment."""

import math

import yaml


def yaml_line(key: str, value: object) -> str:
    """One line of YAML, `key: value`, quoted so that no character in a name can break it."""
    return f"{_flow(key)}: {_flow(value)}"


def _flow(value: object) -> str:
    is_simple = repr(value).isascii() and "\\" not in repr(value)
    in_brackets = yaml.safe_dump(
        [value],
        default_flow_style=True,
        default_style=None if is_simple else '"',
        sort_keys=False,
        allow_unicode=True,
        width=math.inf,
    )
    return in_brackets.strip()[1:-1]

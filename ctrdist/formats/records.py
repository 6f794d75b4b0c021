"""Rows to score that come as dicts. Each is read as if it were the only one."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ctrdist.errors import JobError
from ctrdist.formats.dialect import fold, positions

_PAIR_KEYS = frozenset({"key", "id", "value"})


def cells_of(
    row: Mapping[Any, Any], wanted: Sequence[str], optional: Collection[str], place: str
) -> dict[str, Any]:
    """The row's value for each wanted column that it has. It may lack only `optional` ones."""
    cells = {name: row[name] for name in wanted if name in row}
    if len(cells) == len(wanted):
        return cells
    other_keys = [key for key in row.keys() if key not in cells]  # noqa: SIM118 (a Series has keys)
    names = [str(key) for key in other_keys]
    folded = set(map(fold, names))
    lacking = (name for name in wanted if name not in cells)
    sought = [name for name in lacking if name not in optional or fold(name) in folded]
    return cells | {name: row[other_keys[i]] for name, i in positions(place, sought, names).items()}


def check_nesting(values: Sequence[Any], name: str) -> None:
    """Refuses a dict inside a cell, unless it is one id with its value.

    No feature reads one, and Arrow would first give every row a field for each key of any row.
    """
    level = items_in(values)
    while level:
        if any(issubclass(kind, dict) for kind in set(map(type, level))):
            for value in level:
                if isinstance(value, dict) and not _is_pair(value):
                    raise JobError(
                        f"the column {name!r} has a dict inside a cell; a cell is one value, "
                        "a list, or a dict of ids and their values"
                    )
        level = items_in(level)


def items_in(values: Sequence[Any]) -> list[Any]:
    """The items of those `values` that are lists, tuples or dicts."""
    if not any(issubclass(kind, list | tuple | dict) for kind in set(map(type, values))):
        return []
    containers = (value for value in values if isinstance(value, list | tuple | dict))
    contents = (value.values() if isinstance(value, dict) else value for value in containers)
    return list(itertools.chain.from_iterable(contents))


def _is_pair(value: dict[Any, Any]) -> bool:
    is_flat = not any(isinstance(item, list | tuple | dict) for item in value.values())
    return is_flat and value.keys() <= _PAIR_KEYS

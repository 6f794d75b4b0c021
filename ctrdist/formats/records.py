"""Rows to score that come as dicts. Each is read as if it were the only one."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ctrdist.errors import JobError
from ctrdist.formats.columns import fold, positions

_SUGGESTIONS = 1000
"""How many of a row's keys are compared with a column that it lacks, to suggest one."""
_PAIR_KEYS = frozenset({"key", "id", "value"})


def cells_of(
    row: Mapping[Any, Any], wanted: Sequence[str], optional: Collection[str], place: str
) -> dict[str, Any]:
    """The row's value for each wanted column that it has. It may lack only `optional` ones."""
    cells = {name: row[name] for name in wanted if name in row}
    if len(cells) == len(wanted):
        return cells
    lacking = [name for name in wanted if name not in cells]
    folded = set(map(fold, lacking))
    other_keys = [key for key in dict(row) if key not in cells]
    alike = [key for key in other_keys if fold(str(key)) in folded]
    present = {fold(str(key)) for key in alike}
    sought = [name for name in lacking if name not in optional or fold(name) in present]
    keys = list(dict.fromkeys([*alike, *other_keys[:_SUGGESTIONS]]))
    places = positions(place, sought, [str(key) for key in keys])
    return cells | {name: row[keys[i]] for name, i in places.items()}


def check_nesting(values: Sequence[Any], name: str) -> None:
    """Refuses a dict inside a cell, unless it is one id with its value.

    No feature reads one, and Arrow would first give every row a field for each key of any row.
    """
    level = items_in(values)
    while level:
        if any(issubclass(kind, dict) for kind in set(map(type, level))):  # the quick test first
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

"""Finds columns by their names."""

from collections.abc import Iterable, Sequence

from ctrdist.errors import JobError, suggestion


def fold(name: str) -> str:
    return name.strip().casefold()


def positions(uri: str, wanted: Iterable[str], columns: Sequence[str]) -> dict[str, int]:
    """The index of each wanted column. Case is ignored, unless two columns differ only by it."""
    by_name: dict[str, list[int]] = {}
    for i, column in enumerate(columns):
        by_name.setdefault(fold(column), []).append(i)
    indices = {}
    for name in wanted:
        alike = by_name.get(fold(name), [])
        matches = [i for i in alike if columns[i] == name] or alike
        if not matches:
            hint = f"; {suggestion(name, columns)}" if columns else ""
            raise JobError(f"{uri} has no column {name!r}{hint}")
        if len(matches) > 1:
            raise JobError(f"{uri} has {len(matches)} columns named {name!r}")
        indices[name] = matches[0]
    return indices

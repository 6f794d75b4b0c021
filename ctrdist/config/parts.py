"""The tables of names by which a job chooses its parts: heads, objectives and the like."""

import functools
import pkgutil
from collections.abc import Iterator, Mapping
from typing import TypeVar

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from ctrdist.errors import suggestion

Part = TypeVar("Part")

_resolve = functools.cache(pkgutil.resolve_name)


class Parts(Mapping[str, Part]):
    """Maps each name to a class, which is imported when it is first needed.

    So a part keeps its settings in its own file, though the job sits below it in the layers.
    """

    def __init__(self, package: str, places: Mapping[str, str]) -> None:
        """Each place is `module:Class`, within `package`."""
        self._package, self._places = package, places

    def __getitem__(self, name: str) -> Part:
        return _resolve(f"{self._package}.{self._places[name]}")

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __get_pydantic_core_schema__(self, kind: type, handler: GetCoreSchemaHandler) -> CoreSchema:
        """A job key of the type `Annotated[str, TABLE]` takes the table's names."""
        return core_schema.no_info_after_validator_function(self.checked, handler(kind))

    __hash__ = object.__hash__  # `Annotated` hashes its marks
    __eq__ = object.__eq__

    def checked(self, name: str) -> str:
        if name not in self:
            raise ValueError(f"there is no {name!r}; {suggestion(name, self)}")
        return name

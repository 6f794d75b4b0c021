"""What all sections of a job have in common."""

import enum
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict

from ctrdist import storage

MAX_COLUMNS = 10_000


class Affects(enum.Flag):
    """What a key decides. From that follows when it may change, and what must then be redone."""

    ENCODING = enum.auto()
    """How a cell becomes an id or a number."""
    VOCABULARY = enum.auto()
    """Which ids get rows of their own. An update may change it."""
    ROWS = enum.auto()
    """Which rows are trained on, with which labels and weights."""
    MODEL = enum.auto()
    """The shape and the meaning of the weights."""
    TRAINING = enum.auto()
    """How the weights are learned."""
    FILES = enum.auto()
    """Where things lie. They may move, as long as they hold the same."""
    EXECUTION = enum.auto()
    """Where, how fast and how long the job runs. It may change when a run resumes."""
    ANYTHING = ENCODING | VOCABULARY | ROWS | MODEL | TRAINING | FILES | EXECUTION


class Section(BaseModel):
    affects: ClassVar[Affects]
    """That of each key whose type is not `Annotated` with one of its own."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )

    @classmethod
    def variants(cls) -> Mapping[str, type["Section"]]:
        """By name, the subclasses with keys of their own: one for each head, or feature kind."""
        return {}

    def effect_of(self, key: str) -> Affects:
        marks = type(self).model_fields[key].metadata
        return next((mark for mark in marks if isinstance(mark, Affects)), self.affects)


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _place(uri: str) -> str:
    if not uri:
        raise ValueError("is empty")
    # Azure names a container before the @, and HDFS a user.
    if re.match(r"\w+://[^/]*@", uri) and not re.match(r"(abfss?|hdfs)://[^/:]*@", uri):
        raise ValueError("holds credentials; give them in the environment (AWS_* for S3) instead")
    return storage.absolute(uri)


def _expand_ranges(names: tuple[str, ...]) -> tuple[str, ...]:
    """`C1..C26` stands for 26 names."""
    expanded: list[str] = []
    for name in names:
        if match := re.fullmatch(r"(\D*)(\d{1,5})\.\.\1(\d{1,5})", name):
            expanded += (f"{match[1]}{i}" for i in range(int(match[2]), int(match[3]) + 1))
        else:
            expanded.append(name)
        if len(expanded) > MAX_COLUMNS:
            break
    if not 0 < len(expanded) <= MAX_COLUMNS:
        raise ValueError(f"must name 1 to {MAX_COLUMNS:,} columns")
    return tuple(expanded)


def _as_text(value: Any) -> Any:
    """YAML reads `true` and `yes` as booleans, but here they are values in a file."""
    return [str(item).lower() if isinstance(item, bool) else item for item in listed(value)]


Place = Annotated[str, AfterValidator(_place)]
Places = Annotated[tuple[Place, ...], BeforeValidator(listed)]
Names = Annotated[tuple[str, ...], BeforeValidator(listed), AfterValidator(_expand_ranges)]
Texts = Annotated[tuple[str, ...], BeforeValidator(_as_text)]

"""The reference of job keys, made from the config classes.

python -m ctrdist.config.reference > docs/job-keys.md
"""

import json
import typing
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from ctrdist.config.job import Job
from ctrdist.config.load import section_in
from ctrdist.config.parts import Parts
from ctrdist.config.section import Section

_INTRODUCTION = """# Job keys

<!-- Made by `python -m ctrdist.config.reference > docs/job-keys.md`. -->

A job is one YAML file. `extends: FILE` merges it over another file, whose path is relative to this
one. Setting an inherited feature or task to `null` removes it. On the command line, `key=value`
overrides any key, and the value is YAML: `train.epochs=2 'resources.workers=[2, 8]'`. All other
relative paths start from the working directory. An unknown key is refused. Below, N is the key's
value.
"""


class _Row(NamedTuple):
    key: str
    default: str
    meaning: str


def reference() -> str:
    sections: dict[str, list[_Row]] = {"The top level": []}
    for row in _rows(Job, ""):
        section, dot, _ = row.key.partition(".")
        sections.setdefault(section if dot else "The top level", []).append(row)
    lines = [_INTRODUCTION.rstrip()]
    for section, rows in sections.items():
        lines += [f"\n## {section}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for row in rows:
            cells = (
                cell.replace("|", "\\|") for cell in (f"`{row.key}`", row.default, row.meaning)
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def _rows(section: type[Section], prefix: str) -> Iterator[_Row]:
    """The keys that the section always has, and then those of its variants."""
    for name, field in section.model_fields.items():
        yield from _rows_of_key(prefix + name, field)
    users: dict[_Row, list[str]] = {}
    for variant, settings in section.variants().items():
        for name, field in settings.model_fields.items():
            if name not in section.model_fields:
                for row in _rows_of_key(prefix + name, field):
                    users.setdefault(row, []).append(variant)
    for row, variants in users.items():
        others = [variant for variant in section.variants() if variant not in variants]
        is_usual = 0 < 2 * len(others) < len(variants)
        scope = f"Not for {_listed(others)}." if is_usual else f"For {_listed(variants)}."
        yield row._replace(meaning=f"{row.meaning} {scope}")


def _rows_of_key(key: str, field: FieldInfo) -> Iterator[_Row]:
    if field.description:
        default = to_jsonable_python(field.get_default(call_default_factory=True), fallback=str)
        shown = "required" if field.is_required() else f"`{json.dumps(default)}`"
        choices = _choices(field)
        meaning = (
            f"{field.description} One of {_listed(choices)}." if choices else field.description
        )
        yield _Row(key, shown, meaning)
    elif inner := section_in(field.annotation):
        is_named = typing.get_origin(field.annotation) is dict
        yield from _rows(inner, f"{key}.NAME." if is_named else f"{key}.")


def _choices(field: FieldInfo) -> Sequence[str]:
    """Those of a `Literal`, or of a table of names that the key is annotated with."""
    if typing.get_origin(field.annotation) is typing.Literal:
        return typing.get_args(field.annotation)
    return next((list(mark) for mark in field.metadata if isinstance(mark, Parts)), [])


def _listed(names: Sequence[str]) -> str:
    return ", ".join(name if " " in name else f"`{name}`" for name in names)


if __name__ == "__main__":
    print(reference(), end="")

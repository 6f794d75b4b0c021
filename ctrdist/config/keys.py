"""A job as a flat list of keys, each with what it affects and whether its author gave it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ctrdist.config.job import Job
from ctrdist.config.section import Affects, Section

NAMED_SECTIONS = ("features", "tasks")
"""The sections whose keys are the user's own names, in an order that matters."""


class Key(NamedTuple):
    path: tuple[str, ...]
    value: Any
    """In JSON's types."""
    affects: Affects
    given: bool


def keys_of(job: Job, among: Affects = Affects.ANYTHING) -> dict[str, Key]:
    """By their dotted names: the keys that affect any of `among`."""
    keys = _keys(job, job.model_dump(mode="json"), (), given=True)
    return {".".join(key.path): key for key in keys if key.affects & among}


def description(job: Job, among: Affects) -> dict[str, Any]:
    """Those keys' values, for a fingerprint. A key that is `null` is left out, so that a new key
    with that default changes no fingerprint."""
    values = {name: key.value for name, key in keys_of(job, among).items() if key.value is not None}
    return values | {"features": list(job.features)}


def differing_keys(*jobs: Job, among: Affects = Affects.ANYTHING) -> list[str]:
    values = [{name: key.value for name, key in keys_of(job, among).items()} for job in jobs]
    names = dict.fromkeys(name for of_job in values for name in of_job)
    differing = [name for name in names if any(v.get(name) != values[0].get(name) for v in values)]
    for section in NAMED_SECTIONS:
        orders = {tuple(getattr(job, section)) for job in jobs}
        matters = any(name.startswith(f"{section}.") for name in names)
        explained = any(name.startswith(f"{section}.") for name in differing)
        if len(orders) > 1 and matters and not explained:
            differing.append(f"{section} (their order)")
    return differing


def _keys(
    section: Section, values: dict[str, Any], path: tuple[str, ...], given: bool
) -> Iterator[Key]:
    for name, value in values.items():
        inner = getattr(section, name)
        is_given = given and name in section.model_fields_set
        if isinstance(inner, Section):
            yield from _keys(inner, value, (*path, name), is_given)
        elif isinstance(section, Job) and name in NAMED_SECTIONS:
            for entry, settings in inner.items():
                yield from _keys(settings, value[entry], (name, entry), is_given)
        else:
            yield Key((*path, name), value, section.effect_of(name), is_given)

"""Merges a job file, the files it extends and `key=value` overrides into a validated `Job`."""

import contextlib
import os
import re
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeGuard

import yaml
from pydantic import ValidationError

from ctrdist.base import process
from ctrdist.config.job import Job
from ctrdist.config.keys import NAMED_SECTIONS
from ctrdist.config.section import Section
from ctrdist.config.training import MAX_BATCH
from ctrdist.config.yaml_text import MAX_BYTES, MAX_DEPTH, check_size, parse_yaml
from ctrdist.errors import JobError, suggestion

Tree = dict[str, Any]
JobSource = str | os.PathLike[str] | Mapping[str, Any] | Job
"""A job file, the same keys in a dict, or a `Job`."""


def load_job(source: JobSource, overrides: Iterable[str] = ()) -> Job:
    origin = str(source) if _is_file(source) else "the job"
    return check_job(overridden(read_tree(source), overrides), origin)


def overridden(tree: Tree, overrides: Iterable[str]) -> Tree:
    for override in overrides:
        key, equals, text = str(override).partition("=")
        if not (isinstance(override, str) and key and equals):
            raise JobError(f"{override!r} is no override; write key=value, as in train.epochs=2")
        tree = with_key(tree, key, parse_yaml(text, override))
    return tree


def read_tree(source: JobSource) -> Tree:
    """The keys as they are given, merged over those of any file that they extend."""
    if isinstance(source, Job):
        return tree_of(source)
    if isinstance(source, Mapping):
        check_size(source, "the job")
        return _extended(_plain(source), Path(), ())
    if not _is_file(source):
        raise JobError(f"a job is a file, a dict or a Job, not of the type {type(source).__name__}")
    return _read(Path(source), ())


def head_path(job: Job, source: JobSource | None) -> contextlib.AbstractContextManager[None]:
    """Makes a custom head importable from the working directory or the job file's folder."""
    folders = [Path.cwd()]
    if _is_file(source):
        folders.append(Path(source).resolve().parent)
    return process.import_path(map(str, folders) if job.model.head else ())


def tree_of(job: Job) -> Tree:
    """The keys that were given. The others stay open to their defaults."""
    return job.model_dump(mode="json", exclude_unset=True)


def resolved_tree(job: Job) -> Tree:
    """Every key with its value, so that it means the same under any defaults."""
    return job.model_dump(mode="json")


def changed(job: Job, values: Mapping[Any, Any], origin: str = "the job") -> Job:
    """The job with these values, each under a dotted key or a tuple of its parts."""
    tree = tree_of(job)
    for key, value in values.items():
        tree = with_key(tree, key, value)
    return check_job(tree, origin)


def with_key(tree: Tree, key: str | tuple[str, ...], value: Any) -> Tree:
    parts = key.split(".") if isinstance(key, str) else key
    if len(parts) > MAX_DEPTH + 1:
        raise JobError(f"{key[:80]}… is nested deeper than the limit of {MAX_DEPTH} levels")
    for part in reversed(parts):
        value = {part: value}
    return merge(tree, value)


def check_job(tree: Tree, origin: str) -> Job:
    for section in NAMED_SECTIONS:  # `null` removes an inherited feature or task
        if isinstance(named := tree.get(section), dict):
            tree = tree | {section: {k: v for k, v in named.items() if v is not None}}
    try:
        job = Job.model_validate(tree)
    except ValidationError as error:
        first = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise JobError(f"{origin}: {_describe(first)}") from None
    # These are no rules of `Job` itself: a stored job must open, and a bundle's names no files.
    if not job.data.train:
        raise JobError(f"{origin}: data.train is required")
    starts = job.model.init_from or job.train.warm_start or job.train.update_from
    if job.model.starts_from and not starts:
        raise JobError(
            f"{origin}: model.init_from: {job.model.name} starts from a trained "
            f"{job.model.starts_from}; name its run_dir"
        )
    if (size := job.train.batch_size) > MAX_BATCH:
        raise JobError(f"{origin}: train.batch_size is {size:,}; the limit is {MAX_BATCH:,}")
    return job


def job_text(job: Job) -> str:
    """The keys that were given as YAML, with no `extends`."""
    return yaml.safe_dump(tree_of(job), sort_keys=False)


def resolved_text(job: Job) -> str:
    return yaml.safe_dump(resolved_tree(job), sort_keys=False)


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    """Nested sections as dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _is_file(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike)


def _plain(value: Any) -> Any:
    """A copy that uses only YAML's types: dicts, lists, and strings for paths."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read(path: Path, extenders: tuple[Path, ...]) -> Tree:
    if path.resolve() in extenders:
        raise JobError(f"{path} extends itself")
    if len(extenders) > MAX_DEPTH:
        raise JobError(f"{extenders[0]} extends more files than the limit of {MAX_DEPTH}")
    try:
        with path.open("rb") as file:
            tree = parse_yaml(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise JobError(f"can't read the job file {path}: {error.strerror}") from None
    if not isinstance(tree, dict):
        raise JobError(f"{path}: a job file holds keys and values; this one has none")
    return _extended(tree, path.parent, (*extenders, path.resolve()))


def _extended(tree: Tree, folder: Path, extenders: tuple[Path, ...]) -> Tree:
    if (base := tree.pop("extends", None)) is None:
        return tree
    return merge(_read(folder / str(base), extenders), tree)


def merge(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: merge(base.get(key), value) for key, value in over.items()}


def _describe(problem: Mapping[str, Any]) -> str:
    keys, section = _keys_and_section(problem["loc"])
    key = ".".join(keys)
    if problem["type"] == "extra_forbidden":
        prefix = "".join(f"{part}." for part in keys[:-1])
        variants = (section, *section.variants().values())
        known = [name for variant in variants for name in variant.model_fields]
        hint = suggestion(keys[-1], known).replace("mean '", f"mean '{prefix}")
        return f"unknown key {key!r}; {hint}"
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
    value = re.sub(r"(?<=://)[^/]*@", "", repr(problem["input"]))[:80]
    return f"{key}: {problem['msg'][0].lower()}{problem['msg'][1:]}, but is {value}"


def _keys_and_section(location: Iterable[str | int]) -> tuple[list[str], type[Section]]:
    """The job keys in a pydantic error's location, without union members, and their section."""
    keys: list[str] = []
    section: type[Section] = Job
    kind: Any = Job
    for part in map(str, location):
        if typing.get_origin(kind) is dict:
            kind = typing.get_args(kind)[1]
        elif inner := section_in(kind):
            section = inner
            variants = (section, *section.variants().values())
            owner = next((variant for variant in variants if part in variant.model_fields), None)
            kind = owner.model_fields[part].annotation if owner else None
        else:
            break
        keys.append(part)
    return keys, section


def section_in(kind: Any) -> type[Section] | None:
    """The section that a key of this type holds, if it holds one."""
    members = (kind, *typing.get_args(kind))
    return next((m for m in members if isinstance(m, type) and issubclass(m, Section)), None)

"""`legacy: [fingerprints]`: how prepared data of versions 1 to 3 was named and recognised.

A run's checkpoints hold these hashes, which no migration can turn into today's. Each is of the
`repr` of a job without its defaults, so `job` is a job's dump in Python's types.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist import storage
from ctrdist.base.threads import ahead
from ctrdist.stored.old_jobs import FEATURE, JOB, TASK, Tree

NAMINGS = (1, 2)
"""Prepared data of version 3 is named as that of version 2."""


def folder_name(
    naming: int, job: Tree, files: Mapping[str, Sequence[storage.File]], sources: Sequence[object]
) -> str:
    """`sources` holds the fingerprint of a warm start's encoder or None, and for an update then
    that of the earlier encoder, and its files of counts."""
    unused = ["prepared_dir"] if "test" in files else ["prepared_dir", "test"]
    keys = {} if job["task"] == JOB["task"] else {"task": job["task"]}
    keys |= {"data": _changed(job["data"], JOB["data"], unused), "features": _features(job)}
    if job["tasks"]:
        keys["tasks"] = {
            name: _changed(task, TASK, ["weight"]) for name, task in job["tasks"].items()
        }
    return _digest([naming, keys, files, *sources])[:16]


def of_encoder(job: Tree, fitted: Mapping[str, np.ndarray]) -> str:
    settings = list(_features(job).items()), job["data"]["missing"]
    digest = hashlib.sha256(repr(settings).encode())
    for name in sorted(fitted):
        digest.update(np.ascontiguousarray(fitted[name]).data)
    return digest.hexdigest()


def of_rows(encoder: str, checks: list[tuple[str, int, int]]) -> str:
    return _digest([encoder, checks])


def equal_but_for_rounding(
    shards: Sequence[str], others: Sequence[str], logarithms: Collection[str]
) -> bool:
    """Version 1's fingerprint covers the last bit of each logarithm, which depends on the CPU. So
    there the rows themselves are compared."""

    def equal(pair: tuple[str, str]) -> bool:
        a, b = (pq.read_table(pa.BufferReader(storage.read(uri))) for uri in pair)
        return len(a) == len(b) and all(
            np.allclose(a[c], b[c], rtol=1e-6, atol=0) if c in logarithms else a[c].equals(b[c])
            for c in a.column_names
        )

    return len(shards) == len(others) and all(ahead(equal, zip(shards, others, strict=True), 4))


def _features(job: Tree) -> Tree:
    return {name: _changed(keys, FEATURE, ["dim"]) for name, keys in job["features"].items()}


def _changed(section: Tree, defaults: Tree, unused: Collection[str] = ()) -> Tree:
    """The keys of `defaults`, in its order, for which `section` has another value."""
    changed: dict[str, Any] = {}
    for key, default in defaults.items():
        value: Any = section.get(key, default)
        if isinstance(default, dict):
            value = _changed(value, default)
            default = {}
        elif isinstance(default, list):
            default = tuple(default)
        if key not in unused and value != default:
            changed[key] = value
    return changed


def _digest(content: object) -> str:
    return hashlib.sha256(repr(content).encode()).hexdigest()

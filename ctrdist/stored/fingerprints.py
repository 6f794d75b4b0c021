"""Hashes that name stored things. They depend on no default, no `repr` and no order of keys."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np


def fingerprint(name: str, version: int, description: Mapping[str, Any]) -> str:
    """The SHA-256 of a description's canonical JSON. Raise `version` when its meaning changes."""
    named = {"name": name, "version": version, "description": description}
    text = json.dumps(named, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()


def array_digests(arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    return {
        name: hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()
        for name, array in arrays.items()
    }

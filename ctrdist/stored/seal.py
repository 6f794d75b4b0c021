"""A manifest in storage: JSON with its format version and a checksum of itself."""

import hashlib
import json
import posixpath
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from ctrdist import storage
from ctrdist.errors import Damaged, JobError
from ctrdist.stored.formats import Format

Manifest = TypeVar("Manifest", bound=BaseModel)
STORED = "stored"
"""The context in which a manifest is validated. Checks that catch a user's slips don't apply."""


def write_sealed(uri: str, manifest: BaseModel, format: Format) -> None:
    content = manifest.model_dump(mode="json")
    sealed = {"version": format.version, "sha256": _digest(content), **content}
    storage.write(uri, json.dumps(sealed).encode())


def read_sealed(uri: str, kind: type[Manifest], format: Format, owner: str) -> Manifest:
    """`owner` is what messages call the manifest's folder, such as "the bundle PATH"."""
    damaged = Damaged(f"{owner} is damaged: its {posixpath.basename(uri)} is cut or altered")
    try:
        content = json.loads(storage.read(uri))
        version = content.pop("version")
        digest = content.pop("sha256", None)
    except (ValueError, KeyError, AttributeError, TypeError, FileNotFoundError):
        raise damaged from None
    format.check(version, owner)
    if digest != _digest(content):
        raise damaged
    try:
        return kind.model_validate(format.migrated(content, version), context=STORED)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise JobError(f"{owner} holds {key}, which this ctrdist can't read") from None


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()

"""Recognises the files that a chain has trained on, without reading them whole."""

import hashlib
from collections.abc import Sequence

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.resume.inputs import named
from ctrdist.stored.chain import RunRecord

_SAMPLED_BYTES = 2**16


def of_new_files(
    files: Sequence[storage.File], chain: Sequence[RunRecord], log: Logger
) -> list[str]:
    """Also warns of each file that the chain has had, which may be too few rows to stop a day."""
    hashes_by_file = dict(zip(files, ahead(_hashes, files, REQUESTS), strict=True))
    for record in chain:
        known = set(record.files)
        repeated = [file for file, hashes in hashes_by_file.items() if hashes & known]
        if repeated:
            log(f"Warning: {record.run} has already trained on {named(repeated)}.")
    return sorted(set().union(*hashes_by_file.values()))


def of_listing(file: storage.File) -> str:
    """Of its name, size and time."""
    return _digest(repr(file).encode())


def _of_content(file: storage.File) -> str:
    """Of its size and its two ends, which a copy shares."""
    with storage.Source(file.uri) as source:
        start = source.read_at(_SAMPLED_BYTES, 0)
        end = source.read_at(_SAMPLED_BYTES, max(file.size - _SAMPLED_BYTES, 0))
    return _digest(b"".join([b"%d " % file.size, start, end]))


def _hashes(file: storage.File) -> set[str]:
    return {of_listing(file), _of_content(file)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

"""An output replaces only what ctrdist wrote, and never an input."""

import os
from collections.abc import Callable, Iterable

from ctrdist import storage
from ctrdist.errors import JobError


def place_for(
    place: str | os.PathLike[str],
    overwrite: bool,
    advice: str = ", or add --overwrite (in Python, overwrite=True)",
) -> str:
    """The output's URI. Without `overwrite`, nothing but an empty folder may be there."""
    uri = storage.absolute(place)
    if not overwrite and storage.exists(uri) and storage.find(uri):
        raise JobError(f"{os.fspath(place)} exists; name another place{advice}")
    return uri


def check_file(
    uri: str, inputs: Iterable[storage.File], kind: str, is_kind: Callable[[storage.Source], bool]
) -> None:
    """Refuses to replace an input, under any of its names, or a file that isn't of this `kind`."""
    if not storage.exists(uri):
        return
    if any(_same(uri, file.uri) for file in inputs):
        raise JobError(f"{uri} is among the inputs; name another place")
    foreign = JobError(f"{uri} is not {kind} from ctrdist, so it is kept; name another place")
    if storage.is_folder(uri):
        raise foreign
    with storage.decoding(uri, lambda cause: foreign) as source:
        if source.size and not is_kind(source):
            raise foreign


def _same(one: str, other: str) -> bool:
    if storage.is_local(one) and storage.is_local(other):
        return os.path.samefile(one, other)
    return one == other

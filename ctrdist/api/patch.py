"""`ctrdist patch`."""

from ctrdist import storage
from ctrdist.api.arguments import Place
from ctrdist.errors import JobError
from ctrdist.storage import outputs


def patch(bundle: Place, delta: Place, out: Place, overwrite: bool = False) -> int:
    """Makes a new bundle from an earlier one and a delta. Returns its size in bytes."""
    from ctrdist.export import delta as deltas

    base = storage.absolute(bundle)
    target = outputs.place_for(out, overwrite)
    if storage.real(base) == storage.real(target):
        raise JobError(f"{target} is among the inputs; name another place")
    return deltas.patch(base, storage.absolute(delta), target)

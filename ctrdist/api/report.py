"""`ctrdist report`."""

import os
from collections.abc import Sequence

from ctrdist import storage
from ctrdist.api.arguments import Place
from ctrdist.errors import JobError
from ctrdist.storage import outputs


def report(runs: Place | Sequence[Place], output: Place, overwrite: bool = False) -> None:
    """Writes one HTML page that compares runs."""
    from ctrdist.analysis.report import is_page, page

    if isinstance(runs, str | os.PathLike):
        runs = [runs]
    if not runs:
        raise JobError("a report needs the folder of at least one run")
    target = outputs.place_for(output, overwrite)
    outputs.check_file(target, (), "a report", is_page)
    storage.write(target, page([storage.absolute(run) for run in runs]).encode())

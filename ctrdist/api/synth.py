"""`ctrdist synth`."""

from ctrdist import storage
from ctrdist.api.arguments import Place


def synth(out: Place, rows: int, seed: int = 0) -> list[str]:
    """Writes synthetic Criteo-format TSV files whose labels a model can learn."""
    from ctrdist.prepare.synth import write_rows

    return write_rows(storage.absolute(out), rows, seed)

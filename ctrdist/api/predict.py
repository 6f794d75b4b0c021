"""`ctrdist predict`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ctrdist import storage
from ctrdist.api.arguments import Columns, Place, column_list, log_warnings
from ctrdist.config.job import Resources
from ctrdist.storage import outputs

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows
    from ctrdist.score.scoring import Scoring


def predict(
    bundle: Place,
    data: "Rows",
    out: Place,
    keep: Columns = (),
    overwrite: bool = False,
    address: str | None = None,
) -> int:
    """Writes a score for each raw row, in the input's order. Returns the number of rows.

    With an `address`, Ray does the work: on that cluster, or with `local` on all cores here.
    """
    from ctrdist.formats.frames import paths_in
    from ctrdist.score.scoring import Scoring

    source = storage.absolute(bundle)
    target = outputs.place_for(out, overwrite)
    paths = paths_in(data)
    if not paths:
        return _predict_from_memory(source, data, target, column_list(keep), address)
    scoring = Scoring(source, paths, target, column_list(keep))
    count = _run(scoring, address)
    log_warnings(scoring.drift.warnings())
    return count


def _predict_from_memory(
    bundle: str, rows: "Rows", target: str, keep: Sequence[str], address: str | None
) -> int:
    from ctrdist.api import stored_rows
    from ctrdist.export.format import read_manifest
    from ctrdist.features.encoder import Encoder
    from ctrdist.formats.frames import checked_for_scoring
    from ctrdist.score.scoring import Scoring
    from ctrdist.side.filling import scoring_columns

    manifest = read_manifest(bundle)
    of_model = scoring_columns(Encoder(manifest.job, {}), manifest.side)
    columns = stored_rows.columns_to_score(of_model, rows, keep)
    rows = checked_for_scoring(rows, columns, of_model.optional)
    # A cluster's nodes can't reach this machine's temporary folder.
    on_cluster = address not in (None, "local")
    with stored_rows.temporary_folder(beside=target if on_cluster else None) as folder:
        scoring = Scoring(bundle, folder.files_of(rows, columns), target, keep)
        count = _run(scoring, address)
    log_warnings(map(folder.reworded, scoring.drift.warnings()))
    return count


def _run(scoring: "Scoring", address: str | None) -> int:
    if not address:
        return scoring.run()
    from ctrdist.launch.on_ray.cluster import connected
    from ctrdist.launch.on_ray.spread import spread

    with connected(Resources(address=address)):
        return scoring.run(spread)

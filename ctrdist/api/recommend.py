"""`ctrdist recommend`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ctrdist import storage
from ctrdist.api.arguments import Columns, Place, column_list, log_warnings
from ctrdist.api.evaluate import open_reader
from ctrdist.base.console import log
from ctrdist.storage import outputs

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows


def recommend(
    bundle: Place,
    rows: "Rows",
    out: Place,
    top: int = 10,
    keep: Columns = (),
    ranker: Place | None = None,
    seen: bool = False,
    overwrite: bool = False,
) -> int:
    """Writes the best items for each row, a line for each. Returns the number of lines.

    Items that the row's user has had are left out, unless `seen`. A `ranker` orders the candidates.
    """
    import numpy as np
    import pyarrow as pa

    from ctrdist.features.bags import places_in_row
    from ctrdist.formats.files import find_files
    from ctrdist.formats.frames import paths_in
    from ctrdist.score.output import check_output, kept_column, write_tables
    from ctrdist.score.recommender import as_ranker, as_recommender

    target = outputs.place_for(out, overwrite)
    kept = list(dict.fromkeys(column_list(keep)))
    own_columns = {"rank": pa.int64(), "item": pa.string(), "score": pa.float32()}
    paths = paths_in(rows)
    check_output(target, find_files(paths) if paths else [], kept, own_columns)
    recommender = as_recommender(open_reader(storage.absolute(bundle)))
    predictor = as_ranker(open_reader(storage.absolute(ranker))) if ranker else None
    unknown_users = []

    def tables() -> Iterator[pa.Table]:
        for listed in recommender.listed(rows, top, seen, predictor, kept):
            unknown_users.append(listed.unknown_users)
            owners = np.arange(len(listed.lengths)).repeat(listed.lengths)
            columns = {name: kept_column(listed.given[name]).take(owners) for name in kept}
            own = (1 + places_in_row(owners), listed.items, listed.scores)
            yield pa.table(columns | dict(zip(own_columns, own, strict=True)))

    empty = pa.schema(dict.fromkeys(kept, pa.string()) | own_columns)
    with storage.writing(target) as file:
        lines = write_tables(file, tables(), empty, target.endswith(".csv"))
    if sum(unknown_users):
        log(f"{sum(unknown_users):,} rows are of unknown users, and got the most popular items.")
    log_warnings(recommender.drift.warnings())
    return lines

"""`ctrdist compare`."""

from typing import TYPE_CHECKING, Any

from ctrdist import storage
from ctrdist.api.arguments import Column, Place, column_name
from ctrdist.api.evaluate import open_reader
from ctrdist.errors import JobError

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows


def compare(
    a: Place,
    b: Place,
    data: "Rows",
    group_by: Column | None = None,
    fail_if_worse: bool = False,
    top: int = 10,
) -> dict[str, Any]:
    """Tests whether model B is better than model A, on the same labelled rows.

    With `fail_if_worse`, it raises `JobError` if B is clearly worse. `top` is the k of the
    ranking metrics.
    """
    from ctrdist.analysis import comparison

    baseline = open_reader(storage.absolute(a))
    candidate = open_reader(storage.absolute(b))
    report = comparison.compare(baseline, candidate, _computed(data), column_name(group_by), top)
    if fail_if_worse and report["worse"]:
        raise JobError(" ".join(report["worse"]))
    return report


def _computed(rows: "Rows") -> "Rows":
    """Each model reads the rows, and a lazy query may give them in another order each time."""
    if hasattr(rows, "map_batches") and hasattr(rows, "materialize"):  # a Ray Dataset
        return rows.materialize()
    if hasattr(rows, "collect_schema"):  # a Polars DataFrame or LazyFrame
        return rows.lazy().collect()
    return rows

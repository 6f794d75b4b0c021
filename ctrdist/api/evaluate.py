"""`ctrdist evaluate`."""

from typing import TYPE_CHECKING, Any

from ctrdist import storage
from ctrdist.api.arguments import Column, Columns, Place, column_list, column_name, log_warnings
from ctrdist.base.console import log
from ctrdist.stored.run_folder import RunFolder

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows
    from ctrdist.score.drift import Drift
    from ctrdist.score.predictor import Predictor
    from ctrdist.score.reader import BundleReader
    from ctrdist.score.recommender import Recommender


def evaluate(
    run: Place,
    data: "Rows",
    group_by: Column | None = None,
    slices: Columns = (),
    importance: bool = False,
    top: int = 10,
) -> dict[str, Any]:
    """Computes the metrics of a run or a bundle on labelled raw rows.

    `top` is the k of the ranking metrics.
    With any of the options, they are also saved in a run's `evaluation.json`, for `report`.
    """
    from ctrdist.export.format import is_bundle

    source = storage.absolute(run)
    predictor = open_reader(source)
    report = run_evaluation(predictor, data, group_by, slices, importance, predictor.drift, top)
    log_warnings(predictor.drift.warnings())
    has_options = column_name(group_by) or column_list(slices) or importance
    folder = RunFolder(source)
    if has_options and not is_bundle(source) and storage.exists(folder.job):
        storage.write_json(folder.evaluation, report)
    return report


def run_evaluation(
    predictor: "BundleReader",
    rows: "Rows",
    group_by: Column | None,
    slices: Columns,
    importance: bool,
    drift: "Drift",
    top: int,
) -> dict[str, Any]:
    """The work of the command, and of a model's `evaluate`. Odd values are counted in `drift`."""
    from ctrdist.analysis.evaluation import evaluate_on

    return evaluate_on(
        predictor, rows, column_name(group_by), column_list(slices), importance, drift, top
    )


def open_reader(source: str) -> "Predictor | Recommender":
    """Of a bundle or a run. A run is exported to temporary files, which the reader maps."""
    from ctrdist.export.read import open_bundle
    from ctrdist.export.write import as_bundle
    from ctrdist.score.recommender import reader_of

    with as_bundle(source, log) as bundle:
        return reader_of(open_bundle(bundle))


def open_predictor(source: str) -> "Predictor":
    from ctrdist.score.recommender import as_predictor

    return as_predictor(open_reader(source))

"""`ctrdist explain`."""

from typing import TYPE_CHECKING, Any

from ctrdist import storage
from ctrdist.api.arguments import Columns, Place, column_list
from ctrdist.api.evaluate import open_predictor
from ctrdist.stored.run_folder import RunFolder

if TYPE_CHECKING:
    from ctrdist.formats.frames import Rows


def explain(run: Place, data: "Rows", top: int = 5, keep: Columns = ()) -> dict[str, Any]:
    """Shows each field's part in the scores of the rows that score highest.

    The result is also saved in a run's `explanation.json`, for `report`.
    """
    from ctrdist.analysis.explanation import explain_best
    from ctrdist.export.format import is_bundle

    source = storage.absolute(run)
    explanation = explain_best(open_predictor(source), data, top, column_list(keep))
    folder = RunFolder(source)
    if not is_bundle(source) and storage.exists(folder.job):
        storage.write_json(folder.explanation, explanation)
    return explanation

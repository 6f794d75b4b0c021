"""A ranker orders the candidates that retrieval has found."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa

from ctrdist.errors import JobError
from ctrdist.formats.columns import fold
from ctrdist.score.index import Found
from ctrdist.score.predictor import Predictor
from ctrdist.side.filling import ScoringColumns
from ctrdist.side.table import SideTable

CANDIDATES = 200


class Reranking:
    """The ranker gets an item's columns from its own side tables, or else from the catalogue. It
    gets all the others from the request, or by the request's keys."""

    def __init__(self, ranker: Predictor, catalogue: SideTable) -> None:
        self._ranker = ranker
        self._catalogue = catalogue
        item = catalogue.spec.key
        wanted, optional = ranker.columns
        if item not in wanted:
            raise JobError(
                f"--ranker: it reads no column {item!r}, so it can't tell the candidates apart"
            )
        of_items = [spec for spec in ranker.manifest.side if spec.key in catalogue.spec.columns]
        filled = {column for spec in of_items for column in spec.columns}
        self._of_catalogue = [c for c in wanted if c in catalogue.spec.columns and c not in filled]
        of_request = [c for c in wanted if c not in catalogue.spec.columns and c not in filled]
        self.columns = ScoringColumns(of_request, optional.intersection(of_request))
        """Those that it reads of a request."""

    def check_request(self, names: Collection[str]) -> None:
        given = set(map(fold, names))
        wanted, optional = self.columns
        lacking = [name for name in wanted if name not in optional and fold(name) not in given]
        if lacking:
            raise JobError(
                f"the ranker needs the column {lacking[0]!r}, which neither the rows, its side "
                "tables nor the catalogue have; send it, or join it in the ranker's job"
            )

    def ranked(self, request: Mapping[str, pa.Array], keys: np.ndarray, found: Found) -> Found:
        """With the scores of the ranker's first task. `keys` are those of the whole catalogue."""
        is_item = np.isfinite(found.scores)
        if not is_item.any():
            return found
        rows, _ = np.nonzero(is_item)
        columns = {name: request[name].take(rows) for name in self.columns.wanted}
        columns |= self._catalogue.cells(self._of_catalogue, keys[found.numbers[is_item]])
        by_task = self._ranker.predict(pa.table(columns))
        scores = np.full_like(found.scores, -np.inf)
        scores[is_item] = next(iter(by_task.values())) if self._ranker.job.tasks else by_task
        return Found(found.numbers, scores)

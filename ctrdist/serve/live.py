"""The predictor of a bundle that may be replaced while it is served."""

import enum
import gc
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.errors import JobError
from ctrdist.export.format import BundleManifest, identity
from ctrdist.export.read import open_copy
from ctrdist.score.drift import Drift
from ctrdist.score.predictor import Predictor
from ctrdist.score.reader import BundleReader
from ctrdist.score.recommender import (
    Recommender,
    as_predictor,
    as_ranker,
    as_recommender,
    reader_of,
)

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
"""Seconds between tries to load a bundle. Each may copy gigabytes before it fails."""


class ReloadOutcome(enum.StrEnum):
    LOADED = "loaded"
    REFUSED = "refused"
    POSTPONED = "postponed"


@dataclass(frozen=True)
class ServedModel:
    reader: BundleReader
    bundle_id: str

    @property
    def predictor(self) -> Predictor:
        return as_predictor(self.reader)


def bundle_id(manifest: BundleManifest) -> str:
    """The same for copies of a bundle, and another for other weights or another calibration."""
    return hashlib.sha256(f"{identity(manifest)} {manifest.calibration}".encode()).hexdigest()[:16]


class LiveBundle:
    """A request takes `model` once, and so is scored by one model from start to end."""

    def __init__(
        self,
        uri: str,
        log: Logger,
        ranker: str | None = None,
        check: Callable[[BundleReader], object] = lambda reader: None,
    ) -> None:
        """`check` raises for a model that can't be served."""
        self.uri = uri
        self._log = log
        self._check = check
        self._files = self._list_files()
        self.model = self._open_model()
        self.ranker = LiveBundle(ranker, log, check=self._check_ranker) if ranker else None
        """It changes over by itself."""
        self.changes = dict.fromkeys(ReloadOutcome, 0)
        self._pause = _FIRST_PAUSE
        self._next_try = 0.0

    def refresh(self) -> None:
        """Changes over if the files have changed, once the new model has scored a row."""
        if self.ranker:
            self.ranker.refresh()
        try:
            files = self._list_files()
        except OSError:  # the store is down, or the folder is being replaced
            return
        if files == self._files or time.monotonic() < self._next_try:
            return
        try:
            self.model = self._as_successor(self._open_model())
        except (OSError, MemoryError) as error:  # no fault of the bundle's, such as a full disk
            self._postpone(error)
            return
        except Exception as error:  # a custom head may raise anything
            self.changes[ReloadOutcome.REFUSED] += 1
            self._log(f"Warning: still serving the earlier model, as {error}.")
        else:
            self.changes[ReloadOutcome.LOADED] += 1
            run = self.model.reader.job.run_dir
            self._log(f"Now serving the model of {run}, as bundle {self.model.bundle_id}.")
        self._files = files
        self._pause = _FIRST_PAUSE
        gc.collect()  # unmaps the copy that is no longer used

    def _postpone(self, error: Exception) -> None:
        self.changes[ReloadOutcome.POSTPONED] += 1
        cause = str(error) or "out of memory"
        self._log(f"Warning: can't load the new bundle ({cause}); next try in {self._pause:g} s.")
        self._next_try = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _list_files(self) -> list[storage.File]:
        return storage.find(storage.real(self.uri))

    def _open_model(self) -> ServedModel:
        reader = reader_of(open_copy(storage.real(self.uri)))
        self._check(reader)
        rows = [dict.fromkeys(reader.columns.wanted)]
        if isinstance(reader, Recommender):
            reader.recommend(rows, drift=Drift({}))
        else:
            reader.predict(rows, drift=Drift({}))
        return ServedModel(reader, bundle_id(reader.manifest))

    def _as_successor(self, model: ServedModel) -> ServedModel:
        """Refuses one that would fail the requests that come now."""
        if type(model.reader) is not type(self.model.reader):
            raise JobError("only one of the two is a retrieval model")
        if self.ranker:
            as_recommender(model.reader).reranking(self.ranker.model.predictor)
        return model

    def _check_ranker(self, ranker: BundleReader) -> None:
        as_recommender(self.model.reader).reranking(as_ranker(ranker))

"""The predictor of a bundle that may be replaced while it is served."""

import gc
import hashlib
import time
from collections import Counter
from dataclasses import dataclass

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.export.format import BundleManifest, identity
from ctrdist.export.read import open_copy
from ctrdist.score.drift import Drift
from ctrdist.score.predictor import Predictor

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
"""Seconds between tries to load a bundle. Each may copy gigabytes before it fails."""


@dataclass(frozen=True)
class ServedModel:
    predictor: Predictor
    bundle_id: str


def bundle_id(manifest: BundleManifest) -> str:
    """The same for copies of a bundle, and another for other weights or another calibration."""
    return hashlib.sha256(f"{identity(manifest)} {manifest.calibration}".encode()).hexdigest()[:16]


class LiveBundle:
    """A request takes `model` once, and so is scored by one model from start to end."""

    def __init__(self, uri: str, log: Logger) -> None:
        self.uri, self._log = uri, log
        self._listed, self.model = self._listing(), self._opened()
        self.changes = Counter(loaded=0, refused=0, postponed=0)
        self._pause, self._next_try = _FIRST_PAUSE, 0.0

    def refresh(self) -> None:
        """Changes over if the files have changed, once the new model has scored a row."""
        try:
            listed = self._listing()
        except OSError:  # the store is down, or the folder is being replaced
            return
        if listed == self._listed or time.monotonic() < self._next_try:
            return
        try:
            self.model = self._opened()
        except (OSError, MemoryError) as error:  # no fault of the bundle's, such as a full disk
            self._postpone(error)
            return
        except Exception as error:  # a custom head may raise anything
            self.changes["refused"] += 1
            self._log(f"Warning: still serving the earlier model, as {error}.")
        else:
            self.changes["loaded"] += 1
            run, bundle = self.model.predictor.job.run_dir, self.model.bundle_id
            self._log(f"Now serving the model of {run}, as bundle {bundle}.")
        self._listed, self._pause = listed, _FIRST_PAUSE
        gc.collect()  # unmaps the copy that is no longer used

    def _postpone(self, error: Exception) -> None:
        self.changes["postponed"] += 1
        cause = str(error) or "out of memory"
        self._log(f"Warning: can't load the new bundle ({cause}); next try in {self._pause:g} s.")
        self._next_try = time.monotonic() + self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def _listing(self) -> list[storage.File]:
        return storage.find(storage.real(self.uri))

    def _opened(self) -> ServedModel:
        predictor = Predictor(open_copy(storage.real(self.uri)))
        predictor.predict([dict.fromkeys(predictor.encoder.columns)], drift=Drift({}))
        return ServedModel(predictor, bundle_id(predictor.manifest))

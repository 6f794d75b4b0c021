"""The predictor of a bundle that may be replaced while it is served."""

import enum
import gc
import hashlib
import time
from dataclasses import dataclass

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.export.format import BundleManifest, identity
from ctrdist.export.read import open_copy
from ctrdist.score.drift import Drift
from ctrdist.score.predictor import Predictor

_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 30.0
"""Seconds between tries to load a bundle. Each may copy gigabytes before it fails."""


class ReloadOutcome(enum.StrEnum):
    LOADED = "loaded"
    REFUSED = "refused"
    POSTPONED = "postponed"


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
        self.uri = uri
        self._log = log
        self._files = self._list_files()
        self.model = self._open_model()
        self.changes = dict.fromkeys(ReloadOutcome, 0)
        self._pause = _FIRST_PAUSE
        self._next_try = 0.0

    def refresh(self) -> None:
        """Changes over if the files have changed, once the new model has scored a row."""
        try:
            files = self._list_files()
        except OSError:  # the store is down, or the folder is being replaced
            return
        if files == self._files or time.monotonic() < self._next_try:
            return
        try:
            self.model = self._open_model()
        except (OSError, MemoryError) as error:  # no fault of the bundle's, such as a full disk
            self._postpone(error)
            return
        except Exception as error:  # a custom head may raise anything
            self.changes[ReloadOutcome.REFUSED] += 1
            self._log(f"Warning: still serving the earlier model, as {error}.")
        else:
            self.changes[ReloadOutcome.LOADED] += 1
            run = self.model.predictor.job.run_dir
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
        predictor = Predictor(open_copy(storage.real(self.uri)))
        predictor.predict([dict.fromkeys(predictor.columns.wanted)], drift=Drift({}))
        return ServedModel(predictor, bundle_id(predictor.manifest))

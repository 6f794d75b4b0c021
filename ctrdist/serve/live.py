"""The predictor of a bundle that may be replaced while it is served."""

import contextlib
import gc
from collections import Counter

from ctrdist import storage
from ctrdist.bundle.read import open_copy
from ctrdist.console import Logger
from ctrdist.errors import StoreError
from ctrdist.serve.drift import Drift
from ctrdist.serve.predictor import Predictor


class LiveBundle:
    """A request takes `predictor` once, and so is scored by one model from start to end."""

    def __init__(self, uri: str, log: Logger) -> None:
        self.uri, self._log = uri, log
        self._listed, self.predictor = self._listing(), self._opened()
        self.changes = Counter(loaded=0, refused=0)

    def refresh(self) -> None:
        """Changes over if the files have changed, once the new model has scored a row."""
        with contextlib.suppress(OSError):  # the store is down, or the folder is being replaced
            if (listed := self._listing()) != self._listed:
                self._change_over()
                self._listed = listed

    def _change_over(self) -> None:
        try:
            self.predictor = self._opened()
        except StoreError:
            raise
        except Exception as error:  # a custom head may raise anything
            self.changes["refused"] += 1
            self._log(f"Warning: still serving the earlier model, as {error}.")
        else:
            self.changes["loaded"] += 1
            self._log(f"Now serving the model of {self.predictor.job.run_dir}.")
        gc.collect()  # unmaps the copy that is no longer used

    def _listing(self) -> list[storage.File]:
        return storage.find(storage.real(self.uri))

    def _opened(self) -> Predictor:
        predictor = Predictor(open_copy(storage.real(self.uri)))
        predictor.predict([dict.fromkeys(predictor.encoder.columns)], drift=Drift({}))
        return predictor

"""The model that `ctrdist.fit` returns, and `ctrdist.load`, which opens a stored one."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, TypedDict

import numpy as np
from torch import nn

from ctrdist import storage
from ctrdist.api.arguments import Column, Columns, Place
from ctrdist.api.evaluate import open_reader, run_evaluation
from ctrdist.api.export import export
from ctrdist.api.update import run_update
from ctrdist.base.console import discard
from ctrdist.checkpoint.load import use_outcome
from ctrdist.config.job import Job
from ctrdist.config.load import flatten
from ctrdist.errors import JobError
from ctrdist.export.format import is_bundle, read_manifest
from ctrdist.export.portable import model_files, write_files
from ctrdist.formats.frames import Rows
from ctrdist.model import heads
from ctrdist.score.drift import Drift
from ctrdist.score.explaining import Explanation
from ctrdist.score.predictor import Predictor, Scores
from ctrdist.score.reader import BundleReader
from ctrdist.score.recommender import Recommendations, as_predictor, as_ranker, as_recommender
from ctrdist.stored.history import read_lines
from ctrdist.stored.run_folder import RunFolder


def load(path: Place, *, head: type[nn.Module] | None = None) -> "TrainedModel":
    """Opens a bundle or a run folder. `head` stands in for a class that can't be imported."""
    model = TrainedModel(ModelFolder(storage.absolute(path)), head)
    model._reader  # noqa: B018, so that damage shows now, and the files may be replaced later
    return model


class ModelFolder:
    """A run folder or a bundle. Without a place, a temporary folder that goes with this object."""

    def __init__(self, place: Place | None = None) -> None:
        if place:
            self.uri = storage.absolute(place)
        else:
            self._temporary = tempfile.TemporaryDirectory("-ctrdist")
            self.uri = self._temporary.name


class _Pickled(TypedDict, total=False):
    files: dict[str, bytes]
    head: type[nn.Module] | None
    curve: list[dict[str, Any]]


class TrainedModel:
    """A model that scores raw rows. `fit`, `load` and `update` make one."""

    def __init__(self, folder: ModelFolder, head: type[nn.Module] | None = None) -> None:
        self._folder = folder
        self._is_unpickled = False
        self.path = folder.uri
        """The run folder or the bundle."""
        self.job = _job_in(self.path)
        if head and not self.job.model.head:
            raise JobError(
                f"{self.path} holds the built-in model {self.job.model.name}, so it takes no head"
            )
        if head:
            heads.register(head, self.job.model.head)
        self._head = heads.head_class(self.job.model) if self.job.model.head else None
        result = storage.read_json(RunFolder(self.path).result) or {}
        self.metrics: dict[str, dict[str, Any]] = {
            split: result[split] for split in ("valid", "test") if result.get(split)
        }
        """The metrics of the `valid` and `test` splits that the run had. A bundle has none."""

    @functools.cached_property
    def curve(self) -> list[dict[str, Any]]:
        """The run's log, as flat rows with keys such as `step`, `loss` and `valid.auc`.

        Only a step with a validation has the `valid.` keys. A bundle has no rows.
        """
        return [flatten(line) for line in read_lines(self.path)]

    @property
    def predictor(self) -> Predictor:
        return as_predictor(self._reader)

    @functools.cached_property
    def _reader(self) -> BundleReader:
        """For a run folder, this first exports a temporary bundle."""
        self._register_head()
        return open_reader(self.path)

    def predict(self, rows: Rows, shared: Mapping[str, Any] | None = None) -> Scores:
        """A score for each row, in their order; with `tasks`, a dict of such arrays by task.

        `shared` has the values that all rows share. Warns of rows unlike the validation rows.
        """
        with self._watching() as drift:
            return self.predictor.predict(rows, shared, drift)

    def recommend(
        self, rows: Rows, top: int = 10, *, seen: bool = False, ranker: "TrainedModel | None" = None
    ) -> Recommendations:
        """For a retrieval model: the `items` that are best for each row, and their `scores`.

        Items that the row's user has had are left out, unless `seen`. A `ranker` orders the
        candidates.
        """
        if not isinstance(ranker, TrainedModel | None):
            raise JobError("`ranker` is a model, as ctrdist.load gives it")
        predictor = as_ranker(ranker._reader) if ranker else None
        with self._watching() as drift:
            return as_recommender(self._reader).recommend(rows, top, seen, predictor, drift)

    def evaluate(
        self,
        rows: Rows,
        *,
        group_by: Column | None = None,
        slices: Columns = (),
        importance: bool = False,
        top: int = 10,
    ) -> dict[str, Any]:
        """The metrics on labelled rows, as `ctrdist evaluate` gives them."""
        with self._watching() as drift:
            return run_evaluation(self._reader, rows, group_by, slices, importance, drift, top)

    def explain(self, rows: Rows, shared: Mapping[str, Any] | None = None) -> Explanation:
        """For each field, its part of each row's logit. With the entry `(baseline)`, which is the
        average training row's logit, they add up to it. With `tasks`, a dict of such by task."""
        with self._watching() as drift:
            return self.predictor.explain(rows, shared, drift)

    def vectors(self, field: Column, values: Iterable[Any]) -> np.ndarray:
        """[values, dim]: the embedding of each value of a field."""
        return self.predictor.vectors(str(field), values)

    def update(
        self,
        rows: Rows,
        *overrides: str,
        run_dir: Place | None = None,
        accept: bool = False,
        join: Mapping[Column, Rows] | None = None,
    ) -> "TrainedModel":
        """Goes on with new rows, as `ctrdist update` does, and returns the new model.

        This model stays as it is, and the new one doesn't need it.

        Args:
            overrides: Changes to the job, as in "train.lr=0.001".
            run_dir: By default a temporary folder that lasts as long as the new model.
            accept: Takes rows that the checks would refuse with a `JobError`.
            join: Side tables in place of the earlier ones with the same key columns.
        """
        advice = "keep its run with `run_dir`, and update ctrdist.load(run_dir)"
        if self._is_unpickled:
            raise JobError(
                "this model is a copy or comes from a pickle, which lacks the held-out rows and "
                f"the counts that an update goes on from; {advice}"
            )
        if is_bundle(self.path):
            raise JobError(
                f"{self.path} is a bundle, which can only score; to update a model, {advice}"
            )
        folder = ModelFolder(run_dir)
        self._register_head()
        run_update(self.path, rows, folder.uri, overrides, accept, on_signals=False, join=join)
        return TrainedModel(folder)

    def export(
        self,
        bundle: Place,
        *,
        dtype: Literal["fp32", "fp16", "int8"] | None = None,
        onnx: bool = False,
        overwrite: bool = False,
        since: Place | None = None,
        calibrate: Rows | None = None,
    ) -> int:
        """Writes a bundle to serve, as `ctrdist export` does. Returns its size in bytes."""
        if is_bundle(self.path):
            raise JobError(f"{self.path} is a bundle already; copy it, or load its run to export")
        self._register_head()
        return export(self.path, bundle, dtype, onnx, overwrite, since, calibrate)

    def __getstate__(self) -> _Pickled:
        """A pickle holds the weights, as the model's folder may be temporary or out of reach."""
        opened = self._reader.manifest if is_bundle(self.path) else None
        return {"files": model_files(self.path, opened), "head": self._head, "curve": self.curve}

    def __setstate__(self, state: _Pickled) -> None:
        folder = ModelFolder()
        write_files(folder.uri, state["files"])
        TrainedModel.__init__(self, folder, state["head"])
        self._is_unpickled = True
        self.curve = state.get("curve", [])

    def __repr__(self) -> str:
        parts = [self.job.model.head or self.job.model.name]
        for split, metrics in self.metrics.items():
            value = metrics[self.job.metric]
            if value is not None:
                parts.append(f"{split} {self.job.metric} {value:.4f}")
        return f"<TrainedModel {', '.join(parts)}, in {self.path}>"

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Drift]:
        """Counts one call's missing and unseen values, and then warns its caller of them."""
        drift = Drift(self._reader.drift.expected)
        yield drift
        self._reader.drift.add(drift)
        for warning in drift.warnings():
            warnings.warn(warning, stacklevel=4)

    def _register_head(self) -> None:
        """A notebook may since have defined another class of the same name."""
        if self._head:
            heads.register(self._head, self.job.model.head)


def _job_in(uri: str) -> Job:
    if is_bundle(uri):
        return read_manifest(uri).job
    return use_outcome(uri, lambda checkpoint: checkpoint.origin.job, discard)

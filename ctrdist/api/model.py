"""`ctrdist.fit` and `ctrdist.load`, and the model that they return."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from torch import nn

from ctrdist import api, storage
from ctrdist.analysis.evaluation import evaluate_on
from ctrdist.base.console import discard, log
from ctrdist.checkpoint.load import use_outcome
from ctrdist.config.job import Job
from ctrdist.config.load import JobSource, head_path, merge, read_tree
from ctrdist.errors import JobError
from ctrdist.export.format import is_bundle, read_manifest
from ctrdist.export.portable import model_files, write_files
from ctrdist.export.write import as_bundle
from ctrdist.formats.frames import Rows
from ctrdist.launch import driver
from ctrdist.model import heads
from ctrdist.score.drift import Drift
from ctrdist.score.predictor import Predictor, Scores
from ctrdist.stored.run_folder import RunFolder
from ctrdist.suggest.complete import complete_job

Path = str | os.PathLike[str]


def fit(
    train: Rows | None = None,
    *,
    label: str | Sequence[str] | None = None,
    valid: Rows | None = None,
    test: Rows | None = None,
    job: JobSource | None = None,
    features: Mapping[str, Mapping[str, Any] | None] | None = None,
    head: type[nn.Module] | None = None,
    run_dir: Path | None = None,
    callbacks: Sequence[Any] = (),
) -> "TrainedModel":
    """Trains a model. Called again with the same `run_dir` and rows, it resumes.

    Args:
        train, valid, test: A pandas or Polars frame, an Arrow table, a Ray Dataset, or paths.
        label: The column to predict. Several become `tasks`, which `job` may say more about.
        job: A job file, a dict of job keys, or a `Job`. The other arguments override it. Without
            `features`, they are suggested as by `ctrdist init`.
        features: Amends the features: each one's settings, or None to leave it out.
        head: A class of your own, in place of `model.name`.
        run_dir: By default the job's, or a temporary folder that lasts as long as the model.
        callbacks: Ray Train's `UserCallback`s.
    """
    tree = {} if job is None else read_tree(job)
    scratch = None if run_dir or tree.get("run_dir") else tempfile.TemporaryDirectory("-ctrdist")
    folder = scratch.name if scratch else storage.absolute(run_dir or tree["run_dir"])
    tree = merge(
        tree, {"run_dir": folder} | ({"data": {"label": label}} if isinstance(label, str) else {})
    )
    labels = [] if label is None or isinstance(label, str) else list(label)
    if head:
        tree = merge(tree, {"model": {"head": heads.register(head)}})
        if not heads.is_importable(head):
            warnings.warn(
                f"Other programs can't import {head.__qualname__}, so they can't serve this model "
                "as it is: a bundle holds the head's name, not its code. Move the class to a "
                "module, or pass it as ctrdist.load(path, head=...), or export with onnx=True.",
                stacklevel=2,
            )
    splits = {"train": train, "valid": valid, "test": test}
    given = {split: rows for split, rows in splits.items() if rows is not None}
    complete = complete_job(tree, given, labels, log, features)
    with head_path(complete, job):
        driver.train(complete, log, on_signals=False, callbacks=callbacks)
        return TrainedModel(folder, _job_in(folder), scratch)


def load(path: Path, *, head: type[nn.Module] | None = None) -> "TrainedModel":
    """Opens a bundle or a run folder. `head` stands in for a class that can't be imported."""
    uri = storage.absolute(path)
    job = _job_in(uri)
    if head and not job.model.head:
        raise JobError(f"{uri} holds the built-in model {job.model.name}, so it takes no head")
    if head:
        heads.register(head, job.model.head)
    model = TrainedModel(uri, job)
    model.predictor  # noqa: B018, so that damage shows now, and the files may be replaced later
    return model


def _job_in(uri: str) -> Job:
    if is_bundle(uri):
        return read_manifest(uri).job
    return use_outcome(uri, lambda checkpoint: checkpoint.origin.job, discard)


class TrainedModel:
    """A model that scores raw rows. `fit` and `load` make one."""

    def __init__(
        self, path: str, job: Job, scratch: "tempfile.TemporaryDirectory[str] | None" = None
    ) -> None:
        self.path, self.job, self._scratch = path, job, scratch
        """The run folder or the bundle, and the whole job."""
        self._head = heads.head_class(job.model)
        result = storage.read_json(RunFolder(path).result) or {}
        self.metrics: dict[str, dict[str, Any]] = {
            split: result[split] for split in ("valid", "test") if result.get(split)
        }
        """The metrics of the `valid` and `test` splits that the run had. A bundle has none."""

    def predict(self, rows: Rows, shared: Mapping[str, Any] | None = None) -> Scores:
        """A score for each row, in their order; with `tasks`, a dict of such arrays by task.

        `shared` has the values that all rows share. Warns of rows unlike the validation rows.
        """
        with self._watching() as drift:
            return self.predictor.predict(rows, shared, drift)

    def evaluate(
        self,
        rows: Rows,
        *,
        group_by: str | None = None,
        slices: Sequence[str] = (),
        importance: bool = False,
    ) -> dict[str, Any]:
        """The metrics on labelled rows, as `ctrdist evaluate` gives them."""
        slices = [slices] if isinstance(slices, str) else slices
        with self._watching() as drift:
            return evaluate_on(self.predictor, rows, group_by, slices, importance, drift)

    def vectors(self, field: str, values: Iterable[Any]) -> np.ndarray:
        """[values, dim]: the embedding of each value of a field."""
        return self.predictor.vectors(field, values)

    def export(
        self,
        bundle: Path,
        *,
        dtype: Literal["fp32", "fp16", "int8"] | None = None,
        onnx: bool = False,
        overwrite: bool = False,
        since: Path | None = None,
        calibrate: api.Places | None = None,
    ) -> int:
        """Writes a bundle to serve. Returns its size in bytes."""
        if is_bundle(self.path):
            raise JobError(f"{self.path} is a bundle already; copy it, or load its run to export")
        self._use_own_head()
        return api.export(self.path, bundle, dtype, onnx, overwrite, since, calibrate)

    @functools.cached_property
    def predictor(self) -> Predictor:
        """For a run folder, this first exports a temporary bundle."""
        self._use_own_head()
        with as_bundle(self.path, log) as bundle:
            return Predictor(bundle)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the weights, as the model's folder may be temporary or out of reach."""
        opened = self.predictor.manifest if is_bundle(self.path) else None
        head = self._head if self.job.model.head else None
        return {"files": model_files(self.path, opened), "head": head}

    def __setstate__(self, state: dict[str, Any]) -> None:
        scratch = tempfile.TemporaryDirectory("-ctrdist")
        write_files(scratch.name, state["files"])
        if (job := _job_in(scratch.name)).model.head:
            heads.register(state["head"], job.model.head)
        TrainedModel.__init__(self, scratch.name, job, scratch)

    def __repr__(self) -> str:
        name, metric = self.job.model.head or self.job.model.name, self.job.metric
        values = {split: found[metric] for split, found in self.metrics.items()}
        shown = "".join(f", {s} {metric} {v:.4f}" for s, v in values.items() if v is not None)
        return f"<TrainedModel {name}{shown}, in {self.path}>"

    @contextlib.contextmanager
    def _watching(self) -> Iterator[Drift]:
        yield (drift := Drift(self.predictor.drift.expected))
        self.predictor.drift.add(drift)
        for warning in drift.warnings():
            warnings.warn(warning, stacklevel=4)

    def _use_own_head(self) -> None:
        """A notebook may since have defined another class of the same name."""
        if self.job.model.head:
            heads.register(self._head, self.job.model.head)

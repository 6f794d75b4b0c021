"""`ctrdist.fit`: from rows to a trained model in one call."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from ctrdist.api import stored_rows
from ctrdist.api.arguments import Column, Columns, Place, column_list, is_one_column, taken_job
from ctrdist.api.model import ModelFolder, TrainedModel
from ctrdist.api.train import run_training
from ctrdist.config.load import JobSource, merge, read_tree
from ctrdist.errors import JobError
from ctrdist.formats.frames import Rows, paths_in
from ctrdist.model import heads
from ctrdist.stored.run_folder import RunFolder
from ctrdist.suggest.complete import complete_job


def fit(
    train: Rows | None = None,
    *,
    label: Columns | None = None,
    valid: Rows | None = None,
    test: Rows | None = None,
    job: JobSource | None = None,
    features: Mapping[Column, Mapping[str, Any] | None] | None = None,
    join: Mapping[Column, Rows] | None = None,
    head: type[nn.Module] | None = None,
    run_dir: Place | None = None,
    callbacks: Sequence[object] = (),
) -> TrainedModel:
    """Trains a model. Called again with the same `run_dir` and rows, it resumes.

    Args:
        train, valid, test: A pandas or Polars frame, an Arrow table, a Ray Dataset, or paths.
        label: The column to predict. Several become `tasks`, which `job` may say more about.
        job: A job file, a dict of job keys, or a `Job`. The other arguments override it. Without
            `features`, they are suggested as by `ctrdist init`.
        features: Amends the features: each one's settings, or None to leave it out.
        join: Side tables by their key columns, as rows or paths.
        head: A class of your own, in place of `model.name`.
        run_dir: By default the job's, or a temporary folder that lasts as long as the model.
        callbacks: Ray Train's `UserCallback`s.
    """
    if not isinstance(features, Mapping | None):
        raise JobError("`features` is a dict of each feature's settings, or None to leave it out")
    tree = {} if job is None else read_tree(job)
    folder = ModelFolder(run_dir or tree.get("run_dir"))
    tree = merge(tree, {"run_dir": folder.uri})
    task_labels = []
    if label is not None and is_one_column(label):
        tree = merge(tree, {"data": {"label": str(label)}})
    else:
        task_labels = column_list(label)
    if train is not None and not paths_in(train):
        stored_rows.check_named(column_list(label), train)
    if head:
        tree = merge(tree, {"model": {"head": heads.register(head)}})
        _warn_if_unimportable(head)
    splits = {"train": train, "valid": valid, "test": test}
    given = {split: rows for split, rows in splits.items() if rows is not None}
    amendments = {str(name): settings for name, settings in (features or {}).items()}

    with stored_rows.folder_in(RunFolder(folder.uri)) as row_folder:
        if join is not None:
            tree = merge(tree, {"data": {"join": row_folder.side_files_of(join)}})
        complete = complete_job(tree, given, task_labels, row_folder.log, amendments)
        with taken_job(complete, job):
            run_training(complete, row_folder.log, on_signals=False, callbacks=callbacks)
            return TrainedModel(folder)


def _warn_if_unimportable(head: type[nn.Module]) -> None:
    if not heads.is_importable(head):
        warnings.warn(
            f"Other programs can't import {head.__qualname__}, so they can't serve this model "
            "as it is: a bundle holds the head's name, not its code. Move the class to a "
            "module, or pass it as ctrdist.load(path, head=...), or export with onnx=True.",
            stacklevel=3,
        )

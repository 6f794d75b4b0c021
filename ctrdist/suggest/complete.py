"""The job of `ctrdist.fit`: what the caller gives, and what `init` would suggest for the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctrdist.base.console import Logger
from ctrdist.config.features import EXCLUSIVE
from ctrdist.config.job import Job
from ctrdist.config.load import Tree, check_job, merge
from ctrdist.config.section import listed
from ctrdist.config.yaml_text import parse_yaml
from ctrdist.errors import JobError, suggestion
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import wanted_columns
from ctrdist.formats.columns import fold
from ctrdist.formats.files import columns_of, find_files
from ctrdist.formats.frames import Rows, as_files, column_names, paths_in
from ctrdist.suggest.draft import draft_job, task_names

_SHOWN_COLUMNS = 20


def complete_job(
    tree: Tree,
    splits: Mapping[str, Rows],
    labels: Sequence[str],
    log: Logger,
    amendments: Mapping[str, Any] | None = None,
) -> Job:
    """Stores any rows of `splits` that are in memory under the job's `run_dir`.

    Each of `labels` becomes a task, unless one of the job's tasks has that label. `amendments`
    change the features, whether inferred or given: see `_amended`.
    """
    if "train" not in splits and not _section(tree, "data").get("train"):
        raise JobError("fit needs rows to train on: pass them, or name files in data.train")
    own = {label: name for name, label in _task_labels(tree).items()}
    tasks = {own.get(label, name): {"label": label} for label, name in task_names(labels).items()}
    tree = merge({"tasks": tasks}, tree) if tasks else tree
    if len(_task_labels(tree)) > 1:
        tree = merge({"model": {"name": "mmoe"}}, tree)
    encoder = None
    if tree.get("features"):  # it is checked before any rows are written
        tree = _amended(tree, amendments or {}, [])
        job = check_job(merge(tree, {"data": dict.fromkeys(splits, "rows")}), "the job")
        encoder = Encoder(job, {})
        _name_unused(_columns_in(job, splits.get("train")), encoder, log)
    files = {}
    for split, rows in splits.items():
        wanted = wanted_columns(encoder, split) if encoder else None
        files[split] = as_files(rows, f"{tree['run_dir']}/rows/{split}", wanted)
    tree = merge(tree, {"data": files})
    if not encoder:
        tree = merge(_suggested(tree, log), tree)
        columns = _columns_in(check_job(tree, "the job"), None) if amendments else []
        tree = _amended(tree, amendments or {}, columns)
    return check_job(tree, "the job")


def _amended(tree: Tree, amendments: Mapping[str, Any], columns: Sequence[str]) -> Tree:
    """None removes a feature. Other settings join a feature's own, and replace those that they
    can't stand beside. Those of another `kind` replace them all."""
    features = dict(_section(tree, "features"))
    for given, settings in amendments.items():
        name = next((name for name in features if fold(name) == fold(str(given))), str(given))
        if settings is None:
            if fold(name) not in map(fold, known := [*features, *columns]):
                raise JobError(
                    f"features: there is no {name!r} to remove; {suggestion(name, known)}"
                )
            features.pop(name, None)
        elif isinstance(settings, Mapping):
            features[name] = _compatible(features.get(name) or {}, settings) | dict(settings)
        else:
            raise JobError(
                f"features: {name!r} must be a dict of settings or None, not {settings!r}"
            )
    return tree | {"features": features} if amendments else tree


def _compatible(old: Tree, new: Mapping[str, Any]) -> Tree:
    if "kind" in new and new["kind"] != old.get("kind", "categorical"):
        return {key: value for key, value in old.items() if key == "columns"}
    excluded = {key for pair in EXCLUSIVE if new.keys() & pair for key in pair}
    return {key: value for key, value in old.items() if key not in excluded}


def _columns_in(job: Job, rows: Rows | None) -> list[str]:
    """Those of the training rows, or of their first file. By default the job names them."""
    if paths := paths_in(job.data.train if rows is None else rows):
        wanted = wanted_columns(Encoder(job, {}), "train")
        return columns_of(find_files(paths)[0].uri, job.data, wanted)
    if rows is not None and hasattr(rows, "collect_schema"):  # a lazy frame warns of `columns`
        return list(rows.collect_schema().names())
    return sorted(column_names(rows))


def _name_unused(columns: Sequence[str], encoder: Encoder, log: Logger) -> None:
    used = set(map(fold, wanted_columns(encoder, "train")))
    if unused := [name for name in columns if name and fold(name) not in used]:
        shown = ", ".join(map(repr, unused[:_SHOWN_COLUMNS]))
        if len(unused) > _SHOWN_COLUMNS:
            shown += f" and {len(unused) - _SHOWN_COLUMNS:,} more"
        log(
            f"Left out, as the job's `features` don't name them: {shown}. To change some features "
            "and have the others inferred, pass them as fit(features=...)."
        )


def _task_labels(tree: Tree) -> dict[str, str]:
    tasks = _section(tree, "tasks")
    return {
        name: str(_section(tasks, name).get("label") or name)
        for name in tasks
        if tasks[name] is not None
    }


def _suggested(tree: Tree, log: Logger) -> Tree:
    data, tasks = _section(tree, "data"), _task_labels(tree)
    positive = None if data.get("positive") is None else str(listed(data["positive"])[0])
    patterns = paths_in(data["train"]) or []
    labels = list(tasks.values()) or ([] if data.get("label") is None else [str(data["label"])])
    text, doubts = draft_job(patterns, tree["run_dir"], labels, positive, bool(tasks))
    for doubt in doubts:
        log(f"Unsure: {doubt}")
    draft, split = parse_yaml(text, "the suggested job"), _section(data, "split")
    # The rest of a draft only spells out the defaults that every job gets.
    suggested = {key: draft[key] for key in ("task", "tasks", "data", "features") if key in draft}
    if data.get("valid") or split.get("column"):
        suggested["data"].pop("split", None)
    if tasks:
        guessed = {fold(task.pop("label")): task for task in suggested["tasks"].values()}
        unsaid = (n for n in tasks if not {"kind", "positive"} & set(_section(tree["tasks"], n)))
        guesses = {name: guessed.get(fold(tasks[name]), {}) for name in unsaid}
        suggested["tasks"] = {name: guesses.get(name, {}) for name in tasks}
    if "positive" in data:  # the suggested negative may be one of several given positives
        suggested["data"].pop("negative", None)
    taken = {fold(str(column)) for column in (data.get("weight"), split.get("column")) if column}
    features = suggested["features"].items()
    return suggested | {"features": {k: v for k, v in features if fold(k) not in taken}}


def _section(tree: Mapping[str, Any], key: str) -> Tree:
    """A value that is no section is refused later, with the rest of the job."""
    return found if isinstance(found := tree.get(key), dict) else {}

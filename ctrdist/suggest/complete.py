"""The job of `ctrdist.fit`: what the caller gives, and what `init` would suggest for the rest."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ctrdist.base.console import Logger
from ctrdist.config.features import EXCLUSIVE
from ctrdist.config.job import Job
from ctrdist.config.load import Tree, check_job, merge
from ctrdist.config.section import listed
from ctrdist.config.yaml_text import parse_yaml
from ctrdist.errors import JobError, suggestion
from ctrdist.features.encoder import Encoder
from ctrdist.features.python_rows import PythonRows
from ctrdist.features.sources import is_joined, joining_columns, wanted_columns
from ctrdist.formats.columns import fold, positions
from ctrdist.formats.files import find_files
from ctrdist.formats.frames import IN_MEMORY, Rows, as_files, column_names, columns_among, paths_in
from ctrdist.suggest.draft import draft_job, task_names
from ctrdist.suggest.first_guesses import with_first_guesses
from ctrdist.suggest.reading import columns_of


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
    if "train" not in splits and not paths_in(_section(tree, "data").get("train")):
        raise JobError("fit needs rows to train on: pass them, or name files in data.train")
    if labels:
        names = task_names(map(str, labels))
        given_names = {label: name for name, label in _task_labels(tree).items()}
        tasks = {given_names.get(label, name): {"label": label} for label, name in names.items()}
        tree = merge({"tasks": tasks}, tree)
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
        if encoder and wanted and is_joined(encoder.job) and not paths_in(rows):
            positions(IN_MEMORY, joining_columns(encoder.job, split), sorted(column_names(rows)))
            wanted = columns_among(rows, wanted)  # the others come from side tables, or are built
        written = PythonRows(encoder).written(rows) if encoder else rows
        files[split] = as_files(written, f"{tree['run_dir']}/rows/{split}", wanted)
    tree = merge(tree, {"data": files})
    if not encoder:
        tree = merge(_suggested(tree, log, amendments or {}), tree)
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
            known = [*features, *columns]
            if fold(name) not in map(fold, known):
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
    paths = paths_in(job.data.train if rows is None else rows)
    if paths:
        wanted = wanted_columns(Encoder(job, {}), "train")
        return columns_of(find_files(paths)[0].uri, job.data, wanted)
    return sorted(column_names(rows))


def _name_unused(columns: Sequence[str], encoder: Encoder, log: Logger) -> None:
    used = set(map(fold, wanted_columns(encoder, "train")))
    unused = [name for name in columns if name and fold(name) not in used]
    if unused:
        shown = ", ".join(map(repr, unused))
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


def _suggested(tree: Tree, log: Logger, amended: Collection[str]) -> Tree:
    """What `init` would write of the tasks, the data and the features."""
    data = _section(tree, "data")
    split = _section(data, "split")
    tasks = _task_labels(tree)
    labels = list(tasks.values())
    if not labels and data.get("label") is not None:
        labels = [str(data["label"])]
    positive = None if data.get("positive") is None else str(listed(data["positive"])[0])
    patterns = paths_in(data["train"]) or []
    no_features = [str(column) for column in (data.get("weight"), split.get("column")) if column]
    settled = [*no_features, *map(str, amended)]
    if tree.get("task", "binary") != "binary":
        settled += labels
    settled += [label for name, label in tasks.items() if "kind" in _section(tree["tasks"], name)]
    given = data | _section(tree, "retrieval") | {"retrieval": tree.get("task") == "retrieval"}
    text, decisions, doubts = draft_job(
        patterns, tree["run_dir"], labels, positive, bool(tasks), given, settled
    )
    for line in [*decisions, *(f"Unsure: {doubt}" for doubt in doubts)]:
        log(line)

    draft = parse_yaml(text, "the suggested job")
    # The rest of a draft only spells out the defaults that every job gets.
    suggested = {key: draft[key] for key in ("task", "tasks", "data", "features") if key in draft}
    if "retrieval" in draft:
        suggested |= {"retrieval": draft["retrieval"], "model": draft["model"]}
    if data.get("valid") or split.get("column") or (split and "retrieval" in draft):
        suggested["data"].pop("split", None)
    if tree.get("task", "binary") != "binary":  # a count may well have only two values
        suggested["data"].pop("positive", None)
        suggested["data"].pop("negative", None)
    if "positive" in data:  # the suggested negative may be one of several given positives
        suggested["data"].pop("negative", None)
    if tasks:
        suggested["tasks"] = _suggested_tasks(tree, suggested["tasks"])
    suggested["features"] = {
        name: feature
        for name, feature in suggested["features"].items()
        if fold(name) not in map(fold, no_features)
    }
    return with_first_guesses(suggested, tree)


def _suggested_tasks(tree: Tree, drafted: Tree) -> Tree:
    """By the job's own names. Nothing is suggested for a task that says what its labels mean."""
    by_label = {fold(task.pop("label")): task for task in drafted.values()}
    suggested = {}
    for name, label in _task_labels(tree).items():
        says_enough = {"kind", "positive"} & _section(tree["tasks"], name).keys()
        suggested[name] = {} if says_enough else by_label.get(fold(label), {})
    if any("weight" in _section(tree["tasks"], name) for name in suggested):
        for task in suggested.values():  # weights mean something only beside each other
            task.pop("weight", None)
    return suggested


def _section(tree: Mapping[str, Any], key: str) -> Tree:
    """A value that is no section is refused later, with the rest of the job."""
    section = tree.get(key)
    return section if isinstance(section, dict) else {}

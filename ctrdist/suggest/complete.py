"""The job of `ctrdist.fit`: what the caller gives, and what `init` would suggest for the rest."""

from collections.abc import Mapping, Sequence
from typing import Any

from ctrdist.config.job import Job
from ctrdist.config.load import Tree, check_job, merge
from ctrdist.config.section import listed
from ctrdist.config.yaml_text import parse_yaml
from ctrdist.console import Logger
from ctrdist.dataset.examples import wanted_columns
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.formats.dialect import fold
from ctrdist.formats.frames import Rows, as_files, paths_in
from ctrdist.suggest.draft import draft_job, task_names


def complete_job(tree: Tree, splits: Mapping[str, Rows], labels: Sequence[str], log: Logger) -> Job:
    """Stores any rows of `splits` that are in memory under the job's `run_dir`.

    Each of `labels` becomes a task, unless one of the job's tasks has that label.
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
        job = check_job(merge(tree, {"data": dict.fromkeys(splits, "rows")}), "the job")
        encoder = Encoder(job, {})
    files = {}
    for split, rows in splits.items():
        columns = wanted_columns(encoder, split) if encoder else None
        files[split] = as_files(rows, f"{tree['run_dir']}/rows/{split}", columns)
    tree = merge(tree, {"data": files})
    return check_job(tree if encoder else merge(_suggested(tree, log), tree), "the job")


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
    suggested, split = (
        _about_the_columns(parse_yaml(text, "the suggested job")),
        _section(data, "split"),
    )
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


def _about_the_columns(draft: Tree) -> Tree:
    """The rest of a draft only spells out defaults, which every job gets."""
    data = {key: value for key, value in draft["data"].items() if key != "split"}
    kept = {key: draft[key] for key in ("task", "tasks", "features") if key in draft}
    return kept | {"data": data}


def _section(tree: Mapping[str, Any], key: str) -> Tree:
    """A value that is no section is refused later, with the rest of the job."""
    return found if isinstance(found := tree.get(key), dict) else {}

"""A run that `fit` resumes keeps the guesses that it began with, as it keeps its defaults.

Or else it would take a better guess of a later release for a change of its job, and refuse it.
"""

from typing import Any

from ctrdist import storage
from ctrdist.config.load import Tree
from ctrdist.config.yaml_text import parse_yaml
from ctrdist.stored.run_folder import RunFolder

_GUESSED_KEYS = ("kind", "buckets", "min_count")
_KINDS_OF_ONE_VALUE = ("categorical", "numeric")


def with_first_guesses(suggested: Tree, given: Tree) -> Tree:
    """A new run that starts from another's tables takes that one's guesses of the features."""
    begun = _stored_job(given["run_dir"])
    if not begun:
        source = _at(given, "train", "warm_start") or _at(given, "model", "init_from")
        return _with_features_of(_stored_job(str(source)), suggested) if source else suggested
    data = dict(suggested["data"])
    for key in ("format", "delimiter", "header"):
        if _at(begun, "data", key) in (None, "auto"):
            data.pop(key, None)
    if "split" in data and "retrieval" not in suggested:
        data["split"] = {"valid": _at(begun, "data", "split", "valid") or 0}
    kept = _with_features_of(begun, suggested) | {"data": data}
    if "tasks" in suggested:
        kept["tasks"] = {
            name: task | {"weight": _at(begun, "tasks", name, "weight") or 1}
            for name, task in suggested["tasks"].items()
        }
    return kept


def _with_features_of(stored: Tree, suggested: Tree) -> Tree:
    features = {
        name: _as_first_guessed(feature, _at(stored, "features", name))
        for name, feature in suggested["features"].items()
    }
    return suggested | {"features": features}


def _as_first_guessed(feature: Tree, first: Any) -> Tree:
    if not isinstance(first, dict):
        return feature
    first = {"kind": "categorical"} | first
    kinds = {feature["kind"], first["kind"]}
    if len(kinds) > 1 and not kinds.issubset(_KINDS_OF_ONE_VALUE):
        return feature
    others = {key: value for key, value in feature.items() if key not in _GUESSED_KEYS}
    return others | {key: first[key] for key in _GUESSED_KEYS if key in first}


def _stored_job(run_dir: str) -> Tree:
    folder = RunFolder(run_dir)
    stored = next(filter(storage.exists, (folder.used_job, folder.job)), None)
    tree = parse_yaml(storage.read(stored), stored) if stored else None
    return tree if isinstance(tree, dict) else {}


def _at(tree: Any, *path: str) -> Any:
    """None if there is no such key."""
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree

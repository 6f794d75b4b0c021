"""The job of an update: that of the run before it, with new rows."""

from collections.abc import Iterable, Sequence
from typing import Any

from ctrdist import storage
from ctrdist.base.console import discard
from ctrdist.checkpoint.load import first_good
from ctrdist.checkpoint.stored import committed
from ctrdist.config.job import Job
from ctrdist.config.load import Tree, changed, check_job, merge, overridden, resolved_tree
from ctrdist.daily.source import is_within, source_of
from ctrdist.errors import JobError, suggestion
from ctrdist.formats.files import find_files
from ctrdist.resume.settings import inherited_rules
from ctrdist.suggest.sizing import held_out_share, training_rows


def update_job(
    run: str, data: Sequence[str], new_run: str, overrides: Iterable[str], accept: bool = False
) -> Job:
    """It makes one pass over the new rows, and holds some out unless `overrides` say otherwise."""
    old, overrides = source_of(run).origin.job, list(overrides)
    places = {
        "run_dir": new_run,
        "data": {"train": list(data)},
        "train": {"update_from": run, "accept": accept},
    }
    begun = first_good(committed(new_run), lambda checkpoint: checkpoint.origin.job, discard)
    if begun and "fingerprints" in begun.legacy:  # it resumes under the settings that it began with
        tree = merge(resolved_tree(begun), places)
        return check_job(_with_overrides(tree, overrides, old), new_run)
    tree = merge(merge(resolved_tree(old), _fresh_keys(old, run, data)), places)
    tree["data"]["split"] = {"seed": old.data.split.seed}
    tree = _with_overrides(tree, overrides, old)
    job = check_job(tree, f"the job of {run}")
    if job.data.valid or job.data.split.model_fields_set - {"seed", "test"}:
        return job
    return changed(job, {"data.split.valid": held_out_share(training_rows(job))})


def _fresh_keys(old: Job, run: str, data: Sequence[str]) -> Tree:
    """What served the earlier run's own rows, and would harm or fail a new day."""

    def goes_with_the_run(place: str) -> bool:
        return is_within(place, old.run_dir) or is_within(place, run)

    keys: dict[str, Any] = {
        "data": {"valid": None},
        "model": {"init_from": None},
        "train": {"epochs": 1, "warm_start": None},
        "validation": {"patience": None, "every_steps": None},
        "checkpoint": {"same_files": False},  # it would keep a stopped day from being mended
        "tune": None,
        "legacy": inherited_rules(old.legacy),
    }
    if old.data.prepared_dir and goes_with_the_run(old.data.prepared_dir):
        keys["data"]["prepared_dir"] = None
    if tests := old.data.test:
        new = {file.uri for file in find_files(data)}
        found = [{file.uri for file in storage.find(pattern)} for pattern in tests]
        if any(map(goes_with_the_run, tests)) or not all(found) or new & set().union(*found):
            keys["data"]["test"] = None
    return keys


def _with_overrides(tree: Tree, overrides: Sequence[str], old: Job) -> Tree:
    """A feature that the overrides bring is `added`, and one that they remove is `dropped`."""
    tree, named = overridden(tree, overrides), overridden({}, overrides).get("features")
    if not (isinstance(features := tree["features"], dict) and isinstance(named, dict)):
        return tree
    earlier = resolved_tree(old)["features"]
    for name, settings in named.items():
        feature = features[name]
        if feature is None:
            if name not in earlier:
                raise JobError(
                    f"features: there is no {name!r} to drop; {suggestion(name, earlier)}"
                )
            features[name] = earlier[name] | {"dropped": True}
        elif name in earlier and isinstance(settings, dict):
            feature["dropped"] = settings.get("dropped", False)
        elif name not in earlier and isinstance(feature, dict):
            feature["added"] = True
            # A trained history's layer can't get wider, so this one gets a layer of its own.
            if isinstance(beside := feature.get("beside"), str) and beside in earlier:
                feature |= {"beside": None, "max_length": earlier[beside].get("max_length")}
    return tree

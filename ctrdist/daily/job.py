"""The job of an update: that of the run before it, with new rows."""

from collections.abc import Iterable, Sequence

from ctrdist import storage
from ctrdist.base.console import discard
from ctrdist.checkpoint.load import first_good
from ctrdist.checkpoint.stored import committed
from ctrdist.config.job import Job
from ctrdist.config.load import Tree, changed, check_job, merge, overridden, resolved_tree
from ctrdist.daily.source import is_within, source_of
from ctrdist.errors import JobError, suggestion
from ctrdist.formats.files import find_files
from ctrdist.resume.settings import inherited_rules, without_rates
from ctrdist.stored.run_folder import RunFolder
from ctrdist.suggest.retrieval import held_out_events
from ctrdist.suggest.sizing import held_out_share, training_rows


def update_job(
    run: str, data: Sequence[str], new_run: str, overrides: Iterable[str], accept: bool = False
) -> Job:
    """It makes one pass over the new rows, and holds some out unless `overrides` say otherwise."""
    source = source_of(run).origin
    old = source.job
    overrides = list(overrides)
    places = {
        "run_dir": new_run,
        "data": {"train": list(data)},
        "train": {"update_from": run, "accept": accept},
    }
    begun = first_good(committed(new_run), lambda checkpoint: checkpoint.origin, discard)
    if begun and "fingerprints" in begun.job.legacy:  # it resumes under its first settings
        tree = merge(resolved_tree(begun.job), places)
        return check_job(_with_overrides(tree, overrides, old), new_run)
    tree = merge(merge(resolved_tree(old), _fresh_keys(old, run, data, new_run)), places)
    # Rates that no one chose stay defaults, so that they can follow another batch size.
    unchosen = [name for name in source.defaulted if not begun or name in begun.defaulted]
    tree = without_rates(tree, unchosen)
    if "tables.replicated_lr" in source.defaulted:
        tree["tables"]["replicated_lr"] = None  # so that it follows the update's train.lr
    tree["data"]["split"] = {"seed": old.data.split.seed}
    tree = _with_overrides(tree, overrides, old)
    job = check_job(tree, f"the job of {run}")
    chooses_held_out_rows = job.data.valid or job.data.split.model_fields_set - {"seed", "test"}
    if chooses_held_out_rows:
        return job
    share_of = held_out_events if job.retrieval else held_out_share
    return changed(job, {"data.split.valid": share_of(training_rows(job))})


def _fresh_keys(old: Job, run: str, data: Sequence[str], new_run: str) -> Tree:
    """Resets what served the earlier run's own rows, and would harm or fail a new day."""
    keys: Tree = {
        "data": {"valid": None},
        "model": {"init_from": None},
        "train": {"epochs": 1, "warm_start": None},
        "tables": {"shrink": 0},  # it would forget the earlier days
        "validation": {"patience": None, "every_steps": None},
        "checkpoint": {"same_files": False},  # it would keep a stopped day from being mended
        "tune": None,
        "legacy": inherited_rules(old.legacy),
    }
    if old.data.prepared_dir and _is_in_run(old.data.prepared_dir, old, run):
        keys["data"]["prepared_dir"] = None
    if old.data.test and not _keeps_test_files(old, run, data):
        keys["data"]["test"] = None
    if old.data.join:
        keys["data"]["join"] = {
            key: [_in_new_run(place, old, new_run) for place in places]
            for key, places in old.data.join.items()
        }
    return keys


def _in_new_run(place: str, old: Job, new_run: str) -> str:
    """A side table that came as a frame lies in its run, and `carry_side_files` copies it."""
    folder, _, name = place.rpartition("/")
    return f"{RunFolder(new_run).rows}/{name}" if folder == old.folder.rows else place


def _is_in_run(place: str, old: Job, run: str) -> bool:
    """Either where the earlier run was trained, or where it is now."""
    return is_within(place, old.run_dir) or is_within(place, run)


def _keeps_test_files(old: Job, run: str, data: Sequence[str]) -> bool:
    """Not if they are gone, would be deleted with the earlier run, or are among the new rows."""
    new_files = {file.uri for file in find_files(data)}
    for pattern in old.data.test or ():
        test_files = {file.uri for file in storage.find(pattern)}
        if not test_files or _is_in_run(pattern, old, run) or test_files & new_files:
            return False
    return True


def _with_overrides(tree: Tree, overrides: Sequence[str], old: Job) -> Tree:
    """A feature that the overrides bring is `added`, and one that they remove is `dropped`."""
    tree = overridden(tree, overrides)
    features = tree["features"]
    named = overridden({}, overrides).get("features")
    if not isinstance(features, dict) or not isinstance(named, dict):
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
            beside = feature.get("beside")
            # A trained history's layer can't get wider, so this one gets a layer of its own.
            if isinstance(beside, str) and beside in earlier:
                feature |= {key: earlier[beside].get(key) for key in ("max_length", "built")}
                feature["beside"] = None
    return tree

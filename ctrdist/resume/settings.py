"""Settles the keys that a job leaves out, so that no later default can change a stored run."""

from collections.abc import Collection
from typing import NamedTuple

from ctrdist.base.console import discard
from ctrdist.checkpoint.load import first_good, use_outcome
from ctrdist.checkpoint.stored import Checkpoint, RunMetadata, committed
from ctrdist.config.job import Job
from ctrdist.config.keys import differing_keys, keys_of
from ctrdist.config.load import Tree, changed, check_job, tree_of
from ctrdist.config.section import Affects
from ctrdist.suggest.cycles import with_cycle_defaults
from ctrdist.suggest.large_batches import (
    DECIDING_KEYS,
    RATE_KEYS,
    is_large,
    open_rates,
    with_large_batch_defaults,
)
from ctrdist.suggest.retrieval import update_rates, with_item_features, with_retrieval_defaults
from ctrdist.suggest.sizing import with_sized_defaults

_KEPT_WITH_THE_WEIGHTS = ("spelling", "label_units")
"""The `legacy` rules that a model's weights rest on. The others end with the run that had them."""


class Settled(NamedTuple):
    job: Job
    defaulted: list[str]
    """The keys that the job left out when its run began."""


def settled(job: Job, run_dir: str | None = None) -> Settled:
    """A key that is left out keeps the value that the run in `run_dir` began with. In a new run
    it has that of the model that the run starts from, or else today's default.

    A search gives the folder of its first trial as `run_dir`.
    """
    begun = first_good(committed(run_dir or job.run_dir), _origin_of, discard)
    result = _resumed(job, begun) if begun else _new(job)
    result = result._replace(job=with_item_features(result.job))
    if run_dir and job.tune:
        return result._replace(job=_for_trials(result.job, open_rates(job), begun))
    return result


def _resumed(job: Job, begun: RunMetadata) -> Settled:
    job = _inheriting(job, begun, Affects.ANYTHING & ~Affects.FILES)
    return Settled(with_sized_defaults(job), begun.defaulted)


def _new(job: Job) -> Settled:
    defaulted = [name for name, key in keys_of(job).items() if not key.given]
    if job.train.update_from:
        source = use_outcome(job.train.update_from, _origin_of, discard)
        return Settled(_with_update_rates(with_sized_defaults(job), source.job), defaulted)
    earlier = None
    other_run = job.train.warm_start or job.model.init_from
    if other_run:
        source = use_outcome(other_run, _origin_of, discard)
        job = _starting_from(job, source, defaulted)
        earlier = source.job
    if job.retrieval:
        return Settled(with_retrieval_defaults(job), defaulted)
    job = with_sized_defaults(with_cycle_defaults(job, earlier))
    goes_on_from = earlier if job.train.warm_start else None
    return Settled(with_large_batch_defaults(job, goes_on_from), defaulted)


def _with_update_rates(job: Job, earlier: Job) -> Job:
    """An update goes on at the earlier run's rates, unless it changes what they were made for.
    The optimizer's state goes on too, so those rates need no second warm-up."""
    changes = set(differing_keys(job, earlier)).intersection(DECIDING_KEYS) - {"train.epochs"}
    if job.retrieval:
        rates = update_rates(earlier)
        return changed(job, {name: rates[name] for name in open_rates(job) if name in rates})
    if earlier.train.decay == "cycles":  # its tables' rate suits any batch size
        job = _with_values_of(earlier, job, set(open_rates(job)) & {"tables.lr", "train.decay"})
    if changes and (is_large(job) or is_large(earlier)):
        return with_large_batch_defaults(job, earlier)
    kept = [name for name in open_rates(job) if name != "train.warmup_steps"]
    return _with_values_of(earlier, job, kept)


def _for_trials(job: Job, left_out: Collection[str], first_trial: RunMetadata | None) -> Job:
    """All trials share the default rates, unless the search draws what those follow from."""
    assert job.tune
    drawn = job.tune.space
    if first_trial and is_large(job):  # the trial got them from the search, as if they were given
        job = _with_values_of(first_trial.job, job, left_out)
    if not any(name in drawn for name in DECIDING_KEYS):
        return job
    undrawn = [name for name in left_out if name not in drawn]
    return check_job(without_rates(tree_of(job), undrawn), "the job")


def _with_values_of(other: Job, job: Job, names: Collection[str]) -> Job:
    keys = keys_of(other)
    return changed(job, {name: keys[name].value for name in names})


def without_rates(tree: Tree, names: Collection[str]) -> Tree:
    """Leaves out those of `RATE_KEYS` that are among `names`, so that they can be settled anew."""
    for name in RATE_KEYS:
        section, key = name.split(".")
        if name in names and section in tree:
            kept = {other: value for other, value in tree[section].items() if other != key}
            tree = tree | {section: kept}
    return tree


def inherited_rules(legacy: Collection[str]) -> list[str]:
    return [rule for rule in legacy if rule in _KEPT_WITH_THE_WEIGHTS]


def _origin_of(checkpoint: Checkpoint) -> RunMetadata:
    return checkpoint.origin


def _starting_from(job: Job, source: RunMetadata, defaulted: Collection[str]) -> Job:
    """A warm start inherits the other run's model and encoder, and `init_from` only its encoder."""
    encoder = Affects.ENCODING | Affects.VOCABULARY
    if job.train.warm_start:
        job = _inheriting(job, source, encoder | Affects.MODEL)
        # A dropout layer shifts the names of the weights after it.
        earlier = keys_of(source.job)
        dropouts = [name for name in defaulted if name.endswith(".dropout") and name in earlier]
        job = changed(job, {name: earlier[name].value for name in dropouts})
    else:
        job = _inheriting(job, source, encoder)
    if "legacy" in defaulted:
        job = changed(job, {"legacy": inherited_rules(source.job.legacy)})
    return job


def _inheriting(job: Job, origin: RunMetadata, among: Affects) -> Job:
    """A key that `origin` gave and `job` doesn't is a change, which is refused later."""
    earlier = keys_of(origin.job)
    defaulted = set(origin.defaulted)
    neither_names_a_head = "name" not in job.model.model_fields_set and "model.name" in defaulted
    # The head comes first, as it decides which other keys there are.
    if neither_names_a_head and Affects.MODEL in among:
        job = changed(job, {"model.name": origin.job.model.name})
    inherited = {
        key.path: earlier[name].value
        for name, key in keys_of(job, among).items()
        if not key.given and name in defaulted and name in earlier
    }
    return changed(job, inherited)

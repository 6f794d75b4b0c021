"""Settles the keys that a job leaves out, so that no later default can change a stored run."""

from collections.abc import Collection
from typing import NamedTuple

from ctrdist.base.console import discard
from ctrdist.checkpoint.load import first_good, use_outcome
from ctrdist.checkpoint.stored import Checkpoint, RunMetadata, committed
from ctrdist.config.job import Job
from ctrdist.config.keys import keys_of
from ctrdist.config.load import changed
from ctrdist.config.section import Affects
from ctrdist.suggest.sizing import with_sized_defaults

_KEPT_WITH_THE_WEIGHTS = ("spelling", "label_units")
"""The `legacy` rules that a model's weights rest on. The others end with the run that had them."""


class Settled(NamedTuple):
    job: Job
    defaulted: list[str]
    """The keys that the job left out when its run began."""


def settled(job: Job, run_dir: str | None = None) -> Settled:
    """A key that is left out keeps the value that the run in `run_dir` began with. In a new run
    it has that of the model that the run starts from, or else today's default."""
    begun = first_good(committed(run_dir or job.run_dir), _origin_of, discard)
    if begun:
        job = _inheriting(job, begun, Affects.ANYTHING & ~Affects.FILES)
        return Settled(with_sized_defaults(job), begun.defaulted)
    defaulted = [name for name, key in keys_of(job).items() if not key.given]
    other_run = job.train.warm_start or job.model.init_from
    if other_run:
        job = _starting_from(job, use_outcome(other_run, _origin_of, discard), defaulted)
    return Settled(with_sized_defaults(job), defaulted)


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

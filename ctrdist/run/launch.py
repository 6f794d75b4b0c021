"""What is settled before any worker starts: the data, and whether the job fits its run."""

from collections.abc import Callable
from dataclasses import dataclass

from ctrdist import storage
from ctrdist.checkpoint import start
from ctrdist.checkpoint.load import Tell, first_good, use_outcome
from ctrdist.checkpoint.stored import Origin, committed
from ctrdist.config.job import Job
from ctrdist.config.load import job_text
from ctrdist.data.batch import Reading
from ctrdist.data.encoder import Layout, layout_of
from ctrdist.data.order import Order
from ctrdist.data.prepare import Preparation
from ctrdist.data.shards import Prepared
from ctrdist.errors import JobError
from ctrdist.model.network import Network


@dataclass(frozen=True)
class Launch:
    """All that a worker is told."""

    origin: Origin
    prepared: Prepared
    layout: Layout
    finished: bool = False

    @property
    def job(self) -> Job:
        return self.origin.job

    def order(self, split: str, max_rows: int | None = None) -> Order:
        return _order(self.job, self.prepared, split, max_rows)

    def reading(self, split: str, order: Order, rank: int, world: int, steps: range) -> Reading:
        shards = tuple(self.prepared.splits[split].shards)
        return Reading(shards, self.layout, order, rank, world, steps)


def preparation_for(job: Job, tell: Tell) -> Preparation:
    """A warm start keeps the earlier run's encoder, of which its own checkpoints have a copy."""
    if not job.train.warm_start:
        return Preparation(job)
    encoder = first_good(committed(job.run_dir), lambda own: own.encoder(job), tell)
    if not encoder:
        use_outcome(job.train.warm_start, lambda source: start.check_warm_start(job, source), tell)
        encoder = use_outcome(job.train.warm_start, lambda source: source.encoder(job), _quiet)
    return Preparation(job, encoder)


def check_model(job: Job) -> None:
    """Builds the head once here, so that its faults show before the data is read."""
    Network(job, layout_of(job))
    if job.validation.patience and "valid" not in job.data.splits:
        raise JobError("validation.patience needs data.valid, or data.split.valid")


def settle(job: Job, prepare: Callable[[Preparation], Prepared], tell: Tell) -> Launch:
    check_model(job)
    earlier = first_good(committed(job.run_dir), lambda checkpoint: checkpoint, _quiet)
    if earlier:
        start.check_same_job(job, earlier)
    prepared = prepare(preparation_for(job, tell))
    encoder = prepared.encoder(job)
    origin = Origin(
        job=job,
        data=prepared.fingerprint,
        encoder=encoder.fingerprint,
        epoch_steps=_order(job, prepared, "train").steps,
        widths=Network(job, encoder.layout).widths,
    )
    if earlier:
        start.check_same_data(origin, earlier)
    elif job.model.init_from:
        use_outcome(job.model.init_from, lambda fm: start.check_init_from(origin, fm), _quiet)
    result = storage.read_json(f"{job.run_dir}/result.json")
    if earlier and earlier.progress.finished(job, origin.epoch_steps) and result:
        return Launch(origin, prepared, encoder.layout, finished=True)
    storage.remove(f"{job.run_dir}/result.json")
    storage.write(f"{job.run_dir}/job.yaml", job_text(job).encode())
    return Launch(origin, prepared, encoder.layout)


def _order(job: Job, prepared: Prepared, split: str, max_rows: int | None = None) -> Order:
    """Held-out rows are shuffled only to be capped, and then the same way in every run."""
    rows, train = tuple(prepared.splits[split].shards.values()), job.train
    if split == "train":
        return Order(rows, train.batch_size, train.seed, train.shuffle, train.shuffle_rows)
    capped = max_rows is not None and max_rows < sum(rows)
    return Order(rows, max(train.batch_size, 4096), 0, capped, train.shuffle_rows, max_rows)


def _quiet(text: str) -> None:
    """For what the workers will tell the user anyway."""

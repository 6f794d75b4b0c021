"""Before any worker starts: prepares the data, and checks the job against earlier checkpoints."""

from collections.abc import Callable

from ctrdist import storage
from ctrdist.base.console import Logger, discard
from ctrdist.checkpoint.load import first_good, use_outcome
from ctrdist.checkpoint.stored import RunMetadata, committed
from ctrdist.config.job import Job
from ctrdist.daily import chain, handover
from ctrdist.daily.source import earlier_of, run_of, source_of, start_again_if_mended
from ctrdist.errors import JobError
from ctrdist.features.layout import layout_of
from ctrdist.launch import folder
from ctrdist.model.network import Network
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.shards import Prepared
from ctrdist.resume import compatibility, inputs
from ctrdist.resume.same_rows import same_rows
from ctrdist.resume.settings import settled
from ctrdist.train.spec import RunSpec, training_order

_MANY_UNSEEN = 0.1


def preparation_for(job: Job, log: Logger) -> Preparation:
    """A warm start reuses the earlier run's encoder. On a resume the run's own copy is used."""
    listed = inputs.recorded(job.run_dir) if job.checkpoint.same_files else None
    if job.train.update_from:
        return Preparation(job, listed=listed, earlier=earlier_of(job, log))
    if not job.train.warm_start:
        return Preparation(job, listed=listed)
    encoder = first_good(committed(job.run_dir), lambda own: own.encoder(job), log)
    if not encoder:
        use_outcome(
            job.train.warm_start, lambda source: compatibility.check_warm_start(job, source), log
        )
        encoder = use_outcome(job.train.warm_start, lambda source: source.encoder(job), discard)
    return Preparation(job, encoder, listed)


def check_model(job: Job) -> None:
    """Builds the head once here, so that its errors show before the data is read."""
    Network(job, layout_of(job))


def resolve_run(job: Job, prepare: Callable[[Preparation], Prepared], log: Logger) -> RunSpec:
    check_model(job)
    folder.check_folder(job.run_dir)
    if job.train.update_from:
        start_again_if_mended(job, log)
    job, defaulted = settled(job)
    if job.validation.patience and "valid" not in job.data.splits:
        raise JobError("validation.patience needs data.valid, or data.split.valid")
    earlier = first_good(committed(job.run_dir), lambda checkpoint: checkpoint, discard)
    if earlier:
        compatibility.check_same_job(job, earlier)
    preparation = preparation_for(job, log)
    if earlier and not preparation.existing():
        inputs.check_same_files(job, preparation.files)
    prepared = prepare(preparation)
    encoder = prepared.encoder(job)
    origin = RunMetadata(
        job=job,
        defaulted=defaulted,
        data=prepared.fingerprint,
        training_data=prepared.training_fingerprint,
        encoder=encoder.fingerprint,
        epoch_steps=training_order(job, prepared).steps,
        widths=Network(job, encoder.layout).widths,
        shares=prepared.shares,
    )
    if earlier and not same_rows(origin, earlier.origin, prepared, log):
        raise compatibility.other_rows(job, earlier, inputs.changed_files(job, preparation.files))
    if not earlier and job.model.init_from:
        use_outcome(
            job.model.init_from, lambda fm: compatibility.check_init_from(origin, fm), discard
        )
    result = storage.read_json(job.folder.result)
    # If `data.test` has changed, a finished run still has to score the new test rows.
    scored = result and result.get("data_fingerprint", origin.data) == origin.data
    if earlier and earlier.progress.finished(job, origin.epoch_steps) and scored:
        return RunSpec(origin, prepared, prepared.layout(job), finished=True)
    storage.remove(job.folder.result)
    if not earlier:
        storage.remove(job.folder.failure)
    folder.write_job(job)
    inputs.record(job, preparation.files)
    if not earlier:
        parent = job.train.update_from and run_of(source_of(job.train.update_from))
        handover.keep(job, prepared, handover.read_handover(parent) if parent else None)
    if job.train.warm_start:
        _warn_of_unseen(prepared, log)
    update = chain.begin(preparation, prepared, bool(earlier), log) if preparation.earlier else None
    return RunSpec(origin, prepared, prepared.layout(job), update=update)


def _warn_of_unseen(prepared: Prepared, log: Logger) -> None:
    for field, shares in prepared.training_shares.items():
        if (shares.unseen or 0) > _MANY_UNSEEN:
            log(
                f"Warning: {shares.unseen:.0%} of the values of {field!r} are unseen (out of "
                "vocabulary), and train one shared row. `ctrdist update` gives them their own."
            )

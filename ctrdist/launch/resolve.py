"""Before any worker starts: prepares the data, and checks the job against earlier checkpoints."""

from collections.abc import Callable

from ctrdist import storage
from ctrdist.base.console import Logger, discard
from ctrdist.checkpoint.load import first_good, use_outcome
from ctrdist.checkpoint.stored import Checkpoint, RunMetadata, committed
from ctrdist.config.job import Job
from ctrdist.config.keys import keys_of
from ctrdist.daily import chain, handover
from ctrdist.daily.source import earlier_of, folder_of, source_of, start_again_if_mended
from ctrdist.errors import JobError
from ctrdist.features.layout import layout_of
from ctrdist.launch import folder
from ctrdist.model.towers import network_of
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.shards import Prepared
from ctrdist.resume import compatibility, inputs
from ctrdist.resume.same_rows import same_rows
from ctrdist.resume.settings import settled
from ctrdist.suggest import large_batches
from ctrdist.suggest.leaks import history_leaks
from ctrdist.train.spec import RunSpec, training_order

_MANY_UNSEEN = 0.1


def preparation_for(job: Job, log: Logger) -> Preparation:
    """A warm start reuses the earlier run's encoder. On a resume the run's own copy is used."""
    listed = inputs.recorded(job.run_dir) if job.checkpoint.same_files else None
    if job.train.update_from:
        return Preparation(job, listed=listed, earlier=earlier_of(job, log))
    if not job.train.warm_start:
        return Preparation(job, listed=listed)
    encoder = first_good(committed(job.run_dir), lambda checkpoint: checkpoint.encoder(job), log)
    if not encoder:
        use_outcome(
            job.train.warm_start, lambda source: compatibility.check_warm_start(job, source), log
        )
        encoder = use_outcome(job.train.warm_start, lambda source: source.encoder(job), discard)
    return Preparation(job, encoder, listed)


def check_model(job: Job) -> None:
    """Builds the head once here, so that its errors show before the data is read."""
    network_of(job, layout_of(job))


def resolve_run(job: Job, prepare: Callable[[Preparation], Prepared], log: Logger) -> RunSpec:
    check_model(job)
    folder.check_folder(job.run_dir)
    if job.train.update_from:
        start_again_if_mended(job, log)
    job, defaulted = settled(job)
    if job.validation.patience and "valid" not in job.data.splits:
        raise JobError("validation.patience needs data.valid, or data.split.valid")
    resumed = first_good(committed(job.run_dir), lambda checkpoint: checkpoint, discard)
    if resumed:
        compatibility.check_same_job(job, resumed)
    preparation = preparation_for(job, log)
    if resumed and not preparation.existing():
        inputs.check_same_files(job, preparation.inputs)
    if not resumed:
        for warning in history_leaks(job):
            log(f"Warning: {warning}")
        _tell_rates(job, defaulted, log)
    prepared = prepare(preparation)
    encoder = prepared.encoder(job)
    origin = RunMetadata(
        job=job,
        defaulted=defaulted,
        data=prepared.fingerprint,
        training_data=prepared.training_fingerprint,
        encoder=encoder.fingerprint,
        epoch_steps=training_order(job, prepared).steps,
        widths=network_of(job, encoder.layout).widths,
        shares=prepared.shares,
    )
    if resumed and not same_rows(origin, resumed.origin, prepared, log):
        raise compatibility.other_rows(job, resumed, inputs.changed_files(job, preparation.inputs))
    if not resumed and job.model.init_from:
        use_outcome(
            job.model.init_from,
            lambda source: compatibility.check_init_from(origin, source),
            discard,
        )
    if resumed and _is_finished(origin, resumed):
        return RunSpec(origin, prepared, prepared.layout(job), finished=True)
    storage.remove(job.folder.result)
    if not resumed:
        storage.remove(job.folder.failure)
    folder.write_job(job)
    inputs.record(job, preparation.inputs)
    if not resumed:
        handover.keep(job, prepared, _earlier_handover(job))
    if job.train.warm_start:
        _warn_of_unseen(prepared, log)
    update = None
    if preparation.earlier:
        update = chain.begin(preparation, prepared, resumed is not None, log)
    return RunSpec(origin, prepared, prepared.layout(job), update=update)


def _is_finished(origin: RunMetadata, newest: Checkpoint) -> bool:
    """If `data.test` has changed, a run that has ended still has to score the new test rows."""
    result = origin.job.folder.read_result()
    if not result or result.get("data_fingerprint", origin.data) != origin.data:
        return False
    return newest.progress.finished(origin.job, origin.epoch_steps)


def _tell_rates(job: Job, defaulted: list[str], log: Logger) -> None:
    keys = keys_of(job)
    rates = [f"{name}={keys[name].value}" for name in large_batches.RATE_KEYS if name in defaulted]
    if rates and large_batches.is_large(job) and not job.retrieval:
        log(f"The defaults for {job.train.batch_size:,} rows a step: {', '.join(rates)}.")


def _earlier_handover(job: Job) -> handover.Handover | None:
    if not job.train.update_from:
        return None
    return handover.read_handover(folder_of(source_of(job.train.update_from)).uri)


def _warn_of_unseen(prepared: Prepared, log: Logger) -> None:
    for field, shares in prepared.training_shares.items():
        if (shares.unseen or 0) > _MANY_UNSEEN:
            log(
                f"Warning: {shares.unseen:.0%} of the values of {field!r} are unseen (out of "
                "vocabulary), and train one shared row. `ctrdist update` gives them their own."
            )

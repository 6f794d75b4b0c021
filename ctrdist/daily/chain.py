"""Begins an update's record in the chain, with all that is known before a model sees its rows."""

from collections.abc import Mapping, Sequence

from ctrdist.base.console import Logger
from ctrdist.checkpoint.stored import Checkpoint
from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.daily import file_hashes, observing
from ctrdist.daily.handover import Handover, read_handover
from ctrdist.daily.limits import REMEMBERED_DAYS
from ctrdist.daily.source import folder_of, source_of
from ctrdist.errors import JobError
from ctrdist.features.vocabulary import Vocabulary, tables_in
from ctrdist.metrics.reports import by_task
from ctrdist.prepare.manifest import PreparedManifest
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.shards import BEFORE, Prepared
from ctrdist.resume import inputs
from ctrdist.stored.chain import Observations, RunRecord, VocabularyChange, read_chain, write_chain
from ctrdist.train.spec import Update


def begin(preparation: Preparation, prepared: Prepared, resumed: bool, log: Logger) -> Update:
    """Adds this run to its record of the chain, unless it is `resumed`."""
    job = preparation.job
    assert preparation.earlier
    source = source_of(str(job.train.update_from))
    fitted = prepared.encoder(job).fitted
    fresh_rows = {}
    ids = {}
    for table in sorted(tables_in(fitted)):
        old = Vocabulary.of(preparation.earlier.encoder.fitted, table)
        new = Vocabulary.of(fitted, table)
        fresh_rows[table] = new.rows_gained_since(old)
        gained = len(fresh_rows[table])
        lost = len(old.keys) + gained - len(new.keys)
        ids[table] = VocabularyChange(gained=gained, lost=lost, held=len(new.keys), rows=new.size)
    if not resumed:
        _add_record(preparation, prepared.manifest(), source, ids, log)
    old_job = source.origin.job
    added = [name for name in job.features if name not in old_job.features]
    drops_a_feature = bool(_dropped_features(job) - _dropped_features(old_job))
    return Update(source.uri, fresh_rows, added, drops_a_feature)


def _dropped_features(job: Job) -> set[str]:
    return {name for name, feature in job.features.items() if feature.dropped}


def _add_record(
    preparation: Preparation,
    manifest: PreparedManifest,
    source: Checkpoint,
    ids: dict[str, VocabularyChange],
    log: Logger,
) -> None:
    job = preparation.job
    earlier_run = folder_of(source).uri
    handover = read_handover(earlier_run)
    chain = read_chain(earlier_run) or [_first_record(source, handover)]
    if not handover:
        chain[-1].observations = _observations_without_a_profile(source)
    record = RunRecord(
        run=job.run_dir,
        parent=source.identity,
        rows=manifest.splits[BEFORE].rows,
        ids=ids,
        files=file_hashes.of_new_files(preparation.files["train"], chain, log),
    )
    if "train" in manifest.profiles:
        _check_held_out(manifest.profiles, handover, log)
        record.checksum = manifest.profiles["train"].checksum
        record.observations = _observations_of_rows(job, source.origin.job, handover, manifest)
    write_chain(job.run_dir, [*_shortened(chain), record])


def _shortened(chain: Sequence[RunRecord]) -> list[RunRecord]:
    """Without what no check reads again."""
    old = [record.without("baseline", "observations") for record in chain[:-REMEMBERED_DAYS]]
    recent = [record.without("baseline") for record in chain[-REMEMBERED_DAYS:]]
    return old + recent


def _observations_of_rows(
    job: Job, old_job: Job, handover: Handover | None, manifest: PreparedManifest
) -> Observations:
    """Those that need no model."""
    today = manifest.profiles["train"]
    watched = _watched_fields(job, old_job)
    shares = manifest.shares_in(BEFORE)
    observations = observing.of_labels(job, today) | observing.of_size(today)
    observations |= observing.of_repeats(today, handover.own if handover else None)
    observations |= observing.of_shares({name: shares[name] for name in shares if name in watched})
    if handover:
        last_update = handover.own if old_job.train.update_from else None
        observations |= observing.of_novelty(today, handover.chain, last_update)
        task = job.all_tasks[0]
        if task.objective.is_binary and task.label == old_job.all_tasks[0].label:
            observations |= observing.of_slices(today, handover.own)
    return observations


def _watched_fields(job: Job, old_job: Job) -> set[str]:
    """Those that the earlier model scores with, and that this update does not drop. Built
    histories are left out, as they fill up from day to day."""
    scored_with = {
        field.name
        for field in fields_of(old_job.features)
        if not field.feature.dropped and not field.feature.train_only and not field.built
    }
    return scored_with - {field.name for field in fields_of(job.features) if field.feature.dropped}


def _check_held_out(
    profiles: Mapping[str, Profile], handover: Handover | None, log: Logger
) -> None:
    trained = profiles["train"].sample
    if handover:
        trained = trained.merged(handover.chain.sample)
    if "valid" in profiles and profiles["valid"].sample.is_among(trained):
        raise JobError(
            "data.valid has rows that the chain trains on, so it can't tell whether the new model "
            "is better; leave it out, and the update holds out some of its new rows"
        )
    if "test" in profiles and profiles["test"].sample.is_among(trained):
        log("Warning: data.test has rows that the chain trains on, so its metrics are too good.")


def _first_record(source: Checkpoint, handover: Handover | None) -> RunRecord:
    """A first run is observed on its own rows, and its model on its validation rows."""
    folder = folder_of(source)
    job = source.origin.job
    files = inputs.recorded(folder.uri).get("train", ())
    record = RunRecord(run=folder.uri, files=list(map(file_hashes.of_listing, files)))
    if not handover:
        return record
    observations = observing.of_labels(job, handover.own) | observing.of_repeats(handover.own, None)
    observations |= observing.of_shares(handover.shares)
    result = folder.read_result()
    if result.get("valid"):
        observations |= observing.of_model(job, handover.own, result["valid"])
    elif result.get("training_sample"):
        reports = zip(job.all_tasks, by_task(result["training_sample"]), strict=True)
        record.training_auc = {
            task.label: report["auc"] for task, report in reports if report.get("auc")
        }
    record.checksum = handover.own.checksum
    record.observations = observations
    return record


def _observations_without_a_profile(source: Checkpoint) -> Observations:
    result = folder_of(source).read_result()
    observations = observing.of_shares(source.origin.shares)
    metrics = result.get("before") or result.get("valid")
    if metrics:
        return observations | observing.of_metrics_alone(source.origin.job, metrics)
    # These shares are of training rows, which say nothing of how many new ids are usual.
    return {topic: observations[topic] for topic in observations if topic.measure != "unseen"}

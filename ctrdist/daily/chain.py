"""`updates.json`: a record of each run of a chain, which an update begins and its workers end."""

import hashlib
from collections.abc import Sequence

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.base.threads import REQUESTS, ahead
from ctrdist.checkpoint.stored import Checkpoint
from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.daily import observing
from ctrdist.daily.findings import Record
from ctrdist.daily.handover import Handover, read_handover
from ctrdist.daily.limits import REMEMBERED_DAYS
from ctrdist.daily.measures import Observations
from ctrdist.daily.source import run_of, source_of
from ctrdist.errors import JobError
from ctrdist.features.vocabulary import Vocabulary, tables_in
from ctrdist.metrics.reports import by_task
from ctrdist.prepare.preparation import Preparation
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.shards import BEFORE, Prepared, shares_in
from ctrdist.resume import inputs
from ctrdist.stored.formats import CHAIN, read_object
from ctrdist.stored.history import read_updates
from ctrdist.stored.run_folder import RunFolder
from ctrdist.train.spec import Update

_SAMPLED_BYTES = 2**16


def begin(preparation: Preparation, prepared: Prepared, resumed: bool, log: Logger) -> Update:
    """Adds this run to its record of the chain, unless it is `resumed`."""
    job, earlier = preparation.job, preparation.earlier
    assert earlier
    source, fitted = source_of(str(job.train.update_from)), prepared.encoder(job).fitted
    fresh, ids = {}, {}
    for table in sorted(tables_in(fitted)):
        old, new = (Vocabulary.of(own, table) for own in (earlier.encoder.fitted, fitted))
        fresh[table] = rows = new.rows_gained_since(old)
        lost = len(old.keys) + len(rows) - len(new.keys)
        ids[table] = {"gained": len(rows), "lost": lost, "held": len(new.keys), "rows": new.size}
    if not resumed:
        handover = read_handover(run_of(source))
        chain = read_updates(run_of(source)) or [_first_record(source, handover)]
        if not handover:
            chain[-1]["observations"] = _observations_without_a_profile(source)
        record = {
            "run": job.run_dir,
            "parent": source.identity,
            "rows": prepared.splits[BEFORE].rows,
            "ids": ids,
            "files": _marks_of_new(preparation.files["train"], chain, log),
        }
        record |= _of_the_rows(job, source.origin.job, handover, prepared, log)
        _write(job.run_dir, [*_shortened(chain), record])
    dropped = {name for name, feature in job.features.items() if feature.dropped}
    known = {name for name, feature in source.origin.job.features.items() if feature.dropped}
    added = [name for name in job.features if name not in source.origin.job.features]
    return Update(source.uri, fresh, added, bool(dropped - known))


def amend(run_dir: str, changes: Record) -> None:
    """Changes the run's own record."""
    *earlier, own = read_updates(run_dir)
    _write(run_dir, [*earlier, own | changes])


def _write(run_dir: str, chain: list[Record]) -> None:
    CHAIN.write(RunFolder(run_dir).updates, {"runs": chain})


def _shortened(chain: Sequence[Record]) -> list[Record]:
    """Without what no check reads again."""
    records = []
    for age, record in enumerate(reversed(chain)):
        unused = ("baseline",) if age < REMEMBERED_DAYS else ("baseline", "observations")
        records.append({key: value for key, value in record.items() if key not in unused})
    return records[::-1]


def _of_the_rows(
    job: Job, old: Job, handover: Handover | None, prepared: Prepared, log: Logger
) -> Record:
    """The observations that need no model."""
    manifest = prepared.manifest()
    if "train" not in manifest["profiles"]:
        return {}
    profiles = {name: Profile.from_stored(own) for name, own in manifest["profiles"].items()}
    today = profiles["train"]
    _check_held_out(profiles, handover, log)
    # The earlier model knows no value of a field that this update adds.
    known = {
        f.name for f in fields_of(old.features) if not (f.feature.dropped or f.feature.train_only)
    }
    known -= {field.name for field in fields_of(job.features) if field.feature.dropped}
    shares = {name: own for name, own in shares_in(manifest, BEFORE).items() if name in known}
    observations = observing.of_labels(job, today) | observing.of_size(today)
    observations |= observing.of_repeats(today, handover.own if handover else None)
    observations |= observing.of_shares(shares)
    if handover:
        last_update = handover.own if old.train.update_from else None
        observations |= observing.of_novelty(today, handover.chain, last_update)
        if job.all_tasks[0].binary and job.all_tasks[0].label == old.all_tasks[0].label:
            observations |= observing.of_slices(today, handover.own)
    return {"checksum": today.checksum, "observations": observations}


def _check_held_out(profiles: dict[str, Profile], handover: Handover | None, log: Logger) -> None:
    trained = profiles["train"].sample
    trained = trained.merged(handover.chain.sample) if handover else trained
    if "valid" in profiles and profiles["valid"].sample.is_among(trained):
        raise JobError(
            "data.valid has rows that the chain trains on, so it can't tell whether the new model "
            "is better; leave it out, and the update holds out some of its new rows"
        )
    if "test" in profiles and profiles["test"].sample.is_among(trained):
        log("Warning: data.test has rows that the chain trains on, so its metrics are too good.")


def _first_record(source: Checkpoint, handover: Handover | None) -> Record:
    """A first run is observed on its own rows, and its model on its validation rows."""
    run, job = run_of(source), source.origin.job
    files = inputs.recorded(run).get("train", ())
    record: Record = {"run": run, "files": [_digest(repr(file).encode()) for file in files]}
    if not handover:
        return record
    observations = observing.of_labels(job, handover.own) | observing.of_repeats(handover.own, None)
    observations |= observing.of_shares(handover.shares)
    result = read_object(RunFolder(run).result) or {}
    if result.get("valid"):
        observations |= observing.of_model(job, handover.own, result["valid"])
    elif sample := result.get("training_sample"):
        aucs = zip(job.all_tasks, (own.get("auc") for own in by_task(sample)), strict=True)
        record["training_auc"] = {objective.label: auc for objective, auc in aucs if auc}
    return record | {"checksum": handover.own.checksum, "observations": observations}


def _observations_without_a_profile(source: Checkpoint) -> Observations:
    result = read_object(f"{run_of(source)}/result.json") or {}
    observations = observing.of_shares(source.origin.shares)
    if metrics := result.get("before") or result.get("valid"):
        observations |= observing.of_metrics_alone(source.origin.job, metrics)
    # Shares of training rows say nothing of how many new ids are usual.
    return {name: own for name, own in observations.items() if metrics or "unseen/" not in name}


def _marks_of_new(files: Sequence[storage.File], chain: Sequence[Record], log: Logger) -> list[str]:
    """Also warns of each file that the chain has had, which may be too few rows to stop a day."""
    marks = list(ahead(_marks, files, REQUESTS))
    for record in chain:
        known = set(record["files"])
        if again := [file for file, own in zip(files, marks, strict=True) if known & own]:
            log(f"Warning: {record['run']} has already trained on {inputs.named(again)}.")
    return sorted(set().union(*marks))


def _marks(file: storage.File) -> set[str]:
    """One mark from its name, size and time, and one from its two ends, which finds copies."""
    with storage.Source(file.uri) as source:
        starts = 0, max(file.size - _SAMPLED_BYTES, 0)
        ends = b"".join(source.read_at(_SAMPLED_BYTES, start) for start in starts)
    return {_digest(repr(file).encode()), _digest(b"%d " % file.size + ends)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]

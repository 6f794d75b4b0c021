"""`ctrdist update`: its job, what it takes from the run before it, and the record of the chain."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrdist import storage
from ctrdist.analysis.history import read_updates
from ctrdist.checkpoint.load import use_outcome
from ctrdist.checkpoint.stored import Checkpoint
from ctrdist.config.job import Job
from ctrdist.config.load import check_job, merge, overridden, resolved_tree
from ctrdist.console import Logger, discard
from ctrdist.dataset import growth
from ctrdist.dataset.prepare import Preparation
from ctrdist.dataset.shards import BEFORE, Prepared
from ctrdist.errors import JobError
from ctrdist.features.vocabulary import Vocabulary, tables_in
from ctrdist.run import compatibility, inputs
from ctrdist.run.settings import inherited_rules
from ctrdist.stored.formats import CHAIN
from ctrdist.threads import REQUESTS, ahead

_SAMPLED_BYTES = 2**16


@dataclass(frozen=True)
class Update:
    """What the workers of an update need."""

    checkpoint: str
    fresh_rows: dict[str, np.ndarray]
    """For each table with a vocabulary, the sorted rows that new ids get."""


def update_job(run: str, data: Sequence[str], new_run: str, overrides: Iterable[str]) -> Job:
    """The job of `run`, on other rows. Features that the overrides bring are marked as `added`."""
    old = source_of(run).origin.job
    changes: dict[str, Any] = {
        "run_dir": new_run,
        "data": {"train": list(data)},
        "model": {"init_from": None},
        "train": {"update_from": run, "warm_start": None},
        "tune": None,
        "legacy": inherited_rules(old.legacy),
    }
    if old.data.prepared_dir and any(_within(old.data.prepared_dir, r) for r in (old.run_dir, run)):
        changes["data"]["prepared_dir"] = None
    tree = merge(resolved_tree(old), changes)
    if old.data.split.column:  # its dates lie before all the new rows
        tree["data"]["split"] = {"seed": old.data.split.seed}
        tree = tree if old.data.valid else merge(tree, {"validation": {"patience": None}})
    tree = overridden(tree, overrides)
    for name, feature in tree["features"].items() if isinstance(tree["features"], dict) else ():
        if name not in old.features and isinstance(feature, dict):
            feature["added"] = True
    return check_job(tree, f"the job of {run}")


def source_of(run: str) -> Checkpoint:
    source = use_outcome(run, lambda checkpoint: checkpoint, discard)
    if source.uri != run and not storage.exists(f"{run}/result.json"):
        raise JobError(
            f"{run} is not finished, so an update would lack some of its rows. Resume it first, "
            f"or to go on from where it stopped, name {source.uri}"
        )
    return source


def check_places(job: Job) -> None:
    run = job.train.update_from and _run_of(source_of(job.train.update_from))
    for key, place in (("run_dir", job.run_dir), ("data.prepared_dir", job.data.prepared_dir)):
        if run and place and _within(place, run):
            raise JobError(f"{key}: an update never changes {run}; name a folder outside it")


def earlier_of(job: Job, log: Logger) -> growth.Earlier:
    """Checks that the job can go on from `train.update_from`, and reads that run's encoder."""
    source = source_of(str(job.train.update_from))
    run, old = _run_of(source), source.origin.job
    compatibility.check_update(job, source)
    rare = growth.load_rare(run)
    if rare is None and any(feature.min_count > 1 for feature in old.features.values()):
        log(f"Warning: {run} has no counts of its rare ids, so their counts start again from 0.")
    return growth.Earlier(source.encoder(old), rare or ())


def keep_counts(job: Job, prepared: Prepared) -> None:
    """Copies the rare ids' counts to the run folder, as its prepared data may be deleted."""
    if rare := growth.load_rare(prepared.base):
        storage.copy(f"{prepared.base}/counts", f"{job.run_dir}/counts")
    if rare is not None:
        growth.save_rare(job.run_dir, rare)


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
        chain = read_updates(_run_of(source)) or [_first_record(source)]
        files = preparation.files["train"]
        marks = list(ahead(_marks, files, REQUESTS))
        for record in chain:
            known = set(record["files"])
            if again := [file for file, own in zip(files, marks, strict=True) if known & own]:
                log(f"Warning: {record['run']} has already trained on {inputs.named(again)}.")
        record = {"run": job.run_dir, "rows": prepared.splits[BEFORE].rows, "ids": ids}
        _write(job.run_dir, [*chain, record | {"files": sorted(set().union(*marks))}])
    return Update(source.uri, fresh)


def record_before(run_dir: str, metrics: dict[str, Any]) -> None:
    *earlier, own = read_updates(run_dir)
    _write(run_dir, [*earlier, own | {"before": metrics}])


def _write(run_dir: str, chain: list[dict[str, Any]]) -> None:
    CHAIN.write(f"{run_dir}/updates.json", {"runs": chain})


def _first_record(source: Checkpoint) -> dict[str, Any]:
    files = inputs.recorded(run := _run_of(source)).get("train", ())
    return {"run": run, "files": [_digest(repr(file).encode()) for file in files]}


def _marks(file: storage.File) -> set[str]:
    """One mark from its name, size and time, and one from its two ends, which finds copies."""
    with storage.Source(file.uri) as source:
        starts = 0, max(file.size - _SAMPLED_BYTES, 0)
        ends = b"".join(source.read_at(_SAMPLED_BYTES, start) for start in starts)
    return {_digest(repr(file).encode()), _digest(b"%d " % file.size + ends)}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _run_of(checkpoint: Checkpoint) -> str:
    """Where its run is now. For a checkpoint that was copied out of its run, its own folder."""
    run, folder = os.path.split(os.path.dirname(checkpoint.uri))
    return run if folder == "checkpoints" else checkpoint.uri


def _within(place: str, folder: str) -> bool:
    return f"{storage.real(place)}/".startswith(f"{storage.real(folder)}/")

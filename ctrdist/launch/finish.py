"""The end of a run: goes back to its best checkpoint, evaluates and checks it, and reports."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import safetensors.torch

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.load import first_good
from ctrdist.checkpoint.progress import Progress
from ctrdist.launch.gate import check_new_model
from ctrdist.launch.start import restore
from ctrdist.metrics.reports import Report
from ctrdist.stored.chain import read_chain
from ctrdist.train.baseline import measure_baseline, typical_users
from ctrdist.train.evidence import Evidence, evaluate, evidence_on
from ctrdist.train.health import CHECKED_ROWS, Health
from ctrdist.train.metrics_log import MetricsLog
from ctrdist.train.monitor import Work
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

_HELD_OUT = ("valid", "test")


def finish(
    spec: RunSpec,
    trainer: Trainer,
    progress: Progress,
    work: Work,
    metrics_log: MetricsLog | None,
    log: Logger,
) -> None:
    """Every rank calls this. The one with the `metrics_log` writes `result.json`."""
    health = Health(spec, trainer)
    health.check_skipped_rows(progress)
    totals = trainer.totals.read()  # before the best checkpoint replaces them
    checkpoint = _restore_best(trainer, progress, log)

    evidence: dict[str, Evidence] = {}
    for split in _HELD_OUT:
        if split in spec.prepared.splits:
            evidence[split] = evidence_on(spec, trainer, split)
            health.check_scores(progress, evidence[split].metrics, split)
    training_sample = evaluate(spec, trainer, "train", CHECKED_ROWS).report()
    health.check_scores(progress, training_sample, "train")
    if "valid" in evidence:
        if spec.update:
            check_new_model(spec, evidence["valid"], log)
        _warn_of_a_high_loss(evidence["valid"].metrics, log)
    write_typical_rows = _typical_rows(spec, trainer)
    if not metrics_log:
        return

    result = {
        "steps": progress.step,
        "rows_trained": int(totals.trained_rows),
        **{split: evidence[split].metrics if split in evidence else None for split in _HELD_OUT},
        "training_sample": training_sample,
        "rows_skipped": int(totals.skipped_rows),
        "checkpoint": checkpoint.rpartition("/")[2],
        "data_fingerprint": spec.origin.data,
        "best_step": progress.best_step,
        **_how_it_ran(trainer, work),
    }
    if spec.update:
        record = read_chain(spec.job.run_dir)[-1]
        result["before"] = record.before
        result["ids"] = {table: changes.model_dump() for table, changes in record.ids.items()}
        result["accepted"] = record.findings
    curves = {split: evidence[split].curves if split in evidence else None for split in _HELD_OUT}
    metrics_log.store()
    storage.remove(spec.job.folder.failure)
    write_typical_rows()
    storage.write_json(spec.job.folder.curves, curves)
    storage.write_json(spec.job.folder.result, result)


def _typical_rows(spec: RunSpec, trainer: Trainer) -> Callable[[], None]:
    """Every rank measures what `export` needs of the training rows. One writes it."""
    folder = spec.job.folder
    if spec.job.retrieval:
        content = safetensors.torch.save({"users": typical_users(spec, trainer)})
        return functools.partial(storage.write, folder.typical_users, content)
    return functools.partial(measure_baseline(spec, trainer).write, folder.baseline)


def _restore_best(trainer: Trainer, progress: Progress, log: Logger) -> str:
    """Returns the checkpoint that the trainer then holds: the best, or if that is lost the last."""
    last = trainer.job.folder.checkpoint(progress.step)
    if progress.best_step is None or progress.best_step == progress.step:
        return last
    best = trainer.job.folder.checkpoint(progress.best_step)
    on_progress = functools.partial(trainer.clock.lap, "evaluation")
    restored = first_good([best, last], lambda saved: restore(trainer, saved, on_progress), log)
    return restored.uri if restored else last


def _warn_of_a_high_loss(valid: Report, log: Logger) -> None:
    if (valid.get("normalised_entropy") or 0) > 2:
        log(
            "Warning: the validation log loss is more than twice that of always predicting the "
            "click rate. Lower train.lr and tables.lr, or train for fewer epochs."
        )


def _how_it_ran(trainer: Trainer, work: Work) -> dict[str, Any]:
    return {
        "nodes": trainer.tables.nodes,
        "device": trainer.device.type,
        "precision": "bf16" if trainer.bf16 else "fp32",
        "compiled": trainer.compiled,
        "rows_per_second": work.rows_per_second,
        "seconds": {phase: round(seconds, 3) for phase, seconds in work.seconds.items()},
        "tables": [dataclasses.asdict(table) for table in trainer.tables.plan.tables],
    }

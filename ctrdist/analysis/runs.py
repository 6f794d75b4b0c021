"""What the report reads from run folders, and what it concludes from them."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import yaml

from ctrdist import storage
from ctrdist.analysis.wording import METRICS, verdict
from ctrdist.base.console import discard
from ctrdist.checkpoint.load import first_good
from ctrdist.checkpoint.stored import committed
from ctrdist.config.job import Job
from ctrdist.config.load import check_job
from ctrdist.errors import Damaged, JobError
from ctrdist.metrics.intervals import interval
from ctrdist.stored.history import read_lines, read_updates
from ctrdist.stored.run_folder import RunFolder

_ADVICE = "Use `ctrdist compare` on rows that none of them trained on."


@dataclass(frozen=True)
class Run:
    name: str
    job: Job
    lines: list[dict[str, Any]]
    result: dict[str, Any]
    curves: dict[str, Any]
    evaluation: dict[str, Any]
    updates: list[dict[str, Any]]

    @property
    def stopped_for(self) -> list[str]:
        """What an update's checks found, if they stopped it."""
        own = self.updates[-1] if self.updates else {}
        return [] if own.get("accepted") else list(own.get("findings", ()))

    def value(self, split: str) -> float | None:
        """The job's metric."""
        return (self.result.get(split) or {}).get(self.job.metric)

    def influence(self, split: str) -> np.ndarray | None:
        """See `run.evidence`. None if the run kept none."""
        blocks = (self.curves.get(split) or {}).get("influence")
        return None if blocks is None else np.array(blocks)

    def interval(self, split: str) -> list[float] | None:
        value, influence = self.value(split), self.influence(split)
        return None if value is None or influence is None else interval(value, influence)


def read_runs(run_dirs: Sequence[str]) -> list[Run]:
    shared = os.path.commonpath([os.path.dirname(uri) for uri in run_dirs]).count("/")
    return [_read(uri, uri.replace("://", ":/").split("/", shared + 1)[-1]) for uri in run_dirs]


def _read(uri: str, name: str) -> Run:
    if not storage.exists(RunFolder(uri).job):
        raise JobError(f"{uri} is no run: it has no job.yaml")
    file = next(filter(storage.exists, (RunFolder(uri).used_job, RunFolder(uri).job)))
    job = None
    with contextlib.suppress(Damaged):  # a checkpoint has the defaults that the run had
        job = first_good(committed(uri), lambda checkpoint: checkpoint.origin.job, discard)
    job = job or check_job(yaml.safe_load(storage.read(file)), file)
    result, curves, evaluation = (
        storage.read_json(f"{uri}/{file}.json") or {} for file in ("result", "curves", "evaluation")
    )
    return Run(name, job, read_lines(uri), result, curves, evaluation, read_updates(uri))


def row_sets(runs: Sequence[Run], split: str) -> dict[str, int]:
    """For each run that has this split, a number that is the same if the rows are."""
    runs = [run for run in runs if run.result.get(split)]
    checksums = [(run.curves.get(split) or {}).get("checksum") for run in runs]
    sources = [(r.job.data.split, getattr(r.job.data, split) or r.job.data.train) for r in runs]
    known: Sequence[object] = checksums if all(checksums) else sources
    keys = [(run.result[split]["rows"], own) for run, own in zip(runs, known, strict=True)]
    return {
        run.name: 1 + list(dict.fromkeys(keys)).index(key)
        for run, key in zip(runs, keys, strict=True)
    }


def conclusion(runs: Sequence[Run]) -> list[str]:
    """A headline and its details."""
    stopped = [f"{run.name} was stopped: {run.stopped_for[0]}." for run in runs if run.stopped_for]
    others = [run for run in runs if not run.stopped_for]
    return stopped + (_ranking(others) if others else [])


def _ranking(runs: Sequence[Run]) -> list[str]:
    """Only validation rows decide, so the test rows stay unused."""
    scored = [run for run in runs if run.value("valid") is not None]
    left_out = [f"{run.name} has no validation result." for run in runs if run not in scored]
    if not scored:
        chains = [run for run in runs if run.result.get("before")]
        return [_freshness(run) for run in chains] or ["No run has a validation result."]
    metric = scored[0].job.metric
    if len(set(row_sets(scored, "valid").values())) > 1:
        return [
            "These runs were validated on different rows, so they can't be ranked.",
            _ADVICE,
            *left_out,
        ]
    if any(run.job.metric != metric for run in scored):
        return [
            "These runs were judged by different metrics, so they can't be ranked.",
            _ADVICE,
            *left_out,
        ]
    best, *others = sorted(
        scored,
        key=lambda run: run.value("valid") or 0,
        reverse=bool(METRICS[metric].higher_is_better),
    )
    figure = f"validation {METRICS[metric].title} of {with_interval(best, 'valid')}"
    if not others:
        before = [_freshness(best)] if best.result.get("before") else []
        return [f"{best.name} has a {figure}.", *before, *left_out]
    tests = [_paired(other, best, metric) for other in others]
    lead = "is the best run" if all(clear for clear, _ in tests) else "leads, but not clearly"
    return [f"{best.name} {lead}, with a {figure}.", *(text for _, text in tests), *left_out]


def with_interval(run: Run, split: str) -> str:
    bounds = run.interval(split)
    return f"{run.value(split):.4f}" + (f" ± {(bounds[1] - bounds[0]) / 2:.4f}" if bounds else "")


def _paired(a: Run, b: Run, metric: str) -> tuple[bool, str]:
    one, other = a.influence("valid"), b.influence("valid")
    difference = b.result["valid"][metric] - a.result["valid"][metric]
    if one is None or other is None or not (bounds := interval(difference, other - one)):
        return False, f"{a.name} and {b.name} lack the record for a paired test. {_ADVICE}"
    return not bounds[0] <= 0 <= bounds[
        1
    ], f"{verdict(a.name, b.name, metric, difference, bounds)}."


def _freshness(run: Run) -> str:
    value, name = run.result["before"][run.job.metric], METRICS[run.job.metric].title
    figure = "undefined" if value is None else f"{value:.4f}"
    return f"Before {run.name} trained on its new rows, the model's {name} on them was {figure}."

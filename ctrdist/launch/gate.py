"""An update's two checks, as its workers make them: before it trains, and after.

Every rank makes the same calls. Rank 0 decides, and all stop together.
"""

from collections.abc import Sequence

import torch.distributed as dist

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.save import remove_all
from ctrdist.config.job import Job
from ctrdist.daily import findings, observing
from ctrdist.daily.findings import Finding
from ctrdist.daily.handover import read_handover
from ctrdist.errors import Rejected
from ctrdist.metrics.reports import Report
from ctrdist.prepare.shards import BEFORE, BEFORE_VALID
from ctrdist.stored.chain import HeldOutResult, read_chain, write_chain
from ctrdist.train.evidence import Evidence, evaluate, evidence_on
from ctrdist.train.health import CHECKED_ROWS
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

_SHOWN_FINDINGS = 6


def check_day(spec: RunSpec, trainer: Trainer, log: Logger) -> None:
    """`trainer` holds the earlier model. Also records how that does on the held-out rows."""
    baseline = None
    if BEFORE_VALID in spec.prepared.splits:
        baseline = _result_of(evidence_on(spec, trainer, BEFORE_VALID))
    if not spec.job.retrieval:
        before = evaluate(spec, trainer, BEFORE).report()
    elif baseline:  # holding all rows against all items could take longer than the training
        before = baseline.metrics
    else:
        before = evaluate(spec, trainer, BEFORE, CHECKED_ROWS).report()
    refusal = None
    if dist.get_rank() == 0:
        problem = "the new rows are unlike those before them"
        refusal = _decide(spec.job, _judge_day(spec, before, baseline), problem, log)
    _stop_together(refusal)
    if not baseline:
        log("No rows are held out, so the new model is not compared with the earlier one.")


def check_new_model(spec: RunSpec, valid: Evidence, log: Logger) -> None:
    refusal = None
    if dist.get_rank() == 0:
        problem = "the new model is worse than the earlier one"
        refusal = _decide(spec.job, _judge_model(spec, _result_of(valid), log), problem, log)
    _stop_together(refusal)


def _judge_day(spec: RunSpec, before: Report, baseline: HeldOutResult | None) -> list[Finding]:
    """Also adds what the earlier model shows to the run's record."""
    assert spec.update
    job = spec.job
    *earlier, today = read_chain(job.run_dir)
    observations = today.observations
    handover = read_handover(job.run_dir)
    if handover:
        observations = observing.of_model(job, handover.own, before) | observations
    unusual = findings.of_day(observations, earlier) + findings.of_a_copy(today, earlier)
    today.before = before
    today.baseline = baseline
    today.observations = observations
    today.findings = []
    today.new_normal = [finding.topic for finding in unusual]
    write_chain(job.run_dir, [*earlier, today])
    if not spec.update.drops_a_feature:
        return unusual
    return [
        finding for finding in unusual if not findings.is_explained_by_a_drop(finding, observations)
    ]


def _judge_model(spec: RunSpec, new: HeldOutResult, log: Logger) -> list[Finding]:
    assert spec.update
    baseline = read_chain(spec.job.run_dir)[-1].baseline
    if not baseline:
        return []
    if spec.update.added and findings.is_too_good(baseline, new):
        names = ", ".join(map(repr, spec.update.added))
        log(
            f"Warning: the AUC leapt with {names}, which may give the label away. Drop it unless "
            "it is known before the label is."
        )
    return findings.of_new_model(spec.job, baseline, new)


def _result_of(evidence: Evidence) -> HeldOutResult:
    return HeldOutResult(metrics=evidence.metrics, influences=evidence.influences)


def _decide(job: Job, new_findings: Sequence[Finding], problem: str, log: Logger) -> str | None:
    """Records the findings. If they stop the update, removes its checkpoints and says why."""
    if not new_findings:
        return None
    texts = [finding.text for finding in new_findings]
    *earlier, today = read_chain(job.run_dir)
    today.findings = list(dict.fromkeys([*today.findings, *texts]))
    today.accepted = job.train.accept or today.accepted
    write_chain(job.run_dir, [*earlier, today])
    if today.accepted:
        log(f"Warning: accepted, though {problem}:{_listed(texts)}")
        return None
    refusal = (
        f"the update was stopped, because {problem}:{_listed(texts)}\n"
        f"{job.train.update_from} is still the newest good run. Mend the rows and run this "
        "again, or add --accept if the change is real"
    )
    storage.write_json(job.folder.failure, {"stopped": True, "message": refusal})
    remove_all(job.run_dir)
    return refusal


def _stop_together(refusal: str | None) -> None:
    """Every rank raises if rank 0 has a `refusal`."""
    shared = [refusal]
    dist.broadcast_object_list(shared)
    if shared[0]:
        raise Rejected(shared[0])


def _listed(texts: list[str]) -> str:
    shown = texts[:_SHOWN_FINDINGS]
    more = len(texts) - len(shown)
    if more:
        shown.append(f"and {more} more, which `ctrdist report` lists")
    return "".join(f"\n  - {text}" for text in shown)

"""An update's two checks, as its workers make them: before it trains, and after.

Every rank makes the same calls. Rank 0 decides, and all stop together.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.save import remove_all
from ctrdist.daily import chain, findings, observing
from ctrdist.daily.findings import Finding
from ctrdist.daily.handover import read_handover
from ctrdist.daily.limits import Observation
from ctrdist.errors import Rejected
from ctrdist.prepare.shards import BEFORE, BEFORE_VALID
from ctrdist.stored.history import read_updates
from ctrdist.train.evidence import Evidence, evidence_on
from ctrdist.train.loop import evaluate
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer

_SHOWN_FINDINGS = 6


def check_day(spec: RunSpec, trainer: Trainer, log: Logger) -> None:
    """`trainer` holds the earlier model. Also records how that does on the held-out rows."""
    job = spec.job
    before = evaluate(trainer, spec.held_out(BEFORE, trainer.rank, trainer.world)).report()
    baseline = None
    if BEFORE_VALID in spec.prepared.splits:
        baseline = _paired(evidence_on(spec, trainer, BEFORE_VALID))

    def judge() -> list[Finding]:
        assert spec.update
        *earlier, own = read_updates(job.run_dir)
        observations = {name: Observation(*x) for name, x in own.get("observations", {}).items()}
        if handover := read_handover(job.run_dir):
            observations = observing.of_model(job, handover.own, before) | observations
        found = findings.of_day(observations, earlier) + findings.of_a_copy(own, earlier)
        record: findings.Record = {
            "before": before,
            "baseline": baseline,
            "observations": observations,
            "findings": [],
        }
        chain.amend(job.run_dir, record | {"new_normal": [finding.measure for finding in found]})
        if spec.update.drops_a_feature:
            found = [f for f in found if not findings.is_explained_by_a_drop(f, observations)]
        return found

    _decide(spec, judge, "the new rows are unlike those before them", log)
    if not baseline:
        log("No rows are held out, so the new model is not compared with the earlier one.")


def check_new_model(spec: RunSpec, valid: Evidence, log: Logger) -> None:
    def judge() -> list[Finding]:
        baseline = read_updates(spec.job.run_dir)[-1].get("baseline")
        if not baseline:
            return []
        assert spec.update
        if spec.update.added and findings.is_too_good(baseline, _paired(valid)):
            names = ", ".join(map(repr, spec.update.added))
            log(
                f"Warning: the AUC leapt with {names}, which may "
                "give the label away. Drop it unless it is known before the label is."
            )
        return findings.of_new_model(spec.job, baseline, _paired(valid))

    _decide(spec, judge, "the new model is worse than the earlier one", log)


def _paired(evidence: Evidence) -> dict[str, Any]:
    return {"metrics": evidence.metrics, "influences": evidence.influences}


def _decide(spec: RunSpec, judge: Callable[[], list[Finding]], problem: str, log: Logger) -> None:
    message = [""]
    if dist.get_rank() == 0 and (found := judge()):
        job, texts = spec.job, [finding.text for finding in found]
        own = read_updates(job.run_dir)[-1]
        accepted = job.train.accept or own.get("accepted", False)
        recorded = list(dict.fromkeys([*own["findings"], *texts]))
        chain.amend(job.run_dir, {"findings": recorded, "accepted": accepted})
        if accepted:
            log(f"Warning: accepted, though {problem}:{_listed(texts)}")
        else:
            message[0] = (
                f"the update was stopped, because {problem}:{_listed(texts)}\n"
                f"{job.train.update_from} is still the newest good run. Mend the rows and run this "
                "again, or add --accept if the change is real"
            )
            storage.write_json(job.folder.failure, {"stopped": True, "message": message[0]})
            remove_all(job.run_dir)
    dist.broadcast_object_list(message)
    if message[0]:
        raise Rejected(message[0])


def _listed(texts: list[str]) -> str:
    shown = texts[:_SHOWN_FINDINGS]
    if more := len(texts) - len(shown):
        shown.append(f"and {more} more, which `ctrdist report` lists")
    return "".join(f"\n  - {text}" for text in shown)

"""What the report concludes: which run is best, and whether its lead is clear."""

from collections.abc import Sequence

from ctrdist.analysis.runs import Run, row_sets
from ctrdist.analysis.wording import Gap
from ctrdist.metrics.intervals import interval

_ADVICE = "Use `ctrdist compare` on rows that none of them trained on."


def conclusion(runs: Sequence[Run]) -> list[str]:
    """A headline, and then its details."""
    sentences = []
    for run in runs:
        if run.stopped_for:
            sentences.append(f"{run.name} was stopped: {run.stopped_for[0]}.")
    others = [run for run in runs if not run.stopped_for]
    validated = [run for run in others if run.value("valid") is not None]
    if validated:
        sentences += _ranking(validated)
        left_out = [run for run in others if run.value("valid") is None]
        sentences += [f"{run.name} has no validation result." for run in left_out]
    elif others:
        updates = [run for run in others if run.metrics_on("before")]
        sentences += [_freshness(run) for run in updates] or ["No run has a validation result."]
    return sentences


def _ranking(runs: Sequence[Run]) -> list[str]:
    """Only validation rows decide, so the test rows stay unused."""
    metric = runs[0].job.deciding_metric
    if len(set(row_sets(runs, "valid").values())) > 1:
        return ["These runs were validated on different rows, so they can't be ranked.", _ADVICE]
    if any(run.job.metric != metric.name for run in runs):
        return ["These runs were judged by different metrics, so they can't be ranked.", _ADVICE]
    best, *others = sorted(runs, key=lambda run: -metric.gain(run.metrics_on("valid")[metric.name]))
    figure = f"validation {metric.title} of {best.value_text('valid')}"
    if not others:
        sentences = [f"{best.name} has a {figure}."]
        if best.metrics_on("before"):
            sentences.append(_freshness(best))
        return sentences
    if not metric.is_headline:
        return [
            f"{best.name} leads, with a {figure}.",
            f"There is no paired test of the {metric.title}, so the lead may be chance. {_ADVICE}",
        ]

    details = []
    is_clear = True
    for other in others:
        gap = _gap(other, best)
        if gap is None:
            details.append(
                f"{other.name} and {best.name} lack the record for a paired test. {_ADVICE}"
            )
        else:
            details.append(f"{gap.verdict(other.name, best.name)}.")
        if gap is None or not gap.is_clear:
            is_clear = False
    lead = "is the best run" if is_clear else "leads, but not clearly"
    return [f"{best.name} {lead}, with a {figure}.", *details]


def _gap(a: Run, b: Run) -> Gap | None:
    """On the validation rows. None if a run has no record of their influences."""
    a_influence = a.influence("valid")
    b_influence = b.influence("valid")
    if a_influence is None or b_influence is None:
        return None
    metric = a.job.deciding_metric
    difference = b.metrics_on("valid")[metric.name] - a.metrics_on("valid")[metric.name]
    bounds = interval(difference, b_influence - a_influence)
    return Gap(metric, difference, bounds) if bounds else None


def _freshness(run: Run) -> str:
    return (
        f"Before {run.name} trained on its new rows, the model's {run.job.deciding_metric.title} "
        f"on them was {run.value_text('before')}."
    )

"""GAUC: how well a model ranks the rows within each group, such as a user or a request."""

import numpy as np
import pyarrow as pa

from ctrdist.analysis.outcomes import NO_GROUP, Outcomes
from ctrdist.features.hashing import text_keys
from ctrdist.metrics.reports import Report


def group_auc(outcomes: Outcomes, task_number: int, groups: pa.Array) -> Report:
    """The mean AUC of the groups that have both labels, each weighted by its rows."""
    logits = outcomes.logits[:, task_number].double().numpy()
    labels = outcomes.labels[:, task_number].double().numpy()
    weights = outcomes.weights.double().numpy()
    keys = text_keys(groups)
    labelled = np.flatnonzero(~np.isnan(labels))
    if not len(labelled):
        return _undefined("no row has a label")
    order = labelled[np.lexsort((logits[labelled], keys[labelled]))]

    # A tie is a run of rows of one group with the same logit. These arrays are [ties].
    starts_a_tie = (np.diff(keys[order]) != 0) | (np.diff(logits[order]) != 0)
    starts = np.flatnonzero(np.r_[True, starts_a_tie])
    negatives = np.add.reduceat((weights * (1 - labels))[order], starts)
    positives = np.add.reduceat((weights * labels)[order], starts)
    group_keys, first_ties, group = np.unique(
        keys[order][starts], return_index=True, return_inverse=True
    )
    negatives_before = negatives.cumsum() - negatives
    negatives_below = negatives_before - negatives_before[first_ties][group]

    # These are [groups]. A tied pair counts as half a right one.
    right_pairs = np.bincount(group, positives * (negatives_below + negatives / 2))
    group_negatives = np.bincount(group, negatives)
    group_positives = np.bincount(group, positives)
    used = (group_negatives > 0) & (group_positives > 0) & (group_keys != NO_GROUP)
    if not used.any():
        return _undefined("no group has both labels")
    aucs = right_pairs[used] / (group_negatives * group_positives)[used]
    sizes = (group_negatives + group_positives)[used]
    return {"auc": float(np.average(aucs, weights=sizes)), "groups": int(used.sum())}


def _undefined(reason: str) -> Report:
    return {"auc": None, "groups": 0, "undefined": {"auc": reason}}

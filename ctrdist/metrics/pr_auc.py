"""The area under the precision-recall curve, as scikit-learn's `average_precision_score` has it."""

import numpy as np

from ctrdist.metrics.histogram import Classes, LogitHistogram, bins_of, both_classes
from ctrdist.metrics.metric import Metric, Scored


class AveragePrecision(Metric):
    """The mean, over the positives, of the precision among the rows that score at least as high."""

    name = "pr_auc"
    title = "PR-AUC"
    higher_is_better = True
    state = LogitHistogram()

    def value(self, sums: np.ndarray) -> float:
        classes = both_classes(sums)
        return float(np.average(_precisions(classes), weights=classes.positives))

    def influence(self, sums: np.ndarray, rows: Scored) -> np.ndarray:
        """A row moves the precision at each threshold up to its own. A positive also adds one."""
        classes = both_classes(sums)
        precisions = _precisions(classes)
        per_weight = _ratio(classes.positives, _from_here_up(classes.negatives + classes.positives))
        as_positive = precisions - self.value(sums) + (per_weight * (1 - precisions)).cumsum()
        as_negative = -(per_weight * precisions).cumsum()
        bins, labels = bins_of(rows.logits).numpy(), rows.labels.numpy()
        influences = labels * as_positive[bins] + (1 - labels) * as_negative[bins]
        return influences / classes.positives.sum()


def _precisions(classes: Classes) -> np.ndarray:
    """With each bin as the threshold."""
    all_rows = classes.negatives + classes.positives
    return _ratio(_from_here_up(classes.positives), _from_here_up(all_rows))


def _from_here_up(weights: np.ndarray) -> np.ndarray:
    return weights[::-1].cumsum()[::-1]


def _ratio(parts: np.ndarray, wholes: np.ndarray) -> np.ndarray:
    """0 above the highest score, where there are no rows."""
    return np.divide(parts, wholes, out=np.zeros_like(parts), where=wholes > 0)

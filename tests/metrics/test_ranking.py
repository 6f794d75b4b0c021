"""The ranking metrics, against scikit-learn and against every order of the ties."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from ctrdist.metrics.groups import GroupMetrics, ranked_rows
from ctrdist.metrics.ranking import metrics_at

ROW = st.tuples(st.integers(0, 2), st.sampled_from([0, 0, 0.5, 1, 3, np.nan]))
"""A score and a label."""


def in_any_order(scores, labels, top):
    """The mean recall and reciprocal rank over the orders that the scores allow."""
    values = []
    for order in itertools.permutations(range(len(scores))):
        if all(scores[a] >= scores[b] for a, b in itertools.pairwise(order)):
            hits = [labels[row] > 0 for row in order]
            values.append((sum(hits[:top]) / sum(hits), 1 / (1 + hits.index(True))))
    return np.mean(values, 0)


@given(st.lists(st.lists(ROW, min_size=1, max_size=5), min_size=1, max_size=4), st.integers(1, 4))
def test_ties_are_averaged_and_groups_without_a_positive_are_left_out(groups, top):
    expected = []
    for group in groups:
        labelled = [row for row in group if not np.isnan(row[1])]
        if any(label for _, label in labelled):
            scores, labels = zip(*labelled, strict=True)
            ndcg = ndcg_score([labels], [scores], k=top) if len(labels) > 1 else 1
            expected.append((ndcg, *in_any_order(scores, labels, top)))
    rows = [(*row, number) for number, group in enumerate(groups) for row in group]
    logits, labels, numbers = torch.tensor(np.random.default_rng(0).permutation(rows)).unbind(1)
    metrics = GroupMetrics(metrics_at(top))
    metrics.add(ranked_rows(logits, labels, None, numbers))
    report = metrics.added_to({})
    values = [report[name] for name in (f"ndcg@{top}", f"recall@{top}", "mrr")]
    assert report["ranked_groups"] == len(expected)
    assert values == (pytest.approx(np.mean(expected, 0)) if expected else [None] * 3)

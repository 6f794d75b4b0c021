import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sklearn

from ctrdist.metrics.accumulator import JobMetrics, TaskMetrics
from ctrdist.objectives.binary import Binary
from ctrdist.objectives.regression import Regression
from tests.jobs import make_job
from tests.ranks import device, on_ranks


def measured(labels, scores, weights=None):
    metrics = TaskMetrics(Binary())
    weights = None if weights is None else torch.tensor(weights)
    metrics.add(torch.tensor(scores, dtype=torch.float64).logit(), torch.tensor(labels), weights)
    return metrics


def over_ranks(labels, scores):
    def measure():
        metrics, rank = TaskMetrics(Binary(), device()), dist.get_rank()
        own = (torch.tensor(values[rank], device=device()) for values in (scores, labels))
        metrics.add(next(own).logit(), next(own))
        metrics.join_workers()
        return metrics.result()

    first, second = on_ranks(2, measure)
    assert first == second
    return first


@pytest.mark.parametrize("weighted", [False, True])
def test_binary_metrics_match_scikit_learn(weighted):
    random = np.random.default_rng(0)
    scores = random.beta(1, 4, 5000).clip(0.001, 0.999).round(3)
    labels, weights = (
        1.0 * (random.random(5000) < scores),
        random.random(5000) if weighted else None,
    )
    auc = sklearn.roc_auc_score(labels, scores, sample_weight=weights)
    loss, rate = (
        sklearn.log_loss(labels, scores, sample_weight=weights),
        np.average(labels, 0, weights),
    )
    assert measured(labels, scores, weights).result() == pytest.approx(
        {
            "rows": 5000,
            "auc": auc,
            "pr_auc": sklearn.average_precision_score(labels, scores, sample_weight=weights),
            "gini": 2 * auc - 1,
            "logloss": loss,
            "accuracy": sklearn.accuracy_score(labels, scores > 0.5, sample_weight=weights),
            "normalised_entropy": loss
            / sklearn.log_loss(labels, [rate] * 5000, sample_weight=weights),
            "calibration": np.average(scores, weights=weights) / rate,
        }
    )


def test_a_rate_has_the_influence_of_its_positive_and_its_negative_part():
    scores, rates, weights = np.random.default_rng(0).random((3, 300))
    whole = rates, scores, weights
    parts = (
        np.repeat([1.0, 0], 300),
        np.tile(scores, 2),
        np.append(rates * weights, (1 - rates) * weights),
    )
    found, expected = (
        measured(y, p, w).influences(torch.tensor(p).logit(), torch.tensor(y), torch.tensor(w))
        for y, p, w in (whole, parts)
    )
    for name, influences in expected.items():
        assert found[name] == pytest.approx(influences[:300] + influences[300:])


def test_labelled_rows_stand_in_for_pending_ones_at_each_step_of_a_funnel(tmp_path):
    tasks = {"click": {}, "cart": {"after": "click"}, "buy": {"after": "cart"}}
    job = make_job(tmp_path, {"tasks": tasks, "model.name": "mmoe"}, rows=1)
    outcomes = [[0, 0, 0]] * 8 + [[1, 0, 0]] * 4 + [[1, 1, 0], [1, 1, 1]] * 2
    pending = [[1, 1, np.nan]] * 4 + [[1, np.nan, np.nan]] * 12
    labels = torch.tensor(outcomes + pending)

    def measure():
        metrics, own = JobMetrics(job, device()), labels[dist.get_rank() :: 2].to(device())
        metrics.add(torch.zeros_like(own), own)
        metrics.join_workers()
        return [task["calibration"] for task in metrics.report()["tasks"].values()]

    rates = np.cumprod([24 / 32, 8 / 12, 2 / 4])
    assert on_ranks(2, measure)[0] == pytest.approx(0.5 / rates)


def test_regression_metrics_match_scikit_learn():
    scores, labels, weights = np.random.default_rng(0).random((3, 500))
    (metrics := TaskMetrics(Regression())).add(*map(torch.tensor, (scores, labels, weights)))
    rmse = sklearn.root_mean_squared_error(labels, scores, sample_weight=weights)
    mae = sklearn.mean_absolute_error(labels, scores, sample_weight=weights)
    assert metrics.result() == pytest.approx({"rows": 500, "rmse": rmse, "mae": mae})


def test_an_uneven_split_drops_no_row():
    result = over_ranks([[0.0, 1], [1.0]], [[0.4, 0.8], [0.2]])
    assert (result["rows"], result["auc"]) == (3, 0.5)
    assert result["logloss"] == pytest.approx(0.781136, abs=1e-6)


def test_auc_is_over_all_ranks():
    assert over_ranks([[0.0, 1], [0.0, 1]], [[0.1, 0.2], [0.3, 0.4]])["auc"] == 0.75


def test_the_state_does_not_grow_with_the_rows():
    metrics, labels = TaskMetrics(Binary()), torch.tensor([0.0, 1, 0, 1]).repeat(250_000)
    logits, size = torch.tensor([0.1, 0.2, 0.3, 0.4]).logit().repeat(250_000), len(metrics.sums)
    for _ in range(20):
        metrics.add(logits, labels)
        assert (metrics.result()["auc"], len(metrics.sums)) == (0.75, size)


def test_an_undefined_metric_is_none_with_its_reason():
    result = measured([0.0, 0], [0.1, 0.2]).result()
    assert result["auc"] is None and result["undefined"]["auc"] == "no row is positive"
    assert result["logloss"] == pytest.approx(-np.log(0.9 * 0.8) / 2)


def test_the_auc_interval_matches_a_bootstrap():
    random = np.random.default_rng(0)
    scores = random.random(2000)
    labels = 1.0 * (random.random(2000) < scores)
    draws = random.integers(2000, size=(400, 2000))
    aucs = [sklearn.roc_auc_score(labels[rows], scores[rows]) for rows in draws]
    expected = np.quantile(aucs, [0.025, 0.975])
    assert measured(labels, scores).auc_interval() == pytest.approx(expected, abs=0.003)

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from ctrdist import api
from ctrdist.config.load import load_job
from tests.daily.days import rows_of_day
from tests.jobs import logged
from tests.life import whole_life
from tests.metrics.test_metrics import measured


def rare_clicks(rows, decimals):
    random = np.random.default_rng(0)
    scores = random.beta(1, 30, rows).round(decimals).clip(10.0**-decimals)
    return 1.0 * (random.random(rows) < scores), scores, random.random(rows)


@pytest.mark.parametrize(("decimals", "error"), [(2, 1e-12), (9, 1e-5)], ids=["ties", "no ties"])
def test_it_is_scikit_learns_average_precision(decimals, error):
    labels, scores, weights = rare_clicks(20_000, decimals)
    expected = average_precision_score(labels, scores, sample_weight=weights)
    assert measured(labels, scores, weights).result()["pr_auc"] == pytest.approx(
        expected, abs=error
    )


def test_a_rows_influence_is_how_far_its_weight_moves_the_value():
    labels, scores, weights = rare_clicks(400, 3)
    tensors = torch.tensor(scores).logit(), torch.tensor(labels), torch.tensor(weights)
    influences = measured(labels, scores, weights).influences(*tensors)["pr_auc"]
    before = average_precision_score(labels, scores, sample_weight=weights)
    for row in [*np.flatnonzero(labels)[:5], *range(5)]:
        nudged = weights * np.where(np.arange(400) == row, 1 + 1e-6, 1)
        after = average_precision_score(labels, scores, sample_weight=nudged)
        assert influences[row] == pytest.approx((after - before) / 1e-6, rel=1e-3, abs=1e-9)


def test_it_chooses_the_best_checkpoint_of_a_model_that_is_updated_and_served(tmp_path):
    result, scores = whole_life(
        tmp_path, "validation.metric=pr_auc", "train.lr=0.02", "tables.shrink=0"
    )
    first = load_job(tmp_path / "1/job.yaml")
    values = [line["valid"]["pr_auc"] for line in logged(first) if "valid" in line]
    assert values[-1] < max(values) == api.train(first)["valid"]["pr_auc"]
    assert result["before"]["pr_auc"] > 0.4  # by chance it would be 0.2
    expected = average_precision_score(rows_of_day(3).click, scores)
    metrics = api.evaluate(tmp_path / "bundle", tmp_path / "3.parquet")
    assert metrics["pr_auc"] == pytest.approx(expected, abs=1e-4)

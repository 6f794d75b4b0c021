import numpy as np
import pytest
from sklearn.metrics import mean_poisson_deviance

import ctrdist
from ctrdist import api
from ctrdist.errors import JobError
from tests.daily.days import rows_of_day, write
from tests.life import whole_life


def counts_of_day(number):
    rows = rows_of_day(number)
    means = np.exp(rows.item.str[1:].astype(int) % 4 - 1)
    return rows.assign(click=np.random.default_rng(number).poisson(means))


def test_counts_are_learned_updated_exported_and_served(tmp_path):
    result, scores = whole_life(tmp_path, "task=poisson", rows_of_day=counts_of_day)
    counts = counts_of_day(3).click
    deviance = mean_poisson_deviance(counts, scores)
    assert deviance < 1.25  # that of the true means is 1.1, and that of the mean count 4
    assert result["before"]["deviance"] < 1.3
    metrics = api.evaluate(tmp_path / "bundle", tmp_path / "3.parquet")
    assert metrics["deviance"] == pytest.approx(deviance, rel=1e-5)

    doubled = write(tmp_path / "doubled.parquet", counts_of_day(3).assign(click=2 * counts))
    api.export(tmp_path / "2", tmp_path / "calibrated", calibrate=doubled)
    calibrated = ctrdist.load(tmp_path / "calibrated").predict(doubled)
    assert calibrated.mean() == pytest.approx(2 * counts.mean(), rel=1e-4)
    with pytest.raises(JobError, match="B is worse than A: its deviance"):
        api.compare(tmp_path / "calibrated", tmp_path / "bundle", doubled, fail_if_worse=True)


def test_a_count_beside_a_click_stays_calibrated_without_its_train_only_position():
    rows = counts_of_day(1).rename(columns={"click": "count"}).assign(click=rows_of_day(1).click)
    rows["position"] = np.arange(len(rows)) % 3
    rows["count"] *= rows.position + 1
    model = ctrdist.fit(
        rows,
        label=["count", "click"],
        job={"tasks": {"count": {"kind": "poisson"}}},
        features={"position": {"train_only": True}},
    )
    assert model.predict(rows)["count"].mean() == pytest.approx(rows["count"].mean(), rel=0.1)


def test_a_negative_count_is_refused():
    rows = counts_of_day(1)
    rows.loc[7, "click"] = -2
    with pytest.raises(JobError, match=r"row 8.*is not a count"):
        ctrdist.fit(rows, label="click", job={"task": "poisson"})

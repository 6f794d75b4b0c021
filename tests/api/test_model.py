"""A `TrainedModel`'s `update` and `curve`."""

import gc
import os
import pickle

import numpy as np
import pandas as pd
import pytest

import ctrdist
from ctrdist import JobError, api
from tests.export.custom_head import Bilinear
from tests.jobs import FEATURES, assert_same, logged, make_rows, tensors_of

JOB = {
    "features": FEATURES,
    "model": {"dim": 4, "mlp": {"widths": [8]}},
    "train": {"batch_size": 50, "epochs": 2},
    "tables": {"lr": 0.1},
    "log": {"every_steps": 4},
}
DAYS = [pd.DataFrame(make_rows(500, seed)) for seed in range(4)]


@pytest.fixture(scope="module")
def model():
    return ctrdist.fit(DAYS[0], valid=DAYS[3], job=JOB)


def test_an_update_is_the_command_s_and_leaves_the_model_as_it_was(model, tmp_path):
    before = model.predict(DAYS[3])
    updated = model.update(DAYS[1], "train.lr=0.005", run_dir=tmp_path / "method")
    api.update(model.path, DAYS[1], tmp_path / "command", "train.lr=0.005")
    assert_same(tensors_of(tmp_path / "method"), tensors_of(tmp_path / "command"))
    assert updated.job.train.lr == 0.005 and updated.metrics["valid"]["rows"]
    assert np.array_equal(ctrdist.load(model.path).predict(DAYS[3]), before)
    assert not np.array_equal(updated.predict(DAYS[3]), before)


@pytest.mark.filterwarnings("ignore:Other programs")
def test_a_chain_of_temporary_models_with_a_head_outlives_its_parents(tmp_path):
    class Local(Bilinear):
        pass

    model = ctrdist.fit(DAYS[0], test=DAYS[3], job=JOB, head=Local)
    for rows in DAYS[1:3]:
        parent = model.path
        model = model.update(rows)
        gc.collect()
        assert not os.path.exists(parent)
    model.export(tmp_path / "bundle", calibrate=DAYS[3])
    assert isinstance(model.predictor.network.head, Local)
    assert model.evaluate(DAYS[3])["auc"] > 0.6


def test_a_broken_day_is_refused_unless_it_is_accepted(model, tmp_path):
    broken = DAYS[1].assign(label=1)
    with pytest.raises(JobError, match="the update was stopped"):
        model.update(broken, run_dir=tmp_path)
    assert model.update(broken, run_dir=tmp_path, accept=True).path == str(tmp_path)


def test_a_bundle_and_a_pickle_say_why_they_can_t_be_updated(model, tmp_path):
    model.export(tmp_path / "bundle")
    with pytest.raises(JobError, match=r"is a bundle.*ctrdist.load\(run_dir\)"):
        ctrdist.load(tmp_path / "bundle").update(DAYS[1])
    with pytest.raises(JobError, match=r"from a pickle.*ctrdist.load\(run_dir\)"):
        pickle.loads(pickle.dumps(model)).update(DAYS[1])


def test_the_curve_is_the_log_as_flat_rows(model, tmp_path):
    curve = pd.DataFrame(model.curve)
    assert list(curve["step"]) == [4, 8, 10, 12, 16, 20]
    assert list(curve["loss"]) == [line["loss"] for line in logged(model.job)]
    assert curve["valid.auc"].count() == 2
    assert curve["valid.auc"].max() == pytest.approx(model.metrics["valid"]["auc"])
    assert pickle.loads(pickle.dumps(model)).curve == model.curve
    model.export(tmp_path / "bundle")
    assert ctrdist.load(tmp_path / "bundle").curve == []


def test_an_argument_of_the_wrong_type_is_refused(model, tmp_path):
    with pytest.raises(JobError, match=r"a path or a URI is needed, not .* TrainedModel"):
        api.compare(model, model, DAYS[1])
    with pytest.raises(JobError, match="a path or a URI is needed"):
        api.report([model], tmp_path / "page.html")
    with pytest.raises(JobError, match="is no override"):
        model.update(DAYS[1], {"train": {"lr": 0.1}})
    with pytest.raises(JobError, match="`features` is a dict"):
        ctrdist.fit(DAYS[0], features=["user"])
    with pytest.raises(JobError, match=r"name files in data\.train"):
        ctrdist.fit(job={"data": {"train": DAYS[0]}})


def test_a_score_that_is_not_finite_is_refused_in_memory_and_from_a_file(tmp_path):
    rows = pd.DataFrame({"price": [1.0, 2.0] * 50, "label": [1, 5] * 50, "site": "a"})
    features = {"price": {"kind": "numeric", "scale": "none"}, "site": {}}
    job = JOB | {"task": "poisson", "features": features}
    ctrdist.fit(rows, job=job).export(tmp_path / "bundle")
    extremes = pd.DataFrame({"price": [1.0, 3e38, -3e38], "site": "a"})
    with pytest.raises(JobError, match=r"row [23] has numbers so large"):
        ctrdist.load(tmp_path / "bundle").predict(extremes)
    extremes.to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(JobError, match=r"rows.csv, line [34] has numbers so large"):
        api.predict(tmp_path / "bundle", tmp_path / "rows.csv", tmp_path / "scores.csv")
    assert not (tmp_path / "scores.csv").exists()

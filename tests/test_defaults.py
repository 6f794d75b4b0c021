"""One set of defaults for a job file, `init` and `fit`, which no stored model depends on."""

import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import yaml

import ctrdist
from ctrdist import JobError, api
from ctrdist.checkpoint.stored import CheckpointManifest, RunMetadata
from ctrdist.config.job import Job
from ctrdist.config.keys import differing_keys, keys_of
from ctrdist.config.model import MLPSettings, Model
from ctrdist.config.section import Affects
from ctrdist.config.training import Tables, Train
from ctrdist.export.format import BundleManifest
from ctrdist.features.kinds.categorical import Categorical
from ctrdist.features.kinds.multi import Multi
from ctrdist.features.kinds.numeric import Numeric
from ctrdist.suggest.sizing import sized_defaults
from tests.daily.days import rows_of_day, write
from tests.jobs import assert_same, logged, make_job, tensors_of
from tests.stored.test_versions import job_of, stored  # noqa: F401

ROWS = rows_of_day(1, 400)
MANIFESTS = RunMetadata, CheckpointManifest, BundleManifest


def test_a_job_file_init_and_fit_have_the_same_defaults(tmp_path):
    api.init(data := write(tmp_path / "rows.parquet", ROWS), tmp_path / "job.yaml", label="click")
    api.train(tmp_path / "job.yaml")
    features = yaml.safe_load((tmp_path / "job.yaml").read_text())["features"]
    bare = {"data": {"train": data, "label": "click"}, "features": features}
    api.train(bare | {"run_dir": tmp_path / "bare"})
    models = [
        ctrdist.load(tmp_path / "runs/job"),
        ctrdist.load(tmp_path / "bare"),
        ctrdist.fit(ROWS, label="click"),
        ctrdist.fit(ROWS, label="click", job={"features": features}),
    ]
    assert differing_keys(*(model.job for model in models)) == ["run_dir", "data.train"]
    job = models[0].job
    assert (job.model.name, job.train.epochs, job.train.decay) == ("nfm", 40, "cycles")
    assert all(np.array_equal(model.predict(ROWS), models[0].predict(ROWS)) for model in models)


def test_a_job_that_fixes_its_epochs_trains_on_all_rows(tmp_path):
    assert api.train(make_job(tmp_path, {"data.valid": None}))["rows_trained"] == 200


def test_many_rows_get_one_epoch_and_hold_out_about_a_million():
    defaults = sized_defaults(4_000_000_000)
    assert (defaults["train.epochs"], defaults["train.batch_size"]) == (1, 4096)
    assert 4e9 * defaults["data.split.valid"] == pytest.approx(1e6, rel=0.3)


def test_without_patience_a_run_still_ends_with_its_best_checkpoint(tmp_path):
    result = api.train(job := make_job(tmp_path, {"train.epochs": 8, "train.lr": 0.1}))
    aucs = [line["valid"]["auc"] for line in logged(job) if "valid" in line]
    assert len(aucs) == 8 and aucs[-1] < max(aucs) - 0.01
    assert api.evaluate(job.run_dir, job.data.valid)["auc"] == pytest.approx(max(aucs), abs=1e-4)
    assert result["valid"]["auc"] == max(aucs)


@pytest.fixture
def change_defaults():
    """As a later release might, for keys of the encoding, the model and the training."""
    changes = {
        (Numeric, "scale"): "none",
        (Categorical, "min_count"): 30,
        (Multi, "separator"): ";",
        (MLPSettings, "activation"): "tanh",
        (Model, "name"): "dnn",
        (Train, "seed"): 5,
        (Tables, "initial_sum"): 50,
    }
    before = {(section, key): section.model_fields[key].default for section, key in changes}

    def set_defaults(defaults):
        for (section, key), value in defaults.items():
            section.model_fields[key].default = value
        for section in (
            Numeric,
            Categorical,
            Multi,
            MLPSettings,
            Model,
            Train,
            Tables,
            Job,
            *MANIFESTS,
        ):
            section.model_rebuild(force=True)

    yield lambda: set_defaults(changes)
    set_defaults(before)


def test_a_changed_default_changes_no_stored_run_or_bundle(tmp_path, change_defaults):
    def job(name, epochs):
        return make_job(tmp_path, {"train.epochs": epochs}, run=name)

    api.train(job("unbroken", 2))
    api.train(job("run", 1))
    api.export(tmp_path / "run", tmp_path / "bundle")
    scores = ctrdist.load(tmp_path / "bundle").predict(rows := tmp_path / "valid.csv")
    prepared = sorted((tmp_path / "run/prepared").iterdir())
    change_defaults()
    assert job("new", 1).features["price"].scale == "none" and job("new", 1).train.seed == 5
    for place in ("bundle", "run"):
        assert np.array_equal(ctrdist.load(tmp_path / place).predict(rows), scores)
    assert api.train(tmp_path / "run/job.yaml")["steps"] == 7
    api.train(job("run", 2))
    assert_same(tensors_of(tmp_path / "run"), tensors_of(tmp_path / "unbroken"))
    assert sorted((tmp_path / "run/prepared").iterdir()) == prepared


def test_a_changed_default_changes_no_released_bundle(stored, change_defaults):  # noqa: F811
    scores = ctrdist.load(stored / "fp32").predict(stored / "valid.csv")
    change_defaults()
    for place in ("fp32", "run"):
        assert ctrdist.load(stored / place).predict(stored / "valid.csv") == pytest.approx(scores)
    assert api.train(job_of(stored, "train.epochs=2"))["rows_trained"] == 400


def test_migrations_write_in_every_key_that_a_model_depends_on(stored):  # noqa: F811
    keys = keys_of(ctrdist.load(stored / "run").job, ~(Affects.EXECUTION | Affects.FILES))
    assert [name for name, key in keys.items() if not key.given] == []


def test_a_key_that_was_given_and_is_now_left_out_is_a_change(tmp_path):
    api.train(make_job(tmp_path, {"train.weight_decay": 0.1}))
    with pytest.raises(JobError, match=r"train\.weight_decay was 0\.1 and is now 0"):
        api.train(make_job(tmp_path))


def test_a_bundle_holds_nothing_of_where_it_was_trained(tmp_path):
    api.train(job := make_job(tmp_path, {"resources.env": {"PROXY": "inside.example"}}))
    api.export(job.run_dir, tmp_path / "bundle")
    manifest = (tmp_path / "bundle/bundle.json").read_text()
    assert "inside.example" not in manifest and "train.csv" not in manifest


def test_a_pickled_model_scores_in_another_process_once_its_folder_is_gone(tmp_path):
    model = ctrdist.fit(ROWS, label="click", job={"train": {"epochs": 1}})
    model.export(tmp_path / "bundle")
    copies = pickle.dumps([model, ctrdist.load(tmp_path / "bundle")])
    scores, metrics = model.predict(ROWS), model.metrics
    shutil.rmtree(model.path)
    shutil.rmtree(tmp_path / "bundle")
    program = (
        "import pickle, sys; models, rows = map(pickle.loads, pickle.load(sys.stdin.buffer));"
        "pickle.dump([model.predict(rows) for model in models], sys.stdout.buffer)"
    )
    sent = pickle.dumps([copies, pickle.dumps(ROWS)])
    answer = subprocess.run([sys.executable, "-c", program], input=sent, capture_output=True)
    assert pickle.loads(answer.stdout) == [pytest.approx(scores, abs=1e-6)] * 2
    copy, _ = pickle.loads(copies)
    assert copy.metrics == metrics and copy.export(tmp_path / "again")

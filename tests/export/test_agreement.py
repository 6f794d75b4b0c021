"""The trainer, the bundle and ONNX Runtime give the same scores."""

import numpy as np
import onnx
import onnxruntime
import pytest

from ctrdist import Predictor, api
from ctrdist.config.model import HEADS
from ctrdist.export import write
from ctrdist.export.onnx import onnx_inputs
from tests.jobs import FEATURES, make_job, make_rows, train, trainer_scores, write_csv
from tests.rankers import ranker_job, ranker_rows
from tests.ranks import TWO

ROWS = make_rows(100, seed=1)
ROWS[0] |= {"user": "never seen", "tags": ""}
CROSS = {"features.pair": {"kind": "cross", "columns": ["user", "item"], "hash_size": 40}}
SLOTS = {"kind": "multi", "value_separator": ":", "pooling": "slots", "max_length": 3}
VARIANTS = {name: {"model.name": name, "model.mlp.batch_norm": True} for name in HEADS} | {
    "crosses": CROSS | {"model.name": "wide_deep", "tables.replicate_up_to": 15},
    "dimension 1": {"model.dim": 1, "data.keep_negatives": 0.5, "tables.sharding": "row_wise"},
    "dimension 10": {"model.dim": 10, "tables": {"sharding": "column_wise", "optimizer": "sgd"}},
    "slots alone": {"features": {"tags": SLOTS}, "model.name": "ipnn", "model.inner": "factorised"},
    "a bag alone": {"features": {"tags": {"kind": "multi"}}, "task": "regression"},
    "a shared table": {"features": FEATURES | {"user": {"table": "tags"}}, "tables.dtype": "fp16"},
    "gate fields": {"model.name": "finalmlp", "model.gate_fields": [["user", "price"], []]},
    "a custom head": {"model.head": "tests.export.custom_head:Bilinear"},
}


def onnx_scores(bundle, rows):
    session = onnxruntime.InferenceSession(bundle / "onnx/model.onnx")
    return session.run(["score"], onnx_inputs(Predictor(bundle), rows))[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_all_agree(tmp_path, variant):
    write_csv(tmp_path / "valid.csv", ROWS)
    changes, bundle = VARIANTS[variant], tmp_path / "bundle"
    if variant == "fnn":
        train(fm := make_job(tmp_path, {"model.name": "fm"}, run="fm"))
        changes = changes | {"model.init_from": fm.run_dir}
    train(job := make_job(tmp_path, changes), TWO)
    api.export(job.run_dir, bundle, onnx=True)
    expected = trainer_scores(job, TWO)
    assert expected.std() > 5e-4  # far above the tolerance
    assert Predictor(bundle).predict(ROWS) == pytest.approx(expected, abs=1e-5)
    onnx.checker.check_model(bundle / "onnx/model.onnx")
    for rows in (slice(1), slice(None)):
        assert onnx_scores(bundle, ROWS[rows]) == pytest.approx(expected[rows], abs=1e-5)
    if variant.startswith("dimension"):
        assert Predictor(bundle).shards["user"][0]["weights"].shape == (14, job.model.dim + 1)


ONE_TASK = {"tasks": {}, "data.label": "click"}
RANKERS = {
    "din and ple": {"model.name": "ple", "features.image.dim": 2, "tables.sharding": "row_wise"},
    "bst and deepfm": ONE_TASK | {"model.name": "deepfm", "model.sequence": "bst"},
    "a custom head": {"model.head": "tests.export.custom_head:LastClick", "model.sequence": "mean"},
}


@pytest.mark.parametrize("variant", RANKERS)
def test_all_agree_on_histories_tasks_and_vectors(tmp_path, variant):
    rows = ranker_rows(100, seed=1)
    rows[0] |= {"history": "", "history_categories": "", "searches": ""}
    rows[1] |= {"history": "never|seen", "history_categories": "|c1"}
    write_csv(tmp_path / "valid.csv", rows)
    train(job := ranker_job(tmp_path, RANKERS[variant]), TWO)
    expected = trainer_scores(job, TWO).reshape(100, -1)
    assert (expected.std(0) > 0.001).all()
    rows = [{name: value for name, value in row.items() if name != "position"} for row in rows]
    int8 = variant == "din and ple"
    api.export(job.run_dir, tmp_path / "fp32", onnx=not int8)
    assert as_matrix(Predictor(tmp_path / "fp32").predict(rows)) == pytest.approx(
        expected, abs=1e-5
    )
    if int8:
        api.export(job.run_dir, tmp_path / "int8", "int8", onnx=True)
    predictor = Predictor(bundle := tmp_path / ("int8" if int8 else "fp32"))
    session = onnxruntime.InferenceSession(bundle / "onnx/model.onnx")
    for some in (slice(1), slice(None)):
        scores = np.stack(session.run(job.score_names, onnx_inputs(predictor, rows[some])), 1)
        assert scores == pytest.approx(as_matrix(predictor.predict(rows[some])), abs=1e-5)
        assert scores == pytest.approx(expected[some], abs=1e-2 if int8 else 1e-5)


def as_matrix(scores):
    return np.stack(list(scores.values()) if isinstance(scores, dict) else [scores], 1)


@pytest.mark.parametrize(("dtype", "error"), [("fp32", 1e-7), ("fp16", 1e-3), ("int8", 1e-2)])
def test_tables_in_many_shards_and_fewer_bits(trained, tmp_path, monkeypatch, dtype, error):
    monkeypatch.setattr(write, "TABLE_FILE_BYTES", 4 * 7 * 5)
    api.export(trained / "run", tmp_path / "bundle", dtype, onnx=True)
    predictor = Predictor(tmp_path / "bundle")
    scores = predictor.predict(ROWS)
    assert len(predictor.shards["item"]) == 5
    assert scores == pytest.approx(Predictor(trained / "bundle").predict(ROWS), abs=error)
    assert onnx_scores(tmp_path / "bundle", ROWS) == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize("name", ["deepfm", "dnn"])
def test_int8_tables_take_at_most_two_fifths_at_dimension_16(tmp_path, name):
    changes = {"model": {"name": name, "dim": 16}, "features": {"item": {"hash_size": 50_000}}}
    train(job := make_job(tmp_path, changes))
    small, full = (api.export(job.run_dir, tmp_path / dtype, dtype) for dtype in ("int8", "fp32"))
    assert small <= 0.4 * full


def test_an_unseen_id_is_scored_and_changes_no_other_score(tmp_path):
    write_csv(tmp_path / "train.csv", [{"label": i % 2, "a": i % 2} for i in range(64)])
    train(job := make_job(tmp_path, {"features": {"a": {}}, "data.valid": None}), TWO)
    api.export(job.run_dir, tmp_path / "bundle")
    predictor = Predictor(tmp_path / "bundle")
    scores = predictor.predict({"a": [1, 2, 999]})
    assert np.isfinite(scores).all() and scores[1] == pytest.approx(scores[2], abs=1e-7)
    assert scores[0] == pytest.approx(predictor.predict({"a": 1})[0], abs=1e-7)

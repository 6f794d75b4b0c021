"""`docs/onnx_scorer.py` follows docs/onnx.md, and imports nothing of ctrdist."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ctrdist import Predictor, api
from tests.daily.test_update import ADDED, day
from tests.jobs import FEATURES, make_job, write_csv
from tests.rankers import ranker_job, ranker_rows
from tests.serve.test_requests import MORE

SCRIPT = Path(__file__).parents[2] / "docs/onnx_scorer.py"
BLOCKED = "import sys, runpy; sys.modules.update(ctrdist=None, torch=None, pyarrow=None); "


def assert_scores_agree(folder, run, rows):
    api.export(run, folder / "bundle", onnx=True)
    moved = shutil.move(folder / "bundle/onnx", folder / "alone")
    program = BLOCKED + f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    printed = subprocess.check_output([sys.executable, "-c", program, moved, rows], text=True)
    expected = Predictor(folder / "bundle").predict(rows)
    expected = np.stack(list(expected.values()), 1) if isinstance(expected, dict) else expected
    assert np.loadtxt(printed.splitlines()) == pytest.approx(expected, abs=1e-5)
    assert expected.std() > 1e-3
    return moved


def test_an_updated_model_of_every_kind_of_field(tmp_path):
    slots = {
        "kind": "multi",
        "columns": "tags",
        "value_separator": ":",
        "pooling": "slots",
        "max_length": 3,
    }
    features = FEATURES | MORE | {"slots": slots, "age": FEATURES["age"] | {"missing": [30, 31]}}
    api.train(
        job := make_job(tmp_path, {"features": features, "data.missing": "u3", "data.valid": None})
    )
    api.update(job.run_dir, day(tmp_path, 1), tmp_path / "new", *ADDED)
    folder = assert_scores_agree(tmp_path, tmp_path / "new", day(tmp_path, 2))
    vectors, script = (
        json.loads((folder / "encoding.json").read_text())["test_vectors"],
        runpy.run_path(SCRIPT),
    )
    for case in (*vectors["texts"], vectors["cross"]):
        key = (
            script["key_of"](case["text"]) if "text" in case else script["crossed_key"](case["ids"])
        )
        assert (str(key), script["hashed_id"](key, vectors["hash_size"])) == (
            case["key"],
            case["id"],
        )


def test_padded_histories_vectors_tasks_dropped_features_and_reused_rows(tmp_path):
    api.train(job := ranker_job(tmp_path, {"features.user.expire_after": 1}))
    rows = [row | {"user": f"new {row['user']}"} for row in ranker_rows(200, seed=3)]
    dropped = "features.price=null", "features.searches=null"
    path = write_csv(tmp_path / "day.csv", rows)
    api.update(job.run_dir, path, tmp_path / "new", *dropped, accept=True)
    for number, row in enumerate(rows):
        padding = ["-1" if number % 2 else "0"] * (number % 5)
        for column in ("history", "history_categories", "cart"):
            row[column] = "|".join(filter(None, [row[column], *padding]))
        del row["price"], row["searches"]
    folder = assert_scores_agree(tmp_path, tmp_path / "new", write_csv(tmp_path / "rows.csv", rows))
    assert list(folder.glob("generations-*"))

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from ctrdist import Predictor, api, storage
from ctrdist.errors import JobError
from ctrdist.export import format as bundle
from tests.checkpoint.test_damage import altered, cut
from tests.jobs import make_rows

ROWS = make_rows(20, seed=3)


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained / "bundle", tmp_path / "bundle")


@pytest.mark.parametrize("damage", [cut, altered, Path.unlink])
@pytest.mark.parametrize("file", ["table-001-00000.safetensors", "head.safetensors", "bundle.json"])
def test_damage_is_refused_by_name(copy, file, damage):
    damage(copy / file)
    with pytest.raises(JobError, match=file):
        Predictor(copy)


def test_a_newer_bundle_is_refused(copy):
    manifest = copy / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(JobError, match="format version 99"):
        Predictor(copy)


def test_nothing_is_replaced_unasked_and_only_a_bundle_when_asked(trained, copy, command):
    assert command("export", trained / "run", copy)[0] == 2
    assert command("export", trained / "run", copy, "--dtype", "fp16", "--overwrite")[0] == 0
    assert Predictor(copy).manifest.dtype == "fp16" and list(copy.parent.iterdir()) == [copy]
    status, said = command("export", trained / "run", copy.parent, "--overwrite")
    assert status == 2 and "is no bundle, so it is not replaced" in said


def test_a_failed_export_leaves_what_was_there(trained, copy, monkeypatch):
    monkeypatch.setattr(bundle, "packed", lambda rows, dtype: 1 / 0)
    for target in (copy, copy.with_name("new")):
        with pytest.raises(ZeroDivisionError):
            api.export(trained / "run", target, overwrite=True)
    assert list(copy.parent.iterdir()) == [copy] and len(Predictor(copy).predict(ROWS)) == 20


def test_rows_may_come_in_any_form(trained):
    predictor, frame = Predictor(trained / "bundle"), pd.DataFrame(ROWS)
    expected = pytest.approx(predictor.predict(ROWS), abs=1e-6)
    mixed = [
        row | {"item": str(row["item"]) if n % 2 else row["item"]} for n, row in enumerate(ROWS)
    ]
    listed = [row | {"tags": row["tags"].split("|"), "extra": object()} for row in ROWS]
    for rows in (
        frame,
        frame.astype("category"),
        frame.to_dict("list"),
        pa.table(frame),
        mixed,
        listed,
    ):
        assert predictor.predict(rows) == expected
    assert [predictor.predict(row)[0] for row in ROWS] == expected
    assert len(predictor.predict([])) == len(predictor.predict(frame[:0])) == 0


def test_a_missing_column_and_a_bad_value_are_named(trained):
    predictor = Predictor(trained / "bundle")
    with pytest.raises(JobError, match="no column 'price'"):
        predictor.predict(pd.DataFrame(ROWS).drop(columns="price"))
    with pytest.raises(JobError, match="row 2, column 'age': 'old' is not a number"):
        predictor.predict([ROWS[0], ROWS[1] | {"age": "old"}])


def test_serving_imports_neither_ray_nor_torchrec(trained, tmp_path):
    program = f"""
import sys
sys.modules.update(ray=None, torchrec=None, fbgemm_gpu=None)
from ctrdist import api
api.export({str(trained / "run")!r}, "bundle")
print(api.predict("bundle", {str(trained / "valid.csv")!r}, "scores.csv"))
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"101\n"


def test_a_bundle_on_s3(trained, s3):
    api.export(trained / "run", f"{s3}/bundle")
    api.export(trained / "run", f"{s3}/bundle", overwrite=True)
    expected = Predictor(trained / "bundle").predict(ROWS)
    assert (Predictor(f"{s3}/bundle").predict(ROWS) == expected).all()
    assert api.predict(f"{s3}/bundle", trained / "valid.csv", f"{s3}/scores.csv") == 101
    assert storage.read(f"{s3}/scores.csv").count(b"\n") == 102

"""Saying when the rows to score don't look like the validation rows."""

import shutil
import warnings
from pathlib import Path

import pandas as pd
import pytest

import ctrdist
from ctrdist import Predictor, api
from ctrdist.score.scoring import Scoring
from tests.jobs import make_rows, write_csv

ROWS = make_rows(400, seed=4)
ODD = [row | {"user": row["user"].upper(), "price": None, "tags": "t1:1|new:1"} for row in ROWS]


@pytest.mark.parametrize("name", ["predict", "evaluate"])
def test_commands_warn_with_the_field_and_an_example(trained, tmp_path, command, name):
    said = {}
    for kind, rows in {"usual": ROWS, "odd": ODD, "few": ODD[:2]}.items():
        out = [tmp_path / f"{kind}.parquet"] * (name == "predict")
        path = write_csv(tmp_path / f"{kind}.csv", rows)
        status, said[kind] = command(name, trained / "bundle", path, *out)
        assert status == 0
    assert "Warning" not in said["usual"] + said["few"] and said["odd"].count("Warning") == 3
    assert "100% of the values of 'user' are unseen (out of vocabulary), against 0%" in said["odd"]
    assert f"for example {ODD[0]['user']!r} in {tmp_path}/odd.csv, line 2" in said["odd"]
    assert "'price' is missing in 100% of these rows" in said["odd"]
    assert "50% of the values of 'tags'" in said["odd"]


def test_the_predictor_counts_over_all_its_calls(trained):
    predictor = Predictor(trained / "bundle")
    for rows in (ROWS, ODD[:100]):
        predictor.predict(rows)
    shares, frame = predictor.drift.shares(), pd.DataFrame(ROWS + ODD[:100])
    assert (shares["user"].rows, shares["user"].unseen, shares["item"].unseen) == (500, 0.2, None)
    assert shares["price"].missing == frame.price.isna().mean()
    valid = pd.read_csv(trained / "valid.csv")
    assert predictor.drift.expected["tags"].missing == valid.tags.isna().mean()


def test_counts_from_other_processes_add_up(trained, tmp_path):
    paths = [write_csv(tmp_path / "odd.csv", ODD), write_csv(tmp_path / "usual.csv", ROWS)]
    scoring = Scoring(str(trained / "bundle"), paths, str(tmp_path / "out.csv"), [])
    scoring.run(lambda items, expand, work: (work(p) for item in items for p in expand(item)))
    assert scoring.drift.shares()["user"].unseen == 0.5 and "odd.csv" in scoring.drift.warnings()[0]


def test_a_loaded_model_warns_about_each_call_by_itself(trained):
    model = ctrdist.load(trained / "bundle")
    with pytest.warns(UserWarning, match="validation") as caught:
        model.predict(ODD)
    assert len(caught) == 3 and caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        model.evaluate(ROWS)


def test_a_bundle_of_format_1_counts_and_has_nothing_to_compare_with(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "stored/v1", tmp_path / "stored")
    api.export(stored / "run", stored / "new")
    for name in ("fp32", "new"):
        (predictor := Predictor(stored / name)).predict(ODD)
        assert predictor.drift.shares()["user"].unseen == 1 and not predictor.drift.warnings()

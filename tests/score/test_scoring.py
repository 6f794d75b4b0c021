"""`ctrdist predict` and `ctrdist evaluate`."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from ctrdist import Predictor, api
from ctrdist.formats import files
from ctrdist.score.scoring import Scoring
from tests.jobs import make_rows, write_csv

ROWS = [{"n": n, **row} for n, row in enumerate(make_rows(600, seed=4))]


@pytest.fixture
def frame(trained):
    return pd.DataFrame(ROWS).assign(score=Predictor(trained / "bundle").predict(ROWS))


def test_any_format_gives_the_same_scores_in_the_same_order(trained, tmp_path, frame):
    rows = frame.drop(columns=["score", "label"])
    rows.to_csv(tmp_path / "a.csv")
    rows[rows.columns[::-1]].to_csv(tmp_path / "b.tsv.gz", sep="\t", index=False)
    rows.to_parquet(tmp_path / "c.parquet")
    for name in ("a.csv", "b.tsv.gz", "c.parquet"):
        api.predict(trained / "bundle", tmp_path / name, out := tmp_path / f"{name}.parquet")
        assert pd.read_parquet(out).equals(frame[["score"]])


def test_pieces_that_come_back_in_any_order_are_written_in_the_inputs(
    trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(files, "CHUNK_BYTES", 300)
    monkeypatch.setattr(files, "PIECE_BYTES", 600)
    paths = [
        write_csv(tmp_path / f"{name}.csv", ROWS[300 * n :][:300]) for n, name in enumerate("ba")
    ]

    def backwards(items, expand, work):
        return map(work, reversed([thing for item in items for thing in expand(item)]))

    Scoring(str(trained / "bundle"), paths, str(tmp_path / "out.csv"), ["n"]).run(backwards)
    assert pd.read_csv(tmp_path / "out.csv")["n"].tolist() == list(range(600))


def test_kept_text_is_no_formula_in_a_spreadsheet(trained, tmp_path):
    texts = ["=1+1", "@x", "-5", "007", 'a,"b"']
    path = write_csv(tmp_path / "rows.csv", [ROWS[0] | {"=id": text} for text in texts])
    for out in ("out.csv", "out.parquet"):
        api.predict(trained / "bundle", path, tmp_path / out, keep=["=id"])
    assert pd.read_csv(tmp_path / "out.csv")["'=id"].tolist() == ["'=1+1", "'@x", *texts[2:]]
    assert pd.read_parquet(tmp_path / "out.parquet")["=id"].tolist() == texts


def test_predict_refuses_plainly_and_leaves_no_output(trained, tmp_path, command):
    good = write_csv(tmp_path / "good.csv", ROWS)
    bad = write_csv(tmp_path / "bad.csv", [*ROWS, ROWS[0] | {"age": "old"}])
    for arguments, message in [
        ((bad, tmp_path / "out.csv"), "line 602, column 'age'"),
        ((good, tmp_path / "out.txt"), "must end in .csv or .parquet"),
        ((good, bad), "exists; name another place, or add --overwrite"),
        ((good, good, "--overwrite"), "is among the inputs"),
        ((good, tmp_path / "out.csv", "--keep", "id"), "has no column 'id'"),
    ]:
        status, said = command("predict", trained / "bundle", *arguments)
        assert status == 2 and message in said
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.csv", "good.csv"]


def test_evaluate_agrees_with_the_run(trained, command):
    status, said = command("evaluate", trained / "run", trained / "valid.csv")
    found, own = json.loads(said), json.loads((trained / "run/result.json").read_text())["valid"]
    assert status == 0 and {key: found[key] for key in own} == pytest.approx(own, abs=1e-6)
    assert found["auc_interval"][0] < found["auc"] < found["auc_interval"][1]


def test_groups_and_slices_match_scikit_learn(trained, tmp_path, frame):
    path = write_csv(tmp_path / "rows.csv", ROWS)
    found = api.evaluate(trained / "bundle", path, group_by="age", slices=["user", "n"])
    groups = [rows for _, rows in frame.groupby("age") if rows.label.nunique() == 2]
    aucs = [roc_auc_score(rows.label, rows.score) for rows in groups]
    gauc = np.average(aucs, weights=[len(rows) for rows in groups])
    assert found["gauc"] == {"column": "age", "auc": pytest.approx(gauc), "groups": len(groups)}
    losses = {user: log_loss(rows.label, rows.score) for user, rows in frame.groupby("user")}
    by_user = {part["value"]: part["logloss"] for part in found["slices"]["user"]}
    assert by_user == pytest.approx(losses, abs=1e-6)
    assert [(p["value"], p["rows"]) for p in found["slices"]["n"][-2:]] == [("49", 1), (None, 550)]


def test_importance_finds_the_planted_fields(trained, tmp_path):
    path = write_csv(tmp_path / "rows.csv", make_rows(3000, seed=4))
    lost = {
        k: v["auc"]
        for k, v in api.evaluate(trained / "bundle", path, importance=True)["importance"].items()
    }
    assert lost["user"] > 0.1 and lost["price"] > 0.02 > max(abs(lost["tags"]), abs(lost["age"]))

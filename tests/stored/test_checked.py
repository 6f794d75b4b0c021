"""`v4/` holds prepared data 4, checkpoint 3, bundle 3, delta 2, `updates.json` 2 and profile 1.

`run` is a chain's second update, with `new.csv`. It has two tasks and a cross of ids that expire,
and it added one feature and dropped another. `delta` leads from the calibrated `base` to `fp32`,
which gave `scores.csv` for `next.csv`. Never make these again.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from ctrdist import JobError, Predictor, api
from ctrdist.prepare.shards import open_prepared, read_row_groups


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v4", tmp_path / "stored")


def test_the_bundle_the_delta_and_the_checkpoint_give_the_scores_that_they_gave(stored):
    api.patch(stored / "base", stored / "delta", stored / "patched")
    api.export(stored / "run", stored / "new delta", since=stored / "base")
    api.patch(stored / "base", stored / "new delta", stored / "new")
    expected = pd.read_csv(stored / "scores.csv")
    for bundle in ("fp32", "patched", "new"):
        predictor = Predictor(stored / bundle)
        assert predictor.encoder.generations
        for task, scores in predictor.predict(stored / "next.csv").items():
            assert scores == pytest.approx(expected[f"score_{task}"], rel=1e-5)


def test_the_chain_goes_on_with_its_held_out_rows_and_knows_the_rows_that_it_has_seen(stored):
    held_out = len(pd.read_parquet(stored / "run/held_out"))
    result = api.update(stored / "run", stored / "next.csv", stored / "next")
    assert result["rows_trained"] + result["valid"]["rows"] == 200 + held_out > 200
    with pytest.raises(JobError, match="seen before"):
        api.update(stored / "run", stored / "new.csv", stored / "again")


def test_its_prepared_data_opens(stored):
    (folder,) = (stored / "run/prepared").iterdir()
    splits = open_prepared(str(folder)).splits
    rows = {name: len(read_row_groups((s, 0) for s in own.shards)) for name, own in splits.items()}
    assert rows == {name: own.rows for name, own in splits.items()}
    assert rows["before"] == 200 and rows["before_valid"] == rows["valid"] > 0

"""`v3/` holds prepared data 3, checkpoint 2, bundle 2, and version 1 of deltas, counts and chains.

`run` is an update with `new.csv` that added a feature, with `tables.l2`. `fp32` is its calibrated
bundle, which gave `scores.csv`, and `delta` leads there from `base`. Never make these again.
"""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from ctrdist import Predictor, api
from ctrdist.prepare.shards import open_prepared, read_row_groups


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "v3", tmp_path / "stored")


def test_the_bundle_the_delta_and_the_checkpoint_give_the_scores_that_they_gave(stored):
    api.patch(stored / "base", stored / "delta", stored / "patched")
    api.export(stored / "run", stored / "new", calibrate=stored / "new.csv")
    expected = pytest.approx(pd.read_csv(stored / "scores.csv").score, abs=1e-5)
    for bundle in ("fp32", "patched", "new"):
        assert Predictor(stored / bundle).predict(stored / "new.csv") == expected


def test_the_chain_goes_on_with_its_counts(stored, capsys):
    rows = pd.read_csv(stored / "new.csv")
    result = api.update(stored / "run", stored / "new.csv", stored / "next")
    assert "already trained on" in capsys.readouterr().err
    assert (rows.user == "rare").sum() == 1 and result["ids"]["user"]["gained"] == 1


def test_its_prepared_data_opens(stored):
    (folder,) = (stored / "run/prepared").iterdir()
    splits = open_prepared(str(folder)).splits
    rows = {name: len(read_row_groups((s, 0) for s in own.shards)) for name, own in splits.items()}
    assert rows == {"train": 200, "before": 200}

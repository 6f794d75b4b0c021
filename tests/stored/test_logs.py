"""`v7/` holds checkpoint 6, bundle 5 and delta 4, with side tables, histories and an index.

In `ranker/` and `finder/`, `run` is an update of the model in `base`, and `delta` leads from that
to the bundle which gave `expected.csv` for `next.csv`. Never make these again.
"""

import numpy as np
import pandas as pd
import pytest

import ctrdist
from ctrdist import api
from tests.stored.test_hashed import copy_of


def models_in(folder):
    api.patch(folder / "base", folder / "delta", folder / "patched")
    return [ctrdist.load(folder / name) for name in ("patched", "run")]


def test_the_ranker_gives_the_scores_by_ids_that_it_gave(tmp_path):
    stored = copy_of("v7", tmp_path) / "ranker"
    for model in models_in(stored):
        scores = model.predictor.predict(stored / "next.csv")
        assert scores == pytest.approx(pd.read_csv(stored / "expected.csv").score, abs=1e-6)


def test_the_retrieval_model_gives_the_lists_that_it_gave_and_is_updated(tmp_path):
    stored = copy_of("v7", tmp_path) / "finder"
    expected = pd.read_csv(stored / "expected.csv")
    for model in models_in(stored):
        lists = model.recommend(stored / "next.csv", top=2)
        assert [int(item) for items in lists.items for item in items] == list(expected.item)
        assert np.ravel(lists.scores) == pytest.approx(list(expected.score), abs=1e-5)
    items = f"data.join.item={stored}/items.csv"
    assert api.update(stored / "run", stored / "next.csv", tmp_path / "next", items)["before"]

"""Markers of missing values, padding, and the order of slots."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrdist.errors import JobError
from ctrdist.features.hashing import text_keys
from ctrdist.features.padding import unpadded
from ctrdist.features.vocabulary import MISSING, UNSEEN
from ctrdist.formats.frames import as_array
from tests.features.test_encoder import encode
from tests.jobs import make_job
from tests.prepare.prepared import prepare, rows_of

HISTORY = {"kind": "sequence", "target": "item", "max_length": 4}
BAG = {"kind": "multi", "table": "item", "max_length": 4}
RAW = {"kind": "numeric", "buckets": [-500, -0.5, 0.5]}


def prepared_from(folder, rows, features, changes=None):
    """The rows are also the validation split, in which no id is hidden."""
    frame = pd.DataFrame(rows)
    if "label" not in frame:
        frame["label"] = frame.index % 2
    frame.to_parquet(path := str(folder / "rows.parquet"))
    files = {"data.train": path, "data.valid": path}
    job = make_job(folder, {"features": features} | files | (changes or {}), rows=1)
    return prepare(job).encoder(job), rows_of(prepare(job), "valid")


def test_a_marker_for_padding_touches_only_the_lists(tmp_path):
    values = [0, -1, -999, 3]
    rows = {"label": [0, -1, 5, 3], "item": values, "x": values, "past": [[3, 0, -1, 3]] * 4}
    features = {"item": {}, "x": RAW, "past": HISTORY}
    changes = {"task": "regression", "data.missing": [0, -1, -999]}
    _, found = prepared_from(tmp_path, rows, features, changes)
    assert found["label"] == [0, -1, 5, 3]
    assert [row == MISSING for row in found["id0"]] == [False, False, True, False]
    assert found["id1"] == [3, 2, MISSING, 4]
    assert found["id2"] == [[found["id0"][3]] * 2] * 4


def test_a_features_own_markers_replace_those_of_the_job(tmp_path):
    features = {"a": {}, "b": {"missing": "-"}, "x": RAW, "y": RAW | {"missing": [0, "?"]}}
    rows = {
        "a": ["?", "-", "0"],
        "b": ["?", "-", "0"],
        "x": ["?", "0", "-1"],
        "y": ["?", "0", "-1"],
    }
    _, found = prepared_from(tmp_path, rows, features, {"data.missing": ["?", 0, -1]})
    missing = [[row == MISSING for row in found[f"id{i}"]] for i in range(4)]
    assert missing == [[1, 0, 1], [0, 1, 0], [1, 0, 1], [1, 1, 0]]


@pytest.mark.parametrize("named", [{}, {"positive": 1}, {"positive": 1, "negative": 0}])
def test_a_marker_eats_no_click_label(tmp_path, named):
    changes = {"tasks": {"label": named}, "data.missing": [0, 1, "?"]}
    rows = {"label": ["0", "1", "?"], "a": list("xyz")}
    _, found = prepared_from(tmp_path, rows, {"a": {}}, changes)
    np.testing.assert_equal(found["label"], [0, 1, np.nan])


def histories(first_item):
    random = np.random.default_rng(0)
    items = np.arange(first_item, 9)
    return [random.permutation(items)[: 1 + n % 6].tolist() for n in range(48)], np.resize(
        items, 48
    )


@pytest.mark.parametrize("pad", [0, -1])
@pytest.mark.parametrize("in_front", [False, True])
@pytest.mark.parametrize("trained_on_padding", [False, True])
def test_padding_changes_no_history(tmp_path, pad, in_front, trained_on_padding):
    lists, items = histories(first_item=1)
    fills = [[pad] * (6 - len(ids)) for ids in lists]
    padded = [
        fill + ids if in_front else ids + fill for ids, fill in zip(lists, fills, strict=True)
    ]
    rows = {"item": items, "past": padded if trained_on_padding else lists}
    encoder, _ = prepared_from(tmp_path, rows, {"item": {}, "past": HISTORY})
    row_of = encode(encoder, item=range(9), past=[[]] * 9)["id0"]
    expected = [[row_of[item] for item in ids[-4:]] for ids in lists]
    assert encode(encoder, item=items, past=padded)["id1"] == expected


@pytest.mark.parametrize("table", [{}, {"hash_size": 1000}])
@pytest.mark.parametrize("feature", [HISTORY, BAG])
def test_an_item_0_stays_in_a_list_but_a_run_of_them_is_padding(tmp_path, table, feature):
    lists, items = histories(first_item=0)
    features = {"item": table, "past": feature | (table if feature is BAG else {})}
    encoder, found = prepared_from(tmp_path, {"item": items, "past": lists}, features)
    row_of = encode(encoder, item=range(9), past=[[]] * 9)["id0"]
    kept = slice(4) if feature is BAG else slice(-4, None)
    assert found["id1"] == [[row_of[item] for item in ids[kept]] for ids in lists]
    padded = encode(encoder, item=[1, 1], past=[[5, 0, 6, *[0] * 7], [*[0] * 7, 5, 0, 6]])
    assert padded["id1"] == [[row_of[5], row_of[0], row_of[6]]] * 2


def test_a_feature_with_its_own_markers_keeps_a_run_of_zeros(tmp_path):
    features = {"item": {}, "past": HISTORY | {"missing": []}}
    _, found = prepared_from(tmp_path, {"item": [0, 1], "past": [[1, 0, 0, 0]] * 2}, features)
    assert found["id1"][0] == [found["id0"][1], *[found["id0"][0]] * 3]


def test_the_first_sequence_decides_what_is_padding_beside_it(tmp_path):
    beside = {"kind": "sequence", "target": "kind", "beside": "past"}
    features = {"item": {}, "kind": {}, "past": HISTORY, "kinds": beside}
    rows = {"item": [1, 2], "kind": [0, 7], "past": [[1, 2, 0, 0]] * 2, "kinds": [[7, 0, 0, 0]] * 2}
    for changes in ({}, {"data.missing": 0}):
        _, found = prepared_from(tmp_path, rows, features, changes)
        assert found["id3"][0] == found["id1"][::-1] and min(found["id1"]) > UNSEEN


@given(st.lists(st.lists(st.sampled_from([0, 0, 5]), max_size=6), max_size=6), st.integers(1, 3))
def test_only_runs_at_the_ends_of_a_list_are_dropped(lists, shortest):
    expected = []
    for row, ids in enumerate(lists):
        runs = [list(run) for _, run in itertools.groupby(ids)]
        for number, run in enumerate(runs):
            if run[0] or len(run) < shortest or 0 < number < len(runs) - 1:
                expected += [(row, item) for item in run]
    flat = np.array([item for ids in lists for item in ids], int)
    rows = np.repeat(np.arange(len(lists)), np.array([len(ids) for ids in lists], int))
    keys = text_keys(as_array([str(item) for item in flat], "ids"))
    kept = unpadded(np.arange(len(flat)), keys, rows, {0: shortest})
    assert list(zip(rows[kept], flat[kept], strict=True)) == expected


def test_slots_are_the_same_in_any_order_unless_the_job_says_so(tmp_path):
    slots = {"kind": "multi", "pooling": "slots", "max_length": 6, "columns": "ids"}
    ids = ["7", "07", "10", "red", "68e10123", "blue"]
    cells = ["|".join(order) for order in itertools.permutations(ids)]
    features = {"sorted": slots, "placed": slots | {"sort_ids": False}}
    _, found = prepared_from(tmp_path, {"ids": cells}, features)
    assert [len(set(found[f"id{i}"])) for i in range(12)] == [1] * 6 + [6] * 6


def test_a_vector_takes_no_markers(tmp_path):
    with pytest.raises(JobError, match="`missing` does not apply to a vector"):
        make_job(tmp_path, {"features.image": {"kind": "vector", "missing": 0}})

"""Histories and vectors, from cells to encoded rows."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrdist import api
from ctrdist.config.load import check_job
from ctrdist.errors import JobError
from ctrdist.prepare.shards import read_row_groups

FEATURES = {
    "item": {},
    "category": {},
    "history": {"kind": "sequence", "target": "item", "max_length": 2},
    "kinds": {"kind": "sequence", "target": "category", "beside": "history"},
    "image": {"kind": "vector"},
}
ROWS = {
    "label": [0, 1, 0, 1, 0],
    "item": [1, 2, 3, 4, 5],
    "category": ["a", "b", "c", "a", "b"],
    "history": [[1, 2, 3], [], [4, 5, 0], [2], None],
    "kinds": [["a", "", "c"], [], ["a", "b", "c"], [""], None],
    "image": [[0.5, -1.0], [1e-7, 2.0], None, [3.0, 4.25], [np.nan, np.nan]],
}


def prepared(folder, rows, form="parquet", **data):
    frame = pa.table(rows).to_pandas()
    for name in ("history", "kinds", "image"):
        cells = [x if x is None else list(x) for x in rows[name]]
        if form == "joined":
            frame[name] = [x if x is None else "|".join(map(str, x)) for x in cells]
        elif form == "printed":
            frame[name] = pd.Series(cells, dtype=object)
    if form == "parquet":
        pq.write_table(pa.table(rows), folder / "rows")
    else:
        frame.to_csv(folder / "rows", index=False)
    tree = {"run_dir": folder / "run", "data": {"train": folder / "rows", "missing": 0, **data}}
    found = api.prepare(tree | {"features": FEATURES})
    return found, read_row_groups((uri, 0) for uri in found.splits["train"].shards).to_pydict()


@pytest.mark.parametrize("form", ["parquet", "joined", "printed", "numpy"])
def test_the_newest_ids_are_kept_side_by_side_on_their_targets_tables(tmp_path, form):
    summary, rows = prepared(tmp_path, ROWS, form)
    item, (a, b, c, *_) = dict(enumerate(rows["id0"], 1)), rows["id1"]
    assert rows["id2"] == [[item[2], item[3]], [], [item[4], item[5]], [item[2]], []]
    assert rows["id3"] == [[0, c], [], [a, b], [0], []]
    expected = [[0.5, -1], [1e-7, 2], [0, 0], [3, 4.25], [0, 0]]
    assert np.array_equal(rows["vector0"], np.float32(expected))
    assert summary.fields["history"]["cut_rows"] == 1 and summary.fields["image"]["missing"] == 0.4


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("image", [1.0, 2.0, 3.0], "column 'image'.* has 3 numbers, but the vector has 2"),
        ("image", [1.0, np.nan], "column 'image'.* has a gap"),
        ("image", [1.0, np.inf], "column 'image'.* is not a finite number"),
        ("kinds", ["a", "b"], "column 'kinds'.* one id for each id in 'history'"),
        ("kinds", None, "column 'kinds'.* one id for each id in 'history'"),
    ],
)
def test_a_bad_list_is_refused_by_its_column_or_set_aside(tmp_path, column, cell, message):
    rows = ROWS | {column: [cell, *ROWS[column][1:]]}
    with pytest.raises(JobError, match=f"row 1, {message}"):
        prepared(tmp_path, rows)
    summary, kept = prepared(tmp_path, rows, max_bad_share=0.3)
    assert summary.bad_rows == 1 and list(map(len, kept["id3"])) == [0, 2, 1, 0]
    assert kept["vector0"][2] == [3, 4.25]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"history": {"kind": "sequence"}}, "features.history: a sequence needs a `target`"),
        ({"history": {"kind": "sequence", "target": "itme"}}, "'history' .* did you mean 'item'"),
        ({"history": {"kind": "sequence", "target": "image"}}, "no categorical or multi field"),
        ({"kinds": FEATURES["kinds"] | {"beside": "item"}}, "'kinds' is beside 'item'"),
        ({"image": {"kind": "numeric", "dim": 3}}, "only if it has `buckets`"),
        ({"other": {"table": "item", "dim": 3}}, "share the table 'item'"),
        (
            {
                "at": {"train_only": True},
                "x": {"kind": "cross", "columns": ["at", "item"], "hash_size": 9},
            },
            "must be `train_only` too",
        ),
    ],
)
def test_features_that_do_not_fit_are_refused(features, message):
    with pytest.raises(JobError, match=message):
        check_job({"run_dir": "r", "data": {"train": "t"}, "features": FEATURES | features}, "job")

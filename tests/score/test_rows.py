"""A row's score depends on that row alone, and its cost on that row's size."""

import itertools
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrdist import Predictor, api
from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.formats.frames import as_array
from ctrdist.score import blocks
from ctrdist.score.drift import Drift
from tests.daily.test_update import day
from tests.features.test_types import column, encoder_of
from tests.jobs import make_job, make_rows, write_csv
from tests.rankers import ranker_rows
from tests.serve.test_requests import is_fast


@pytest.fixture(scope="module")
def ranker(ranker_bundle):
    return Predictor(ranker_bundle)


def without(rows, names):
    return [{key: value for key, value in row.items() if key not in names} for row in rows]


def clicks(predictor, *arguments):
    return predictor.predict(*arguments)["click"]


@pytest.mark.parametrize("key", ["user", "cart"])
def test_a_key_in_other_letters_is_read_beside_a_row_that_spells_it_right(ranker, key):
    rows = [row | {"cart": "1|2"} for row in ranker_rows(2)]
    respelled = without(rows, [key])[1] | {key.title(): rows[1][key]}
    assert clicks(ranker, [rows[0], respelled]) == pytest.approx(clicks(ranker, rows), abs=1e-6)


@pytest.mark.parametrize("key", ["user", "cart"])
def test_a_misspelt_key_is_refused_beside_a_right_one(ranker, key):
    rows = ranker_rows(2)
    misspelt = without(rows, [key])[1] | {f"{key}s": "1"}
    with pytest.raises(JobError, match=f"row 2, has no column '{key}'; did you mean '{key}s'"):
        ranker.predict([rows[0], misspelt])


@pytest.mark.parametrize("kind", ["categorical", "multi"])
def test_an_id_is_the_same_beside_an_id_of_any_other_type(tmp_path, kind):
    encoder = encoder_of(tmp_path, {"kind": kind, "hash_size": 10**6})
    ids = [7.5, True, 7, "a", 1e-7, -0.0, 123456789012345.5, np.float32(4.99), 2**70, None]
    values = [[value] for value in ids] if kind == "multi" else ids
    alone = [column(encoder, [value])[0] for value in values]
    for i, j in itertools.permutations(range(len(ids)), 2):
        assert column(encoder, [values[i], values[j]]) == [alone[i], alone[j]], (ids[i], ids[j])


@pytest.fixture(scope="module")
def bytes_and_commas(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    ids = [b"\xff\x00", b"\xfe", b"plain", bytes(15) + b"\x03"]
    rows = {"label": [0, 1, 1, 0] * 50, "id": ids * 50, "price": ["1,348", "1.348"] * 100}
    pq.write_table(pa.table(rows), folder / "rows.parquet")
    features = {"id": {}, "price": {"kind": "numeric", "decimal": ","}}
    data = {"train": str(folder / "rows.parquet"), "valid": None}
    api.train(job := make_job(folder, {"features": features, "data": data}))
    api.export(job.run_dir, folder / "bundle")
    return Predictor(folder / "bundle"), pa.table(rows)[:4]


def test_ids_of_bytes_score_as_in_a_file(bytes_and_commas):
    predictor, table = bytes_and_commas
    expected, drift = predictor.predict(table), Drift({})
    assert predictor.predict(table.to_pydict(), drift=drift) == pytest.approx(expected, abs=1e-6)
    for row, score in zip(table.to_pylist(), expected, strict=True):
        assert predictor.predict(row, drift=drift) == pytest.approx([score], abs=1e-6)
        shared = {"id": row.pop("id")}
        assert predictor.predict([row], shared, drift) == pytest.approx([score], abs=1e-6)
    assert drift.shares()["id"].unseen == 0


@pytest.mark.parametrize("form", [list, tuple])
def test_a_float_keeps_its_value_beside_text_with_a_decimal_comma(bytes_and_commas, form):
    predictor, _ = bytes_and_commas
    rows = form({"id": "plain", "price": price} for price in (1.348, "1,348", "1.348", 1348))
    small, small_text, large_text, large = predictor.predict(rows)
    assert (small, large) == pytest.approx((small_text, large_text), abs=1e-6)
    assert abs(small - large) > 1e-4


@pytest.mark.parametrize("form", [list, tuple, pd.DataFrame])
@pytest.mark.parametrize(
    "names",
    [("user", "price", "cart", "image"), ("category", "searches"), ("history_categories",)],
    ids=" ".join,
)
def test_shared_values_score_and_count_as_repeated_ones(ranker, monkeypatch, form, names):
    rows = ranker_rows(30, seed=2)
    rows = [
        row | {"history": f"{i % 7}|3|{i}", "history_categories": "c1|c3|c0"}
        for i, row in enumerate(rows)
    ]
    values = {"user": "new", "price": 2.5, "cart": "1|2|99", "image": [1, 2, 3], "category": "c1"}
    values |= {"searches": ["c1", "c4"], "history_categories": "c0|c3|c2"}
    shared = {name: values[name] for name in names}
    repeated, once = Drift({}), Drift({})
    expected = clicks(ranker, pd.DataFrame([row | shared for row in rows]), None, repeated)
    monkeypatch.setattr(blocks, "BLOCK_IDS", 15_000)  # a few rows to a block
    found = clicks(ranker, form(without(rows, names)), shared, once)
    assert found == pytest.approx(expected, abs=1e-5)
    assert once.shares() == repeated.shares()


@pytest.mark.parametrize("count", [2000, 10_000])
def test_a_shared_value_is_encoded_once_at_any_size(ranker, monkeypatch, count):
    hashed, text_keys = [], cells.text_keys
    monkeypatch.setattr(cells, "text_keys", lambda x: hashed.append(x.nbytes) or text_keys(x))
    shared = without(ranker_rows(1), ["item"])[0]
    shared |= {"user": "u" * 300_000, "history": [7] * 2000, "history_categories": ["c2"] * 2000}
    scores = clicks(ranker, [{"item": 3}] * count, shared)
    assert sum(hashed) < 500_000
    assert scores == pytest.approx(clicks(ranker, [shared | {"item": 3}]).repeat(count), abs=1e-5)


@pytest.mark.parametrize("form", [list, tuple])
def test_a_long_shared_history_is_attended_to_in_bounded_blocks(ranker, form):
    shared = without(ranker_rows(1), ["item"])[0] | {"searches": ["c1"] * 2000}
    sizes = [len(block) for block in ranker.block_logits(form([{"item": 3}] * 100), shared)]
    assert sum(sizes) == 100 and max(sizes) * 2000 <= blocks.BLOCK_IDS


def test_no_rows_with_shared_values_get_no_scores(ranker):
    assert len(clicks(ranker, [], {"user": "u1", "searches": "c1", "image": None})) == 0


def test_a_long_shared_sequence_beside_short_ones_is_refused_before_it_is_copied(ranker):
    rows = without(ranker_rows(1), ["history"]) * 2000
    with pytest.raises(JobError, match="'history' in `shared` is read beside"):
        ranker.predict(rows, {"history": "1|" * 100_000})


def test_keys_that_the_model_does_not_read_cost_no_memory_in_other_rows(ranker):
    rows = tuple(row | {f"note {i}": 1} for i, row in enumerate(ranker_rows(1) * 3000))
    ranker.predict(rows[:1])
    tracemalloc.start()
    try:
        ranker.predict(rows)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3000 * 3000  # a pointer for each row and key would take eight times that


def test_dicts_inside_cells_are_refused_before_arrow_makes_a_field_of_each_key(ranker):
    rows = [row | {"cart": [{f"k{i}": 1}]} for i, row in enumerate(ranker_rows(3))]
    with pytest.raises(JobError, match="'cart' has a dict inside a cell"):
        ranker.predict(rows)


def test_the_columns_of_added_features_may_be_absent_and_count_as_missing(tmp_path):
    added = {"hint": "{}", "size": "{kind: numeric}", "image": "{kind: vector}"}
    added |= {"seen": "{kind: sequence, target: user}"}
    overrides = [f"features.{name}={feature}" for name, feature in added.items()]
    api.train(job := make_job(tmp_path, {"data.valid": None}))
    api.update(job.run_dir, day(tmp_path, 1), tmp_path / "new", *overrides)
    api.export(tmp_path / "new", bundle := tmp_path / "bundle")
    predictor, rows = Predictor(bundle), [row | {"user": "u1"} for row in make_rows(5)]
    expected = pytest.approx(predictor.predict([r | dict.fromkeys(added) for r in rows]), abs=1e-6)
    path, candidates = write_csv(tmp_path / "old.csv", rows), without(rows, ["user"])
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    table = pa.table({name: as_array(values, name) for name, values in columns.items()})
    requests = [(form, None) for form in (rows, tuple(rows), columns, table, path)]
    requests += [(form(candidates), {"user": "u1"}) for form in (list, pd.DataFrame)]
    for form, shared in requests:
        drift = Drift({})
        assert predictor.predict(form, shared, drift) == expected
        shares = {name: drift.shares()[name] for name in added}
        assert {(share.rows, share.missing) for share in shares.values()} == {(5, 1)}
    assert is_fast(predictor, rows)
    api.predict(bundle, path, tmp_path / "scores.csv")
    assert pd.read_csv(tmp_path / "scores.csv")["score"].to_numpy() == expected
    hinted = rows[1] | {"Hint": "b"}
    alone = predictor.predict([rows[1] | dict.fromkeys(added) | {"hint": "b"}])[0]
    assert predictor.predict([rows[0], hinted])[1] == pytest.approx(alone, abs=1e-6)
    assert alone != predictor.predict(rows)[1]
    with pytest.raises(JobError, match="no column 'user'"):
        predictor.predict(candidates)

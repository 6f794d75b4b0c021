"""The fast path and the ONNX recipe take and refuse what the encoder does, and give its ids."""

import datetime
import decimal
import random
import uuid

import numpy as np
import pyarrow as pa
import pytest

from ctrdist.features.hashing import text_keys
from ctrdist.features.stacked import Request, StackedEncoder, Unusual
from ctrdist.formats.frames import as_array
from ctrdist.loading.batch import dense_features
from tests.features.doors import assert_recipe_agrees, encoded_rows, encoder_for, recipe_of

SINGLE_499 = float(np.float32(4.99))
WORDS = [
    *("", " ", "?", "a", " a", "é", "7", "07", "7.0", "+7", "7.", "-0", "0", "-1", "-1.0"),
    *("True", "false", "NaN", "-nan", "nan(1)", "NA", "null", "inf", "-Infinity", "1e39", "1e999"),
    *("1e-07", "1e-7", "0.0000001", "1E-7", "1.5e+10", "4.99", repr(SINGLE_499), "0.1"),
    *("1", "3", "1_0", "0x1F"),
    *("1.0000000116860974e-07", "0.10000000149011612", "-99.9", "-99.9000015258789", "25", "٣"),
    *("1,5", "1.348,50", "1.348", "1.7000001e9", "1700000128", "12345678901234567890"),
    *("2024-01-01T01:00:00Z", "2024-01-01 01:00:00.000", "2024-01-01 01:00:00", "01:00:00.50"),
    *("2024-01-01T00:00:00", "2024-01-01", "2024-01-01T01:00:00+05:30", "2024-01-01T01:00:00\n"),
]  # fmt: skip
PRINTED = [
    *("[7, 1]", "[7 1]", "[3. 7. nan]", "{3,7}", "(3,)", "[]", "set()", "[UNK]", "[a, b]"),
    *("[1 2 ... 9]", "['a', \"é\"]", "{'a': 0.5}", "[('a', 0.5)]", '[["a", 0.5], ["7", 2]]'),
    *("[np.int64(3), None]", "[1.01000e+02]", "[3.00000000e+00 1.23456789e+09]"),
    *("[1,2,3]", "[1, 2]", "['\\xe9', '\\N']"),
    *("[1]|[a]", "0|0|0|7|3", "7|0", "3|-1|-1|-1", "1 2", "nan|nan", "1|nan", "a:|7:2", ":3", "|"),
]  # fmt: skip
KNOWN = ["a", "7", "1", "3", "true", "4.99", "0.0000001", "2024-01-01 01:00:00", "2024-01-01", "0"]
KNOWN_AS_WRITTEN = [*KNOWN, "1e-07", "2024-01-01T01:00:00Z", "[1, 2]"]

MARKED = {"missing": ["?", "-1", "-99.9", "inf", "0.0000001"]}
HASHED = {"hash_size": 1000}
NUMERIC = {"kind": "numeric"}
SINGLE_VALUED = {
    "counted": {},
    "counted with markers": MARKED,
    "hashed": HASHED,
    "hashed with markers": HASHED | MARKED,
    "hashed as written": HASHED | {"hash_spelling": None},
    "hashed as written with markers": HASHED | MARKED | {"hash_spelling": None},
    "log": NUMERIC,
    "standard": NUMERIC | MARKED | {"scale": "standard"},
    "comma": NUMERIC | {"decimal": ",", "scale": "none", "missing": "1,5"},
    "bounds": NUMERIC | {"buckets": [0.1, SINGLE_499, 4.99, 25, 1_700_000_128]},
    "log squared": NUMERIC | {"buckets": "log_squared"},
}
BAG = {"kind": "multi"}
SEQUENCE = {"kind": "sequence", "target": "k"}
LISTS = {
    "bag": BAG,
    "plain bag": BAG | HASHED | {"printed_lists": False, "separator": " ", "max_length": 2},
    "pairs": BAG | {"value_separator": ":", "pooling": "mean"},
    "values": BAG | MARKED | {"values": "d"},
    "slots": BAG | {"pooling": "slots", "max_length": 3},
    "range": BAG | HASHED | {"id_range": [1, 8], "sort_ids": True},
    "sequence": SEQUENCE | {"max_length": 2},
    "beside": SEQUENCE | {"beside": "d"},
    "vector": {"kind": "vector", "length": 2},
}


def encoder_of(feature, is_old):
    """The feature reads the column c. A hashed field is crossed with it, if it can be."""
    features = {"c": feature, "k": {"columns": "key"}}
    if feature.get("beside"):
        features["d"] = SEQUENCE
    if feature in SINGLE_VALUED.values() and (feature.get("buckets") or "kind" not in feature):
        features["x"] = {"kind": "cross", "columns": ["c", "k"], "hash_size": 1000}
    keys = np.sort(text_keys(pa.array(KNOWN_AS_WRITTEN if is_old else KNOWN)))
    fitted = {"vocabulary/k": keys, "moments/c": np.array([0.3, 1e-3])}
    if "hash_size" not in feature:
        fitted["vocabulary/c"] = keys
    if feature.get("scale") != "standard":
        del fitted["moments/c"]
    return encoder_for(features, fitted, legacy=["spelling"] if is_old else [])


def drawn_list(draw):
    items = [draw.choice(WORDS) for _ in range(draw.randrange(1, 4))]
    if draw.random() < 0.3:
        items = [f"{item}:{draw.choice(WORDS)}" for item in items]
    return draw.choice(["{}", "{}", "{}", "[{}]"]).format(draw.choice(["|", "|", ", "]).join(items))


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "old spelling"])
@pytest.mark.parametrize("name", [*SINGLE_VALUED, *LISTS])
def test_the_recipe_reads_each_text_as_the_encoder_does(tmp_path, name, is_old):
    draw = random.Random(name)
    cells = WORDS + PRINTED
    if name in LISTS:
        cells += [drawn_list(draw) for _ in range(60)]
    rows = [{"c": cell, "d": draw.choice([cell, "1", "2|0.5"]), "key": "a"} for cell in cells]
    encoder = encoder_of((SINGLE_VALUED | LISTS)[name], is_old)
    assert_recipe_agrees(encoder, recipe_of(encoder, tmp_path), rows)


@pytest.mark.parametrize(
    ("name", "text", "same"),
    [
        ("counted", "2024-01-01T01:00:00Z", "2024-01-01 01:00:00"),
        ("counted", "1e-07", "0.0000001"),
        ("bag", "[7, 1]", "7|1"),
    ],
)
def test_the_recipe_finds_an_id_in_another_spelling(tmp_path, name, text, same):
    recipe = recipe_of(encoder_of((SINGLE_VALUED | LISTS)[name], is_old=False), tmp_path)
    given, usual = (recipe.inputs({"c": cell, "key": "a"}) for cell in (text, same))
    ids = "ids0" if name == "bag" else "ids"
    assert given[ids].tolist() == usual[ids].tolist() and given[ids].min() > 1


VALUES = [
    *WORDS, None, float("nan"), float("inf"), True, False, 0, -1, 7, 7.0, -0.0, 25, 4.99,
    SINGLE_499, 1e-7, 1.348, -99.9, 1e30, 1e39, 2**53 + 1, 2**70, np.float32(4.99), np.int64(7),
    np.str_("a"), b"a", b"\xff", uuid.UUID(int=3).bytes, uuid.UUID(int=3), decimal.Decimal("7.00"),
    datetime.datetime(2024, 1, 1, 1),
]  # fmt: skip


def alone(encoder, value):
    """The row's ids and numbers, or None if it is refused."""
    (row,) = encoded_rows(encoder, {"c": as_array([value], "c"), "key": ["a"]})
    if row is None:
        return None
    columns = {name: row[name].chunk(0) for name in row.column_names}
    ids = [columns[lookup.ids][0].as_py() for lookup in encoder.layout.lookup_columns]
    return ids, dense_features(columns, encoder.layout, 1)[0].tolist()


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "old spelling"])
@pytest.mark.parametrize("name", SINGLE_VALUED)
def test_the_fast_path_gives_each_value_what_it_gets_alone(name, is_old):
    encoder = encoder_of(SINGLE_VALUED[name], is_old)
    stacked, draw = StackedEncoder(encoder), random.Random(name)
    expected = [alone(encoder, value) for value in VALUES]
    places = range(len(VALUES))
    requests = [[i] for i in places] + [draw.sample(places, 2) for _ in range(200)]
    taken = 0
    for request in requests:
        rows = [{"c": VALUES[i], "key": "a"} for i in request]
        try:
            encoded = stacked.encode(Request(rows, {}, len(rows)))
        except Unusual:
            continue
        stacked.add_crosses(encoded.ids)
        results = list(zip(encoded.ids.T.tolist(), encoded.numbers.tolist(), strict=True))
        assert results == [expected[i] for i in request], rows
        taken += 1
    assert taken > len(requests) / 4

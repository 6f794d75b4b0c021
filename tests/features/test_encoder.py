import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctrdist.features.encoder import Encoder
from ctrdist.features.hashing import distinct, sketch, text_keys
from ctrdist.features.vocabulary import MISSING, UNSEEN
from ctrdist.formats.files import Chunk
from ctrdist.formats.parse import parse
from tests.jobs import make_job, write_csv
from tests.prepare.prepared import prepare


def encode(encoder, **columns):
    return encoder.encode(
        parse(Chunk("rows", pa.table(columns)), encoder.columns, "label")
    ).to_pydict()


def fitted_on(folder, values, feature):
    write_csv(
        folder / "train.csv", [{"label": i % 2, "a": v, "b": 1} for i, v in enumerate(values)]
    )
    write_csv(folder / "valid.csv", [{"label": 1, "a": 77, "b": 1}] * 9)
    job = make_job(folder, {"features": {"a": feature, "b": {}}})
    return prepare(job).encoder(job)


def test_stored_ids_never_change(tmp_path):
    """Prepared data, checkpoints and bundles of every release rest on these values."""
    features = {
        "a": {"hash_size": 1_000_000},
        "n": {"kind": "numeric", "buckets": "log_squared"},
        "both": {"kind": "cross", "columns": ["a", "n"], "hash_size": 1_000_000},
    }
    encoder = Encoder(make_job(tmp_path, {"features": features}), {})
    texts = ["68fd1e64", "7", "café", "18446744073709551615", None]
    assert encode(encoder, a=texts, n=[-5, 0, 2, 1000, None]) == {
        "id0": [579678, 480192, 877948, 213705, 0],
        "id1": [1, 4, 6, 53, 0],
        "id2": [929449, 405466, 760973, 722023, 652448],
    }
    assert text_keys(pa.array(texts[:2])).tolist() == [-7753577667468321959, 8857979822077535623]


@given(st.text("abcdé12_-", min_size=1))
def test_a_key_is_fnv_1a_with_a_splitmix_finish(text):
    state = 0xCBF29CE484222325
    for byte in text.encode():
        state = (state ^ byte) * 0x100000001B3 % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        state = (state ^ state >> shift) * factor % 2**64
    assert int(text_keys(pa.array([text]))[0]) % 2**64 == state


def test_an_id_is_the_same_as_a_number_or_as_text_and_never_a_float(tmp_path):
    encoder = Encoder(make_job(tmp_path, {"features": {"a": {"hash_size": 2**31 - 1}}}), {})
    forms = ([7], ["7"], [7.0], ["7.0"], [" 7 "], pa.array([7], pa.uint8()))
    assert len({encode(encoder, a=form)["id0"][0] for form in forms}) == 1
    large = encode(encoder, a=[2**62, 2**62 + 1])["id0"]
    assert large == encode(encoder, a=[str(2**62), str(2**62 + 1)])["id0"] and len(set(large)) == 2
    assert len(set(encode(encoder, a=["7", "07", "7e0", "70"])["id0"])) == 4


def test_a_vocabulary_holds_the_frequent_values_of_the_training_split(tmp_path):
    encoder = fitted_on(tmp_path, ["x", "x", "y", "z", "z", ""], {"min_count": 2})
    x, z, *others = encode(encoder, a=["x", "z", "y", "77", "", None], b=[1] * 6)["id0"]
    assert {x, z} == {2, 3} and others == [UNSEEN, UNSEEN, MISSING, MISSING]


def test_counts_become_the_buckets_of_their_squared_logarithm(tmp_path):
    encoder, counts = (
        fitted_on(tmp_path, [1, 2], {"kind": "numeric", "buckets": "log_squared"}),
        range(3000),
    )
    ids = encode(encoder, a=counts, b=[1] * 3000)["id0"]
    buckets = [("small", x) if x <= 2 else ("large", int(math.log(x) ** 2)) for x in counts]
    assert len(set(zip(ids, buckets, strict=True))) == len(set(ids)) == len(set(buckets))


def test_quantile_buckets_are_equally_full(tmp_path):
    encoder = fitted_on(tmp_path, range(100), {"kind": "numeric", "buckets": 4})
    assert np.bincount(encode(encoder, a=range(100), b=[1] * 100)["id0"]).tolist() == [0, *[25] * 4]


@pytest.mark.parametrize(
    ("scale", "expected"),
    [
        ("log", [-math.log(4), math.log(4), 0, 0]),
        ("standard", [-5, 1, 0, 0]),
        ("none", [-3, 3, 0, 0]),
    ],
)
def test_numbers_reach_the_model_finite(tmp_path, scale, expected):
    encoder = fitted_on(tmp_path, [1, 3], {"kind": "numeric", "scale": scale})
    assert encode(encoder, a=["-3", "3", "NaN", ""], b=[1] * 4)["x0"] == pytest.approx(expected)


def test_a_decimal_comma_applies_to_text_and_not_to_typed_numbers(tmp_path):
    feature = {"kind": "numeric", "decimal": ",", "scale": "none", "missing": "-1,5"}
    encoder = Encoder(make_job(tmp_path, {"features": {"a": feature, "b": {"hash_size": 9}}}), {})
    texts = ["1.348,50", " -0,25", "1.348", "7", "1,5e3", "-1,50", "NA"]
    assert encode(encoder, a=texts, b=texts)["x0"] == [1348.5, -0.25, 1348, 7, 1500, 0, 0]
    assert encode(encoder, a=[1.125, -1.5], b=[1, 1])["x0"] == [1.125, 0]
    wrong = ["1.5", "1,348.50", "0.348", "1,2,3"]
    encoder.read(raw := parse(Chunk("rows", pa.table({"a": wrong, "b": wrong})), ["a", "b"], ""))
    assert [row.value for row in raw.bad] == wrong


def test_a_bag_is_cut_at_its_limit_and_may_take_its_values_from_a_column(tmp_path):
    feature = {"kind": "multi", "hash_size": 99, "values": "w", "max_length": 2, "pooling": "mean"}
    encoder = Encoder(make_job(tmp_path, {"features": {"a": feature}}), {})
    rows = encode(encoder, a=[[1, 2, 3], [], [2]], w=[[2.0, 4, 6], [], [5.0]])
    assert rows["value0"] == [[1, 2], [], [5]] and rows["id0"][0][1:] == rows["id0"][2]


def test_fields_that_share_a_table_share_its_ids(tmp_path):
    write_csv(tmp_path / "train.csv", [{"label": n, "a": "x", "b": "y|z"} for n in (0, 1)])
    features = {"a": {"table": "t"}, "b": {"kind": "multi", "table": "t"}}
    job = make_job(tmp_path, {"features": features, "data.valid": None})
    rows = encode(encoder := prepare(job).encoder(job), a=["z"], b=["z"])
    assert encoder.layout.tables == {"t": 5} and rows["id1"] == [rows["id0"]] != [[UNSEEN]]


@pytest.mark.parametrize("count", [0, 10, 1000, 200_000])
def test_the_sketch_counts_distinct_values(count):
    keys = text_keys(pa.array(np.arange(2 * count) // 2).cast(pa.string()))
    assert distinct(sketch(keys)) == pytest.approx(count, rel=0.08)

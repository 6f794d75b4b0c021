"""A row gets the same ids and numbers, whatever its types and however it travels."""

import contextlib
import datetime
import decimal
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrdist import Predictor, api
from ctrdist.config.load import load_job
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.hashing import hashed_ids, text_keys
from ctrdist.formats.frames import as_files
from ctrdist.formats.parse import parse
from ctrdist.suggest.reading import chunks_in
from tests.features import forms
from tests.jobs import make_job, make_rows, train
from tests.prepare.prepared import prepare, rows_of


def maybe(values):
    return st.none() | (st.sampled_from(values) if isinstance(values, list) else values)


WORDS = ["a", "b c", "it's", 'say "x"', "é\\", "7", "x,y"]
MARCH = datetime.datetime(2024, 3, 1)
ROW = st.fixed_dictionaries(
    {
        "site": maybe([0, 7, -3, 2**40]),
        "page": maybe(WORDS),
        "user": maybe([uuid.UUID(int=3), *(uuid.uuid5(uuid.NAMESPACE_OID, w) for w in "ab")]),
        "when": maybe([MARCH + datetime.timedelta(seconds=s) for s in (0, 3600, 0.25)]),
        "rating": maybe([4.3, 0.1, 5.0]),
        "price": maybe([0.0, 0.7, 4.99, 8.99, 17.99, -1.1]),
        "flag": maybe([True, False]),
        "history": maybe(st.lists(st.integers(0, 9), max_size=6)),
        "words": maybe(st.lists(st.sampled_from(WORDS), max_size=3)),
        "tags": maybe(
            st.dictionaries(st.sampled_from(WORDS), st.sampled_from([0.1, 2.0]), max_size=2).map(
                lambda tags: list(tags.items())
            )
        ),
    }
)


def encode(encoder, rows):
    """What the predictor does."""
    raws = [
        parse(c, encoder.columns, "") for c in chunks_in(rows, encoder.job.data, encoder.columns)
    ]
    tables = [encoder.encode(raw) for raw in raws]
    for raw in raws:
        raw.refuse_bad_rows()
    return pa.concat_tables(tables).to_pydict()


@settings(max_examples=12)
@given(st.lists(ROW, min_size=6, max_size=14))
def test_every_form_of_a_table_gives_the_same_encoded_rows(tmp_path_factory, rows):
    folder, expected, encoders = tmp_path_factory.mktemp("forms"), None, []
    rows = [{"label": number % 2} | row for number, row in enumerate(rows)]
    sources = dict(forms.files(rows, folder))
    sources |= {
        name: make(rows)
        for name, make in (forms.TABLES | forms.IN_MEMORY).items()
        if name not in sources
    }
    for name, source in sources.items():
        changes = {"features": forms.FEATURES, "data.valid": None}
        changes["legacy"] = ["untrained_unseen"]  # so that training rows keep all their ids
        job = make_job(
            folder, changes | {"data.train": as_files(source, f"{folder}/stored")}, rows=1
        )
        found = rows_of(prepared := prepare(job))
        expected = expected or found
        assert found == expected, name
        encoders.append(prepared.encoder(job))
    del expected["label"]
    for encoder in encoders[:2]:  # fitted on float32, and on float64
        for name, source in sources.items():
            assert encode(encoder, source) == expected, name


@pytest.mark.parametrize("trained_on", ["typed", "joined"])
def test_the_predictor_scores_every_form_alike(tmp_path, trained_on):
    rows = [
        {
            **{"label": n % 2, "site": n % 5, "page": "p", "when": MARCH, "rating": 4.3},
            **{"user": uuid.uuid5(uuid.NAMESPACE_OID, str(n % 10)), "flag": True},
            **{"price": [4.99, 8.99, 17.99][n % 3], "history": [n % 4, 7][: n % 3], "words": ["a"]},
            "tags": [(f"t{n % 4}", 0.5), ("any", 1.0)],
        }
        for n in range(60)
    ]
    paths = dict(forms.files(rows, tmp_path))
    changes = {"features": forms.FEATURES, "data.train": str(paths[trained_on]), "data.valid": None}
    train(job := make_job(tmp_path, changes))
    api.export(job.run_dir, tmp_path / "bundle")
    predictor = Predictor(tmp_path / "bundle")
    expected = predictor.predict(rows)
    for source in (*paths.values(), *(make(rows) for make in forms.IN_MEMORY.values())):
        assert (predictor.predict(source) == expected).all()
    assert predictor.predict(forms.IN_MEMORY["dicts"](rows)[1]) == pytest.approx(expected[1])
    assert len(set(expected)) > 20 and predictor.drift.shares()["user"].unseen == 0
    assert predictor.encoder.layout.tables["user"] == 2 + 10


NUMBERS = [pa.int8(), pa.uint64(), pa.float16(), pa.float32(), pa.duration("s"), pa.bool8()]
NUMBERS += [pa.decimal32(5, 1), pa.decimal256(40, 3), pa.bool_(), pa.null()]
TIMES = [
    pa.date32(),
    pa.date64(),
    pa.time32("s"),
    pa.time64("ns"),
    pa.timestamp("ns", "Asia/Tokyo"),
]
LISTS = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda kind: pa.list_(kind, 1)]


def one_of(kind):
    value = decimal.Decimal(1) if pa.types.is_decimal(kind) else True if kind == pa.bool_() else 1
    return pa.array([None if kind == pa.null() else value, None], kind)


ARRAYS = {
    "number": [
        *map(one_of, NUMBERS),
        *(pa.array(["1", None], t) for t in (pa.string_view(), pa.binary(1), pa.json_())),
        pc.run_end_encode(pa.array([1, 1])),
        pa.array(["1", "2"], pa.large_string()).dictionary_encode(),
        pa.ExtensionArray.from_storage(pa.opaque(pa.int8(), "a", "b"), one_of(pa.int8())),
    ],
    "id": [
        *map(one_of, TIMES),
        *(pa.array([b"\xff" * 16, None], t) for t in (pa.uuid(), pa.binary(16), pa.binary_view())),
        pa.array([b"\xff\x00", b"\xfe"]),
        pa.array([2**50, 0], pa.timestamp("s")),
    ],
    "list": [
        *(pa.array([[1], None], kind(pa.int8())) for kind in LISTS),
        pa.array([[[b"\xff"], None], []]),
        pa.array([[None], []]),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3))),
        pa.array([[("a", 1)], None], pa.map_(pa.string(), pa.int8())),
    ],
    "nothing": [
        pa.array([{"a": 1}, None]),
        pa.array([[{"a": 1}], None]),
        pa.array([[("a", [1])], None], pa.map_(pa.string(), pa.list_(pa.int8()))),
        pa.array([(1, 1, 1), None], pa.month_day_nano_interval()),
        pa.UnionArray.from_sparse(
            pa.array([0, 1], "int8"), [pa.array([1, 2]), pa.array(["a", "b"])]
        ),
        pa.UnionArray.from_dense(
            pa.array([0, 0], "int8"), pa.array([0, 1], "int32"), [pa.array([1, 2])]
        ),
    ],
}
READS = {"numeric": {"number"}, "categorical": {"number", "id"}, "multi": {"number", "id", "list"}}
CASES = [pytest.param(k, a, id=str(a.type)) for k, arrays in ARRAYS.items() for a in arrays]


def encoder_of(tmp_path, feature, vocabulary=(), **changes):
    job = make_job(
        tmp_path,
        {"features": {"c": feature, "k": {"columns": "key", "hash_size": 2}}} | changes,
        rows=1,
    )
    return Encoder(job, {"vocabulary/c": np.sort(text_keys(pa.array(vocabulary, pa.binary())))})


def column(encoder, values, name="id0"):
    return encode(encoder, {"c": values, "key": [1] * len(values)})[name]


@pytest.mark.parametrize(("holds", "array"), CASES)
def test_each_arrow_type_is_read_or_refused_by_column(tmp_path, holds, array):
    for kind, readable in READS.items():
        feature = {"kind": kind} | ({"value_separator": "="} if kind == "multi" else {})
        encoder = encoder_of(tmp_path, feature)
        if holds in readable:
            assert len(column(encoder, array)) == 2
        else:
            with pytest.raises(JobError, match="column 'c'"):
                column(encoder, array)


@pytest.mark.parametrize(("holds", "array"), CASES)
def test_no_type_ends_a_command_in_a_traceback(trained, tmp_path, command, holds, array):
    table = pa.Table.from_pylist(make_rows(2)).append_column("c", array)
    try:
        pq.write_table(table, path := tmp_path / "rows.parquet")
    except pa.ArrowException:  # Parquet has no such type
        with (
            pytest.raises(JobError, match="'c'") if holds == "nothing" else contextlib.nullcontext()
        ):
            as_files(table, f"{tmp_path}/stored")
        return
    bundle, job = trained / "bundle", tmp_path / "job.yaml"
    assert command("init", path, "-o", job)[0] == command("prepare", job)[0] == 0
    assert command("predict", bundle, path, tmp_path / "out.parquet", "--keep", "c")[0] == 0
    for arguments in (
        ("predict", bundle, path, tmp_path / "out.csv", "--keep", "c"),
        ("evaluate", bundle, path, "--slice", "c"),
        ("init", path, "-o", tmp_path / "other.yaml", "--label", "c"),
        *(("prepare", job, "features.c=null", f"data.{key}=c") for key in ("label", "weight")),
    ):
        status, said = command(*arguments)
        assert status == 0 or (status == 2 and ("'c'" in said or "--keep" in said)), said


@pytest.mark.parametrize(
    "values",
    [
        [1, "a", None],
        [2**70, pd.NA, 1],
        [b"a", 1, float("nan")],
        [[1, "a"], None, (2,)],
        pl.Series([uuid.UUID(int=1), 1, None], dtype=pl.Object),
        pl.Series([2**70, 1, None], dtype=pl.Int128),
        pd.Series(["a", "b", None], dtype="category"),
        pd.Series([1.0, np.nan, 2.0], dtype="Sparse"),
    ],
    ids=lambda values: str(list(values)),
)
def test_python_values_of_mixed_types_are_read_as_their_text(tmp_path, values):
    def text(value):
        if isinstance(value, list | tuple):
            return "|".join(map(text, value))
        return "" if pd.isna(value) else value.decode() if isinstance(value, bytes) else str(value)

    encoder = encoder_of(tmp_path, {"kind": "multi", "hash_size": 10**6})
    assert column(encoder, values) == column(encoder, [text(value) for value in values])


@pytest.mark.parametrize("values", [[[1], "a"], ["\ud800"], [{"a": 1}, np.array(3)]], ids=ascii)
def test_python_values_that_arrow_cant_hold_are_refused_by_column(tmp_path, values):
    with pytest.raises(JobError, match="column 'c'"):
        column(encoder_of(tmp_path, {"kind": "multi"}), values)


@pytest.mark.parametrize(
    ("cell", "same"),
    [
        ("[3 7]", "3|7"),
        ("[3. 7. nan]", "3|7"),
        ("{3,7}", "3|7"),
        ("(3,)", "3"),
        ("[np.int64(3), None]", "3"),
        ("['a' \"b'\"\n 'c']", "a|b'|c"),
        ("[]", ""),
        ("set()", ""),
        ("[1.01000e+02 1.23456e+05 nan]", "101|123456"),
        ("[sale] shoes, red [new]", ["[sale] shoes, red [new]"]),
        ("(age,30)", ["(age,30)"]),
        ("[UNK]", ["[UNK]"]),
        ("[1]|[a, b]", ["[1]", "[a, b]"]),
    ],
)
def test_printed_lists(tmp_path, cell, same):
    encoder = encoder_of(tmp_path, {"kind": "multi", "hash_size": 10**6})
    assert column(encoder, [cell]) == column(encoder, [same])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("[1 2 ... 9]", "cut short"),
        ("[a, b]", "not in quotes"),
        ("{a -> 0.5}", "not in quotes"),
        ("[3.00000000e+00 1.23456789e+09]", "lost digits"),
        ("{'a': 1}", "value_separator"),
    ],
)
def test_an_ambiguous_printed_list_is_a_bad_row(tmp_path, cell, message):
    with pytest.raises(JobError, match=f"row 2, column 'c'.*{message}"):
        column(encoder_of(tmp_path, {"kind": "multi"}), ["[1]", cell])


@pytest.mark.parametrize(
    ("bound", "values", "buckets"),
    [
        (1_700_000_000, [1_699_999_999, 1_700_000_000], [1, 2]),
        (40.712812, [40.712811, 40.712812], [1, 2]),
        (0.5, [0.49999999999, 0.5], [1, 2]),
        (0.7, np.float32([0.7, 0.6999999]), [2, 1]),
        (float(np.float32(0.1)), ["0.1", "0.09999999"], [2, 1]),
        (1_700_000_128, ["1.7000001e9", "1700000127"], [2, 1]),
    ],
)
def test_a_value_beside_a_boundary_keeps_its_side(tmp_path, bound, values, buckets):
    assert column(encoder_of(tmp_path, {"kind": "numeric", "buckets": [bound]}), values) == buckets


def test_the_mark_of_a_missing_number_is_found_in_float32(tmp_path):
    encoder = encoder_of(tmp_path, {"kind": "numeric", "buckets": [0]}, **{"data.missing": "-99.9"})
    assert column(encoder, np.float32([-99.9, -99.8])) == [0, 1]


@pytest.mark.parametrize(
    ("array", "spelled"),
    [
        (pa.array([b"\xff" * 16]), b"\xff" * 16),
        (pa.array([MARCH]), b"2024-03-01 00:00:00.000000"),
        (pa.array([decimal.Decimal(0)], pa.decimal128(38, 10)), b"0E-10"),
        (pa.array([b"abc".ljust(16, b"\0")], pa.binary(16)), b"abc"),
    ],
)
def test_hashes_and_vocabularies_of_format_1_hold_ids_as_they_came(tmp_path, array, spelled):
    assert column(encoder_of(tmp_path, {}, [spelled], legacy=["spelling"]), array) == [2]
    expected = hashed_ids(text_keys(pa.array([spelled])), 10**6).tolist()
    assert (
        column(encoder_of(tmp_path, {"hash_size": 10**6, "hash_spelling": None}), array) == expected
    )


@pytest.mark.parametrize("kind", ["categorical", "multi"])
@pytest.mark.parametrize(
    "columns",
    [
        [
            pa.array([MARCH.replace(hour=1)], pa.timestamp("ms")),
            pa.array([MARCH.replace(hour=1)], pa.timestamp("ns", "UTC")),
            ["2024-03-01T01:00:00Z"],
            ["2024-03-01 01:00:00"],
        ],
        [
            pa.array([uuid.UUID(int=3).bytes], pa.uuid()),
            pa.array([uuid.UUID(int=3).bytes], pa.binary()),
            [str(uuid.UUID(int=3))],
        ],
        [[1e-7], np.float32([1e-7]), ["1e-07"], ["0.0000001"]],
        [np.float32([4.99]), np.float32([4.99]).tolist(), ["4.99"]],
    ],
    ids=["time", "UUID", "exponent", "float32"],
)
def test_a_hashed_id_has_one_row_in_any_type(tmp_path, kind, columns):
    encoder = encoder_of(tmp_path, {"kind": kind, "hash_size": 10**6})
    if kind == "multi":
        columns = [pa.ListArray.from_arrays([0, 1], pa.array(values)) for values in columns]
    first, *others = (column(encoder, values) for values in columns)
    assert others == [first] * len(others)


def test_the_first_field_of_a_hashed_table_decides_its_spelling(tmp_path):
    shared = {"hash_size": 10**6, "table": "t"}
    features = {
        "a": shared | {"hash_spelling": None},
        "b": shared | {"added": True},
        "c": {"kind": "sequence", "target": "b", "added": True},
    }
    encoder = Encoder(make_job(tmp_path, {"features": features}, rows=1), {})
    (as_written,) = hashed_ids(text_keys(pa.array(["1e-07"])), 10**6)
    encoded = encode(encoder, {name: ["1e-07"] for name in features})
    assert encoded == {"id0": [as_written], "id1": [as_written], "id2": [[as_written]]}


@pytest.mark.parametrize("form", ["typed", "printed by NumPy"])
def test_init_recognises_lists_maps_and_uuids(tmp_path, form):
    row = dict.fromkeys(forms.TYPES)
    rows = [
        row
        | {"label": n % 2, "user": uuid.uuid5(uuid.NAMESPACE_OID, str(n % 9))}
        | {"history": [n % 5, 7], "tags": [(f"t{n % 3}", 0.5)]}
        for n in range(90)
    ]
    api.init(dict(forms.files(rows, tmp_path))[form], job := tmp_path / "job.yaml")
    values = {name: facts["values"] for name, facts in api.prepare(job).fields.items()}
    assert values == {"user": 9, "history": 6, "tags": 3}
    assert load_job(job).features["tags"].value_separator == ":"


@pytest.mark.parametrize(
    "cell",
    ['[["a", 0.5], ["b", 2]]', [["a", 0.5], ["b", 2]], (("a", 0.5), ("b", 2)), [["a:0.5", "b:2"]]],
    ids=str,
)
def test_pairs_that_have_been_through_json(tmp_path, cell):
    encoder = encoder_of(tmp_path, {"kind": "multi", "value_separator": ":"}, [b"a", b"b"])
    for name in ("id0", "value0"):
        assert column(encoder, [cell, None], name) == column(encoder, ["a:0.5|b:2", ""], name)


def test_brackets_are_part_of_an_id_that_was_learned_so_or_if_the_job_says_so(tmp_path):
    learned = encoder_of(tmp_path, {"kind": "multi"}, [b"[300,250]"], legacy=["spelling"])
    assert column(learned, ["[300,250]", "[1,2]"]) == [[2], [1, 1]]
    literal = encoder_of(tmp_path, {"kind": "multi", "printed_lists": False})
    assert column(literal, ["[1,2]", "[a, b]"]) == [[1], [1]]


@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_a_vocabulary_knows_a_float_with_or_without_an_exponent(tmp_path, kind):
    texts = ["0.00003", "0.0000001", *["12345678901.5"] * (kind is np.float64)]
    encoder, values = encoder_of(tmp_path, {}, texts), np.array(texts, kind)
    for spelled in (
        values,
        values.tolist(),
        list(map(str, values)),
        list(map(repr, values.tolist())),
    ):
        assert column(encoder, spelled) == column(encoder, texts)

"""The same rows, however they are saved, become the same encoded rows."""

import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrdist.formats import files
from ctrdist.suggest.reading import chunks
from tests.jobs import make_job, make_rows, write_csv
from tests.prepare.prepared import prepare, rows_of

ROWS = make_rows(200)
HEADERLESS = {"data.columns": list(ROWS[0])}
ALL_IDS = {"legacy": ["untrained_unseen"]}
"""Hides no ids. Which are hidden depends on the rows' files and lines."""


@pytest.fixture
def clean(tmp_path):
    return rows_of(prepare(make_job(tmp_path, ALL_IDS)))


def encoded(folder, path, changes=None):
    return rows_of(prepare(make_job(folder, ALL_IDS | {"data.train": str(path)} | (changes or {}))))


def header_and_body(text):
    header, _, body = text.partition(b"\n")
    return header + b"\n", body


SAVED = {
    "tabs": lambda text: text.replace(b",", b"\t"),
    "semicolons": lambda text: text.replace(b",", b";"),
    "a byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "CR": lambda text: text.replace(b"\n", b"\r"),
    "CR CR LF": lambda text: text.replace(b"\n", b"\r\r\n"),
    "no last line end": lambda text: text.rstrip(),
    "empty rows": lambda text: text.replace(b"\n", b"\n\n,,,,,\n", 3) + b"\n\n",
    "a title": lambda text: b"Clicks of March\n\n" + text,
    "a padded title": lambda text: b"Clicks,,,,,\n" + text,
    "capitals": lambda text: header_and_body(text)[0].upper() + header_and_body(text)[1],
    "spaces": lambda text: text.replace(b",", b", "),
    "quotes": lambda text: b'"' + text.replace(b",", b'","').replace(b"\n", b'"\n"')[:-1],
    "gzip": gzip.compress,
    "zstd": lambda text: pa.compress(text, "zstd", asbytes=True),
}


@pytest.mark.parametrize("how", SAVED)
def test_text_as_people_save_it(tmp_path, clean, how):
    (path := tmp_path / "saved").write_bytes(SAVED[how]((tmp_path / "train.csv").read_bytes()))
    assert encoded(tmp_path, path) == clean


def test_text_without_a_header(tmp_path, clean):
    (path := tmp_path / "bare").write_bytes(
        header_and_body((tmp_path / "train.csv").read_bytes())[1]
    )
    assert encoded(tmp_path, path, HEADERLESS) == clean
    assert encoded(tmp_path, tmp_path / "train.csv", HEADERLESS) == clean


def test_columns_in_another_order_among_others(tmp_path, clean):
    rows = [{"note": "a, b", **dict(reversed(row.items()))} for row in ROWS]
    assert encoded(tmp_path, write_csv(tmp_path / "other.csv", rows)) == clean


@pytest.mark.parametrize(
    "change",
    [
        lambda name, column: column,
        lambda name, column: column.cast(pa.string()),
        lambda name, column: column.dictionary_encode(),
        lambda name, column: column.cast(pa.float64()) if name in ("item", "label") else column,
        lambda name, column: column.cast(pa.bool_()) if name == "label" else column,
        lambda name, column: column.cast(pa.large_binary()) if name == "user" else column,
        lambda name, column: (
            pa.array([[[tag] for tag in row["tags"].split("|") if tag] or None for row in ROWS])
            if name == "tags"
            else column
        ),
    ],
    ids=["typed", "strings", "dictionaries", "floats", "booleans", "bytes", "nested lists"],
)
def test_parquet(tmp_path, clean, change):
    table = pa.Table.from_pylist(ROWS)
    columns = {name: change(name, table[name]) for name in reversed(table.column_names)}
    pq.write_table(pa.table(columns), tmp_path / "rows", row_group_size=70)
    assert encoded(tmp_path, tmp_path / "rows") == clean


def test_partition_folders_are_columns(tmp_path, clean):
    pq.write_to_dataset(pa.Table.from_pylist(ROWS), tmp_path / "parts", ["user"])
    (tmp_path / "parts/_SUCCESS").touch()
    found = encoded(tmp_path, tmp_path / "parts")
    assert sorted(zip(*found.values(), strict=True)) == sorted(zip(*clean.values(), strict=True))


def test_many_small_files_make_one_shard_in_their_order(tmp_path, clean):
    for number in range(20):
        write_csv(tmp_path / f"days/day_{number}.csv", ROWS[10 * number :][:10])
    prepared = prepare(
        make_job(tmp_path, ALL_IDS | {"data.train": str(tmp_path / "days/day_*.csv")})
    )
    assert rows_of(prepared) == clean and len(prepared.splits["train"].shards) == 1


def test_a_large_file_is_cut_into_pieces(tmp_path, monkeypatch):
    clean = rows_of(prepare(make_job(tmp_path)))
    monkeypatch.setattr(files, "CHUNK_BYTES", 500)
    monkeypatch.setattr(files, "PIECE_BYTES", 1000)
    prepared = prepare(make_job(tmp_path, run="pieces"))
    assert rows_of(prepared) == clean and len(prepared.splits["train"].shards) > 3


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        (("-1", "1"), {}),
        (("0.0", "1.0"), {}),
        (("False", "TRUE"), {}),
        (("view", "click"), {"data.positive": "click"}),
    ],
)
def test_labels(tmp_path, clean, words, changes):
    path = write_csv(tmp_path / "words.csv", [row | {"label": words[row["label"]]} for row in ROWS])
    assert encoded(tmp_path, path, changes) == clean


def sparse(folder, text, features):
    (folder / "sparse").write_text(text)
    pairs = {n: {"kind": "multi", "value_separator": ":"} | f for n, f in features.items()}
    return encoded(folder, folder / "sparse", {"features": pairs, "data.valid": None})


def test_libsvm_gives_each_id_a_slot(tmp_path):
    slots = {"ids": {"pooling": "slots", "max_length": 2}}
    rows = sparse(tmp_path, "+1 3:0.5 7:2 # a comment\n-1 7:1\n", slots)
    assert (rows["value0"], rows["value1"], rows["label"]) == ([0.5, 1], [2, 0], [1, 0])
    assert rows["id1"][0] == rows["id0"][1] != rows["id0"][0]


def test_libsvm_fields_by_id_range(tmp_path):
    ranges = {n: {"columns": "ids", "id_range": r} for n, r in (("a", [0, 5]), ("b", [5, 9]))}
    rows = sparse(tmp_path, "1 3:0.5 5:2 7:3\n0 7:1\n", ranges)
    assert (rows["value0"], rows["value1"]) == ([[0.5], []], [[2, 3], [1]])


def test_libffm_has_a_column_for_each_field(tmp_path):
    rows = sparse(tmp_path, "1 0:3:0.5 1:5:2 1:7:3\n0 1:7:1\n", {"field0": {}, "field1": {}})
    assert (rows["value0"], rows["value1"]) == ([[0.5], []], [[2, 3], [1]])


def test_long_lists_come_in_the_chunks_that_short_ones_do(tmp_path):
    lists = pa.FixedSizeListArray.from_arrays(np.arange(40_000 * 70), 70)
    pq.write_table(pa.table({"ids": lists}), tmp_path / "rows", row_group_size=9000)
    span = files.Span(0, *files.find_files([str(tmp_path / "rows")]))
    tables = [chunk.content for chunk in chunks(span, make_job(tmp_path).data, ["ids"])]
    assert list(map(len, tables)) == [2**15, 40_000 - 2**15]
    assert pa.concat_tables(tables)["ids"].combine_chunks().equals(lists)

"""JSON lines, ORC, Feather, encodings and Spark's vectors, and the formats that aren't read."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather, orc

from ctrdist.errors import JobError
from ctrdist.features import cells
from ctrdist.formats import files
from ctrdist.formats.arrays import plain
from ctrdist.formats.spark_vectors import TYPE
from tests.formats.read import draft, raws_of, read
from tests.jobs import make_job, make_rows
from tests.prepare.prepared import prepare, rows_of

ROWS = make_rows(200)
TABLE = pa.Table.from_pylist(ROWS)


def write_json_lines(table, path):
    filled = ({k: v for k, v in row.items() if v is not None} for row in table.to_pylist())
    path.write_text("".join(f"{json.dumps(row)}\n" for row in filled))


WRITERS = {"jsonl": write_json_lines, "orc": orc.write_table, "feather": feather.write_feather}


@pytest.mark.parametrize("name", WRITERS)
def test_the_same_rows_give_the_same_job_and_the_same_ids(tmp_path, name):
    pq.write_table(TABLE, tmp_path / "parquet")
    WRITERS[name](TABLE, tmp_path / name)
    expected, job = (draft(tmp_path / file, tmp_path)[0] for file in ("parquet", name))
    assert job.features == expected.features
    assert rows_of(prepare(job)) == rows_of(prepare(expected))


@pytest.mark.parametrize("name", WRITERS)
def test_they_are_read_from_a_store(far_store, name):
    WRITERS[name](TABLE, far_store.bucket / name)
    assert read(f"s3://far/{name}", ["ITEM"]) == {"ITEM": TABLE["item"].to_pylist()}


@pytest.mark.parametrize("name", ["orc", "feather"])
def test_a_cut_file_is_refused(tmp_path, name):
    WRITERS[name](TABLE, path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(JobError, match=r"can't read|is not UTF-8 text"):
        read(path, ["item"])


def test_a_header_may_start_like_orc(tmp_path):
    (tmp_path / "rows").write_text("ORCID,label\n7,1\n")
    assert read(tmp_path / "rows", ["ORCID"]) == {"ORCID": ["7"]}


@pytest.mark.parametrize(
    ("last", "expected"),
    [(2**64 - 1, ["7", str(2**64 - 1)]), ("x", ["7", "x"]), (0.5, [7, 0.5]), (None, [7, None])],
)
def test_a_late_json_value_of_another_type_keeps_its_digits(tmp_path, last, expected):
    rows = [{"id": 7, "day": "2024-03-08"}] * 300 + [{"id": last, "day": "2024-03-08"}]
    (tmp_path / "rows").write_text("\n".join(map(json.dumps, rows)))
    columns = read(tmp_path / "rows", ["id", "day"])
    assert columns["id"][-2:] == expected and set(columns["day"]) == {"2024-03-08"}


@pytest.mark.parametrize("line", ['{"id": 1', '{"id": 1}{"id": 2}', "[1]", "null", "id"])
def test_a_bad_json_line_is_named_and_costs_only_itself(tmp_path, line):
    (tmp_path / "rows").write_text(f'{{"id": 5}}\n\n{line}\n{{"id": 6}}\n')
    (raw,) = raws_of(tmp_path / "rows", ["id"])
    assert [(row.line, row.value) for row in raw.bad] == [(3, line)]
    assert (raw.lines.tolist(), raw.columns["id"].to_pylist()) == ([1, 4], [5, 6])


def test_a_comment_above_json_lines_doesnt_make_them_csv(tmp_path):
    (tmp_path / "rows").write_text("// exported today\n" + '{"label": 1, "id": 5}\n' * 3)
    with pytest.raises(JobError, match="line 1: '// exported today' is not one JSON object"):
        draft(tmp_path / "rows", tmp_path)


def test_a_json_key_that_first_comes_up_in_a_later_chunk_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 100)
    (tmp_path / "rows").write_text('{"label": 1}\n' * 50 + '{"label": 0, "late": "x"}\n')
    assert read(tmp_path / "rows", ["label", "late"])["late"] == [None] * 50 + ["x"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["windows-1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("name", ["cité", "city"])
def test_another_encoding_is_refused_by_its_key_and_read_with_it(tmp_path, name, encoding, pack):
    text = f"label,{name}\n" + "1,Orléans\n0,Nîmes\n" * 10
    (path := tmp_path / "rows").write_bytes(pack(text.encode(encoding)))
    for attempt in (lambda: read(path, [name]), lambda: draft(path, tmp_path)):
        with pytest.raises(JobError, match=r"data\.encoding"):
            attempt()
    job, _ = draft(path, tmp_path, encoding=encoding)
    assert read(path, [name], job.data) == {name: ["Orléans", "Nîmes"] * 10}


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig"])
def test_utf8_is_not_garbled_by_a_job_for_another_encoding(tmp_path, saved_as):
    (path := tmp_path / "rows").write_text("label,city\n1,Orléans\n", saved_as)
    with pytest.raises(JobError, match=r"is in UTF-8, but the job's data.encoding is cp1252"):
        read(path, ["city"], encoding="cp1252")
    path.write_text("label,city\n1,Paris\n")
    assert read(path, ["city"], encoding="cp1252") == {"city": ["Paris"]}


def test_a_wrong_encoding_is_named(tmp_path):
    with pytest.raises(JobError, match=r"train.csv is not in the job's data.encoding"):
        prepare(make_job(tmp_path, {"data.encoding": "utf-16"}))
    with pytest.raises(JobError, match=r"data.encoding: is no text encoding"):
        draft(tmp_path / "train.csv", tmp_path, encoding="hex")


DENSE = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0, 4.0]}
SPARSE = {"type": 0, "size": 4, "indices": [1, 3], "values": [5.0, 6.0]}
ZEROS = {"type": 0, "size": 4, "indices": [], "values": []}


def test_sparks_vectors_are_lists_of_floats(tmp_path):
    vectors = pa.array([ZEROS, DENSE, None, SPARSE, ZEROS] * 10, TYPE)
    expected = [[1, 2, 3, 4], None, [0, 5, 0, 6], [0, 0, 0, 0]]
    assert plain(vectors[1:5]).to_pylist() == expected
    table = pa.table({"label": [0, 1] * 25, "site": [1, 1, 2, 2, 3] * 10, "v": vectors})
    assert read(table.to_pandas(), ["v"])["v"][1:5] == expected
    pq.write_table(table, tmp_path / "rows")
    feature = draft(tmp_path / "rows", tmp_path)[0].features["v"]
    assert (feature.kind, feature.length) == ("vector", 4)


@pytest.mark.parametrize("change", [{"size": 3}, {"size": 2**18}, {"indices": [1]}])
def test_a_vector_that_cant_be_filled_in_is_said_to_be_left_out(tmp_path, change):
    vectors = pa.array([SPARSE | change] * 4, TYPE)
    table = pa.table({"label": [0, 1] * 2, "site": [1, 1, 2, 2], "v": vectors})
    pq.write_table(table, tmp_path / "rows")
    assert "'v' is left out: no feature reads its type" in draft(tmp_path / "rows", tmp_path)[1]


def saved(write):
    write(content := io.BytesIO())
    return content.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("rows.csv", CSV)


def streamed(file):
    with pa.ipc.new_stream(file, TABLE.schema) as writer:
        writer.write(TABLE)


CSV = pd.DataFrame(ROWS).to_csv(index=False).encode()
NOT_READ = {
    "zip archive": saved(zipped),
    "Avro": b'Obj\x01\x04\x16avro.schema{"fields":["label","user","item"]}',
    "pickle": pickle.dumps(ROWS),
    "NumPy": saved(lambda file: np.save(file, np.eye(3))),
    "Arrow stream": saved(streamed),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "compressed as a whole": gzip.compress(saved(lambda file: pq.write_table(TABLE, file))),
    "JSON that": json.dumps(ROWS).encode(),
    "one whole object": json.dumps({"rows": ROWS}, indent=1).encode(),
    "XML": b'<?xml version="1.0"?>\n<rows>label,user</rows>',
    "ARFF": b"% clicks\n@RELATION clicks\n@DATA\n1,2,3\n",
    "Git LFS": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "Vowpal Wabbit": b"1 |user u1 |item i2\n-1 |user u2 |item i3\n" * 9,
    "several labels": b"1,3 5:1 7:1\n0,2 4:1 7:1\n" * 9,
    "ids that are no numbers": b"1 user_1:1 item_2:1\n0 user_2:1\n" * 9,
    "not UTF-8 text": b"\x17\x00\x00\x00\x00\x00\x00\x00\xe7label,user\n",
}


@pytest.mark.parametrize("name", NOT_READ)
def test_a_format_that_isnt_read_is_never_taken_for_csv(tmp_path, name):
    (path := tmp_path / "rows.csv").write_bytes(NOT_READ[name])
    for attempt in (lambda: read(path, ["label", "user"]), lambda: draft(path, tmp_path)):
        with pytest.raises(JobError, match=f"rows.csv is .*{name}"):
            attempt()


def test_a_json_number_among_strings_is_not_read_with_a_decimal_comma(tmp_path):
    (tmp_path / "rows").write_text('{"price": 2.125}\n{"price": "1.348,5"}\n{"price": 3}\n')
    (raw,) = raws_of(tmp_path / "rows", ["price"])
    prices = cells.comma_numbers(cells.cells(raw, "price"))
    assert prices[raw.good].tolist() == [1348.5, 3]
    assert [(row.line, row.value) for row in raw.bad] == [(1, "2.125")]

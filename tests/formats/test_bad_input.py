import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrdist.errors import JobError
from ctrdist.formats import files
from tests.jobs import job_file, make_job, make_rows
from tests.prepare.prepared import prepare

HEADER, GOOD = b"label,user,item,price,age,tags\n", b"1,u1,2,3.5,30,t1:1\n"


def refusal(command, folder, content):
    (folder / "train.csv").write_bytes(content)
    status, said = command("prepare", job_file(make_job(folder), folder / "job.yaml"))
    assert status == 2 and said.count("ctrdist:") == 1 and "Traceback" not in said
    assert not list(folder.rglob("prepared.json"))
    return said


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"1,u1,2\n", "line 4: '1,u1,2' has 3 columns, but should have 6"),
        (b"2,u1,2,3.5,30,\n", "line 4, column 'label': '2' is not a label"),
        (b",u1,2,3.5,30,\n", "line 4, column 'label': '' is not a label"),
        (b"1,u1,2,cheap,30,\n", "line 4, column 'price': 'cheap' is not a number"),
        (b'1,u1,2,"3,5",30,\n', "line 4, column 'price': '3,5' is not a number"),
        (b"1,u1,2,inf,30,\n", "line 4, column 'price': 'inf' is not a finite number"),
        (b"1,u1,2,1e39,30,\n", "line 4, column 'price': '1e39' is not a finite number"),
        (b"1,u1,2,3,30,t1:x\n", "line 4, column 'tags': 't1:x' is not a number"),
        (b"1,caf\xe9,2,3,30,\n", "line 4: '1,caf�,2,3,30,' is not UTF-8"),
        (b'1,"u1,2,3,30,\n', "line 4: '1,\"u1,2,3,30,' opens a quote and doesn't close it"),
        (b"1,u1,2,3,30," + b"t|" * 10_001 + b"\n", "more than the limit of 10,000 ids"),
        (b"1," + b"u" * 2**20 + b",2,3,30,\n", "line 4: longer than the limit of 1,048,576 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_first_bad_row_is_named(command, tmp_path, row, message):
    said = refusal(command, tmp_path, HEADER + GOOD + b"\n" + row + GOOD + b"9,u1,2,3,30,\n")
    assert "train.csv" in said and message in said


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "train.csv is empty"),
        (HEADER, "train.csv has no rows"),
        (HEADER.replace(b"user", b"usr") + GOOD, "no column 'user'; did you mean 'usr'?"),
        (HEADER.replace(b"\n", b",user\n") + GOOD, "2 columns named 'user'"),
        (GOOD * 3, "list its columns in data.columns"),
        ((HEADER + GOOD).decode().encode("utf-16"), "name its encoding in data.encoding"),
        (gzip.compress(HEADER + GOOD * 99, mtime=0)[:-12], "can't read"),
        (b"PAR1 and nothing else", "can't read"),
        (HEADER + b"0" + GOOD[1:] + b"-1" + GOOD[1:], "both 0 and -1"),
        (b"label" + b",c" * 10_001 + b"\n", "the limit is 10,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_named(command, tmp_path, content, message):
    assert message in refusal(command, tmp_path, content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(JobError, match=r"gone.csv: no such file"):
        prepare(make_job(tmp_path, {"data.valid": str(tmp_path / "gone.csv")}))


def test_lines_are_counted_across_chunks(command, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "CHUNK_BYTES", 256)
    assert "line 502," in refusal(command, tmp_path, HEADER + GOOD * 500 + b"x" + GOOD[1:])


def test_an_id_that_a_float_has_rounded_is_refused(tmp_path):
    rows = [row | {"item": float(2**60)} for row in make_rows(3)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.csv")
    with pytest.raises(JobError, match=r"row 1, column 'item'.* too large to be an exact id"):
        prepare(make_job(tmp_path))


def test_allowed_bad_rows_are_counted_and_listed(tmp_path):
    (tmp_path / "train.csv").write_bytes(
        HEADER + (GOOD + b"0" + GOOD[1:]) * 10 + b"1,u1\n" + b"x" + GOOD[1:]
    )
    prepared = prepare(make_job(tmp_path, {"data.max_bad_share": 0.1}))
    assert (prepared.splits["train"].rows, prepared.bad_rows) == (20, 2)
    with open(f"{prepared.uri}/bad_rows.jsonl") as file:
        listed = [(row["line"], row["column"], row["value"]) for row in map(json.loads, file)]
    assert listed == [(22, None, "1,u1"), (23, "label", "x")]
    with pytest.raises(JobError, match="2 of 123 rows are bad"):
        prepare(make_job(tmp_path, {"data.max_bad_share": 0.01}))

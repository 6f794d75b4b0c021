"""Folders as data lakes write them."""

import gzip
import json
import shutil
import sys

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake

from ctrdist import Predictor, api
from ctrdist.config.load import load_job
from ctrdist.errors import JobError
from tests.formats.read import read
from tests.jobs import make_job, make_rows, write_csv
from tests.prepare.prepared import prepare


def day(number, rows=200, **more):
    columns = {
        "label": [n % 2 for n in range(rows)],
        "site": [(n + number) % 7 for n in range(rows)],
    }
    return pa.table(columns | {name: [make(n) for n in range(rows)] for name, make in more.items()})


def write(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        return table.to_pandas().to_csv(path, index=False)
    pq.write_table(table, path)


def drafted_and_prepared(folder):
    api.init(folder, job := folder.parent / "job.yaml", overwrite=True)
    return load_job(job), api.prepare(job, "data.split.valid=0")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize("days", [(2, 3), (0, 1), (1, 2)], ids=["comes", "goes", "both"])
def test_a_column_that_comes_or_goes(tmp_path, command, suffix, days):
    for n in range(4):
        more = {"placement": lambda row: f"p{row % 9 % 4}"} if n in days else {}
        write(tmp_path / f"rows/dt=2024-03-0{n + 1}/part.{suffix}", day(n, **more))
    job, prepared = drafted_and_prepared(tmp_path / "rows")
    assert list(job.features) == ["site", "placement"]
    assert (prepared.fields["placement"]["values"], prepared.fields["placement"]["missing"]) == (
        4,
        0.5,
    )
    assert "Some files lack the column 'placement'" in command("prepare", tmp_path / "job.yaml")[1]
    status, said = command("prepare", tmp_path / "job.yaml", "features.placment={}")
    assert status == 2 and "no column 'placment'; did you mean 'placement'?" in said


def test_a_file_without_the_label_is_refused(tmp_path):
    write(tmp_path / "rows/0.parquet", day(0))
    write(tmp_path / "rows/1.parquet", day(1).drop_columns("label"))
    with pytest.raises(JobError, match=r"1.parquet has no column 'label'"):
        drafted_and_prepared(tmp_path / "rows")


@pytest.mark.parametrize("kind", [pa.null(), pa.string(), pa.int32(), pa.list_(pa.null())], ids=str)
def test_a_columns_type_comes_from_the_one_file_that_fills_it(tmp_path, kind):
    for n in range(30):
        write(
            tmp_path / f"rows/day_{n}.parquet", day(n).append_column("history", pa.nulls(200, kind))
        )
    write(tmp_path / "rows/day_13.parquet", day(13, history=lambda n: [n % 12, (n + 1) % 12]))
    job, prepared = drafted_and_prepared(tmp_path / "rows")
    assert job.features["history"].kind == "multi" and prepared.fields["history"]["values"] == 12


def test_parts_without_rows(trained, tmp_path):
    rows = pa.Table.from_pylist(make_rows(200))
    write(tmp_path / "rows/5.parquet", rows)
    write(tmp_path / "rows/0.parquet", rows[:0])
    write(tmp_path / "rows/1.parquet", pa.table({}))
    write(tmp_path / "rows/6.csv", rows[:0])
    (tmp_path / "rows/2.parquet").touch()
    (tmp_path / "rows/3.csv.gz").write_bytes(gzip.compress(b""))
    (tmp_path / "rows/4.csv").write_text("\n")
    assert drafted_and_prepared(tmp_path / "rows")[1].rows_read == 200
    assert api.predict(trained / "bundle", tmp_path / "rows", tmp_path / "scores.csv") == 200


def test_serving_takes_a_column_that_only_some_files_have_as_missing(trained, tmp_path):
    rows, predict = pd.DataFrame(make_rows(9)), Predictor(trained / "bundle").predict
    write_csv(tmp_path / "rows/0.csv", rows.drop(columns="user").fillna("").to_dict("records"))
    with pytest.raises(JobError, match="has no column 'user'"):
        predict(tmp_path / "rows")
    rows.to_parquet(tmp_path / "rows/1.parquet")
    expected = predict(pd.concat([rows.assign(user=None), rows]))
    assert predict(tmp_path / "rows") == pytest.approx(expected, abs=1e-6)


@pytest.fixture
def delta(tmp_path):
    """Version 1 replaces the rows of version 0. It has 2,000 rows and 1,000 clicks."""
    for rows, mode in ((500, "error"), (2000, "overwrite")):
        table = day(0, rows, place=lambda n: ["a b", "c/%41", None][n % 3])
        write_deltalake(tmp_path / "lake/table", table, mode=mode, partition_by="place")
    return tmp_path / "lake/table"


def delta_job(tmp_path, source):
    changes = {"data.train": str(source), "data.valid": None}
    return make_job(tmp_path, changes | {"features": {"site": {}, "place": {}}})


@pytest.mark.parametrize(
    ("below", "rows"), [("", 2000), ("/*/*.parquet", 2000), ("/..", 2000), ("/place=a*", 667)]
)
def test_a_delta_table_has_only_its_current_rows(tmp_path, delta, below, rows):
    prepared = prepare(delta_job(tmp_path, f"{delta}{below}"))
    assert prepared.rows_read == rows and prepared.fields["place"]["values"] == 1 + (rows > 667)


def test_init_reads_a_delta_table_from_its_checkpoint(delta):
    DeltaTable(delta).create_checkpoint()
    (delta / "_delta_log/00000000000000000000.json").unlink()
    assert drafted_and_prepared(delta)[1].splits["train"].label_mean == 0.5


def test_a_delta_table_in_a_bucket(tmp_path, delta, s3):
    from ctrdist import storage

    storage.copy(str(delta), f"{s3}/table")
    assert prepare(delta_job(tmp_path, f"{s3}/table")).rows_read == 2000


def test_a_delta_table_that_cant_be_read_says_why(tmp_path, delta, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(JobError, match=r"ctrdist\[delta\]"):
        patch.setitem(sys.modules, "deltalake", None)
        prepare(delta_job(tmp_path, delta))
    shutil.rmtree(next(delta.glob("place=a*")))
    with pytest.raises(JobError, match="which is not in its folder"):
        prepare(delta_job(tmp_path, delta))
    (delta / "_delta_log/00000000000000000001.json").write_text("{cut")
    with pytest.raises(JobError, match="can't read the Delta table"):
        prepare(delta_job(tmp_path, delta))


def test_deletion_vectors_are_refused_once_a_row_is_deleted(tmp_path):
    settings = {"delta.enableDeletionVectors": "true"}
    write_deltalake(table := tmp_path / "table", day(0, 30, place=str), configuration=settings)
    assert prepare(delta_job(tmp_path, table)).rows_read == 30
    log = (table / "_delta_log/00000000000000000000.json").read_text().splitlines()
    (added,) = (action["add"] for action in map(json.loads, log) if "add" in action)
    six_rows = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"  # a bitmap, in Z85
    vector = {"storageType": "i", "pathOrInlineDv": six_rows, "sizeInBytes": 44, "cardinality": 6}
    actions = (
        {"remove": {"path": added["path"], "dataChange": True}},
        {"add": added | {"deletionVector": vector}},
    )
    (table / "_delta_log/00000000000000000001.json").write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(JobError, match="uses deletion vectors"):
        prepare(delta_job(tmp_path, table))


@pytest.mark.parametrize(
    ("marker", "part", "name"),
    [
        ("metadata/v1.metadata.json", "data/dt=1/0.parquet", "an Iceberg"),
        (".hoodie/hoodie.properties", "2024/03/0.parquet", "a Hudi"),
    ],
)
@pytest.mark.parametrize("below", ["", "/*/*/*.parquet"])
def test_iceberg_and_hudi_are_refused_by_name(tmp_path, marker, part, name, below):
    write(tmp_path / "table" / part, day(0))
    (tmp_path / "table" / marker).parent.mkdir()
    (tmp_path / "table" / marker).write_text("{}")
    with pytest.raises(JobError, match=f"is {name} table"):
        api.init(f"{tmp_path}/table{below}", tmp_path / "job.yaml")


def test_a_file_with_none_of_the_columns_is_refused(trained, tmp_path):
    write_csv(tmp_path / "rows/0.csv", make_rows(9))
    api.predict(trained / "bundle", tmp_path / "rows", tmp_path / "rows/scores.parquet")
    with pytest.raises(JobError, match=r"scores.parquet has no column 'user'"):
        api.predict(trained / "bundle", tmp_path / "rows", tmp_path / "again.parquet")


@pytest.mark.parametrize("below", ["/*/*.parquet", "/place=a%20b", "/place=a*", "/.."])
def test_a_lost_file_of_a_delta_table_is_named_through_any_pattern(tmp_path, delta, below):
    write_deltalake(delta, day(0, 9, place=lambda n: "a b"), mode="append")
    max(delta.glob("place=a*/*.parquet"), key=lambda file: file.stat().st_mtime_ns).unlink()
    with pytest.raises(JobError, match="which is not in its folder"):
        read(f"{delta}{below}", ["site"])
    assert len(read(f"{delta}/place=c*", ["site"])["site"]) == 667


@pytest.mark.parametrize("folder", ["Xy", "place=old"])
def test_a_delta_tables_log_gives_the_partition_values(tmp_path, folder):
    table = tmp_path / "lake/table"
    write_deltalake(table, day(0, 3, place=lambda n: "new"), partition_by="place")
    (table / "place=new").rename(table / folder)
    log = table / "_delta_log/00000000000000000000.json"
    log.write_text(log.read_text().replace("place=new/", f"{folder}/"))
    for pattern in (table, table.parent, f"{table}/*/*.parquet"):
        assert read(pattern, ["site", "place"])["place"] == ["new"] * 3


def test_a_partition_may_start_with_an_underscore(tmp_path):
    for folder in ("_day=0", "_day=1", "_temporary/_day=2"):
        write(tmp_path / f"rows/{folder}/part.parquet", day(0, 2))
    assert read(tmp_path / "rows", ["site", "_day"])["_day"] == ["0", "0", "1", "1"]

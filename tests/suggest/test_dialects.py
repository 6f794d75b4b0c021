"""What is decided about each text file, with and without a job's answers."""

import json

import pandas as pd
import pytest

from ctrdist.errors import JobError
from ctrdist.formats import files
from tests.formats.read import draft, raws_of, read

FRAME = pd.DataFrame({"label": ["0", "1"] * 15, "site": ["a", "b", "c"] * 10, "item": "7"})
WANTED = list(FRAME)
SAVED = {
    "csv": lambda path: FRAME.to_csv(path, index=False),
    "tsv": lambda path: FRAME.to_csv(path, index=False, sep="\t"),
    "quoted": lambda path: FRAME.to_csv(path, index=False, sep=";", quoting=1),
    "jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "parquet": FRAME.to_parquet,
}


def titles(delimiter, rows=40, opens=10, closes=20):
    odd = {opens: '"Top pick', closes: 'Screen 27"'}
    lines = [f"{n % 2},{n % 7},{odd.get(n, 'Plain')}\n" for n in range(rows)]
    return "".join(["label,site,title\n", *lines]).replace(",", delimiter)


def test_a_draft_holds_and_prints_its_answers(tmp_path):
    SAVED["quoted"](tmp_path / "rows")
    job, notes = draft(tmp_path / "rows", tmp_path)
    assert (job.data.format, job.data.delimiter, job.data.header) == ("csv", ";", True)
    assert "Text is read with format: csv, delimiter: ;, header: true" in notes


@pytest.mark.parametrize("later", SAVED)
@pytest.mark.parametrize("first", [*SAVED, "plain quotes"])
def test_a_drafts_answers_dont_keep_other_files_from_being_read(tmp_path, first, later):
    SAVED.get(first, lambda path: path.write_text(titles("\t")))(tmp_path / "first")
    SAVED[later](tmp_path / "later")
    job, _ = draft(tmp_path / "first", tmp_path)
    assert read(tmp_path / "later", WANTED, job.data) == FRAME.to_dict("list")


@pytest.mark.parametrize("header", [False, True])
def test_a_job_for_files_without_a_header_reads_another_delimiter(tmp_path, header):
    FRAME.to_csv(tmp_path / "rows", index=False, header=header)
    keys = {"format": "csv", "delimiter": "\t", "header": False, "columns": WANTED}
    assert read(tmp_path / "rows", WANTED, **keys) == FRAME.to_dict("list")


def test_a_job_for_libsvm_reads_csv(tmp_path):
    (tmp_path / "rows").write_text("label,ids\n1,3:1\n")
    assert read(tmp_path / "rows", ["ids"], format="libsvm") == {"ids": ["3:1"]}


def test_the_jobs_answers_settle_what_a_file_leaves_open(tmp_path):
    (path := tmp_path / "rows").write_text("0,1;2\n" * 3)
    assert read(path, ["b"], columns=["a", "b"], delimiter=";")["b"] == ["2"] * 3
    assert read(path, ["b"], columns=["a", "b"], delimiter=",")["b"] == ["1;2"] * 3
    path.write_text("0,1\n1,1\n")
    assert read(path, ["0", "1"], columns=["0", "1"], header=False)["0"] == ["0", "1"]
    path.write_text('a,b\n1,"x"\n')
    assert read(path, ["b"], quoting=False) == {"b": ['"x"']}


def test_json_in_the_first_cell_is_no_json_file(tmp_path):
    (tmp_path / "rows").write_text(f"{json.dumps({'a': 1})}\t1\n")
    assert read(tmp_path / "rows", ["b"], columns=["a", "b"]) == {"b": ["1"]}


def test_quotes_that_dont_pair_up_between_tabs_are_plain_text(tmp_path):
    (tmp_path / "rows").write_text(titles("\t"))
    column = read(tmp_path / "rows", ["title"])["title"]
    assert (len(column), column[10], column[20]) == (40, '"Top pick', 'Screen 27"')
    assert draft(tmp_path / "rows", tmp_path)[0].data.quoting is False


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("closes", [31, 39])
def test_a_quote_never_swallows_rows_in_silence(tmp_path, monkeypatch, delimiter, closes):
    monkeypatch.setattr(files, "CHUNK_BYTES", 60)  # so that the head doesn't show it
    (path := tmp_path / "rows").write_text(titles(delimiter, opens=30, closes=closes))
    with pytest.raises(JobError, match=r"line 32: .* would swallow the rows.*data\.quoting"):
        read(path, ["title"])
    assert sum(len(raw.lines) for raw in raws_of(path, ["title"])) == 39
    assert len(read(path, ["title"], quoting=False)["title"]) == 40
    assert len(read(path, ["title"], quoting=True)["title"]) == 40 - (closes - 30)


def test_prose_with_commas_may_span_lines(tmp_path):
    (tmp_path / "rows").write_text('label,title\n1,"Spring sale\ntwo, for one"\n')
    assert read(tmp_path / "rows", ["title"]) == {"title": ["Spring sale\ntwo, for one"]}


@pytest.mark.parametrize(
    "options", [{}, {"quoting": 1}, {"encoding": "utf-8-sig"}, {"index": True}]
)
def test_files_joined_by_cat_name_the_repeated_header(tmp_path, options):
    FRAME.to_csv(path := tmp_path / "rows", **{"index": False} | options)
    path.write_bytes(path.read_bytes() * 2)
    for attempt in (lambda: read(path, ["site"]), lambda: draft(path, tmp_path)):
        with pytest.raises(JobError, match=r"line 32: .* repeats the header"):
            attempt()
    (raw,) = raws_of(path, WANTED)
    assert raw.columns["site"].to_pylist() == [*FRAME.site] * 2


def test_a_repeated_header_in_another_order_cant_be_set_aside(tmp_path):
    (tmp_path / "rows").write_text("label,site,item\n1,item,site\nlabel,item,site\n1,2,3\n")
    with pytest.raises(JobError, match="line 3: repeats the header in another order"):
        raws_of(tmp_path / "rows", ["site"])

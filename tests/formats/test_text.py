"""Quoted line breaks, line ends, comments, and what the job says of its text files."""

import csv
import io
import itertools

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ctrdist import Predictor, api, storage
from ctrdist.config.data import Data
from ctrdist.config.load import load_job
from ctrdist.errors import JobError
from ctrdist.formats import files
from ctrdist.formats.parse import parse
from ctrdist.suggest.reading import chunks
from tests.jobs import make_job, make_rows, train, write_csv
from tests.prepare.prepared import prepare, rows_of


def parsed(path, chunk_bytes=files.CHUNK_BYTES, wanted=("label", "a", "b"), quoting=None):
    """The (line, *cells) of each good row, and the line of each bad one."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "CHUNK_BYTES", chunk_bytes)
        span, data = files.Span(0, *storage.find(str(path))), Data(delimiter=",", quoting=quoting)
        raws = [parse(chunk, wanted, "label") for chunk in chunks(span, data, wanted)]
    columns = ([raw.lines.tolist(), *(raw.columns[c].to_pylist() for c in wanted)] for raw in raws)
    rows = [row for part in columns for row in zip(*part, strict=True)]
    return rows, sorted(row.line for raw in raws for row in raw.bad)


CELLS = st.text('x,"\r\n é', max_size=6)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(12, 40),
    st.booleans(),
)
def test_rows_and_lines_are_those_that_pythons_reader_finds(
    tmp_path_factory, rows, end, chunk_bytes, last_end
):
    text = io.StringIO(newline="")
    writer = csv.writer(text, lineterminator=end, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows((1, *row) for row in rows)
    text = f"label,a,b{end}" + text.getvalue().removesuffix("" if last_end else end)
    (path := tmp_path_factory.getbasetemp() / "rows.csv").write_bytes(text.encode())
    reader = csv.reader(io.StringIO(text, newline=""))
    read = [(reader.line_num, row) for row in reader]
    expected = [(a[0] + 1, *(c or None for c in b[1])) for a, b in itertools.pairwise(read)]
    assert parsed(path, chunk_bytes, quoting=True) == (expected, [])


@pytest.mark.parametrize("chunk_bytes", [16, 1000])
@pytest.mark.parametrize("later", ['12" pizza', '"quoted"', "plain"])
def test_a_stray_quote_costs_only_its_own_row(tmp_path, later, chunk_bytes):
    (tmp_path / "rows").write_text(f'label,a,b\n1,a,"Weird Al\n0,b,c\n1,d,{later}\n0,e,f\n')
    rows, bad = parsed(tmp_path / "rows", chunk_bytes)
    assert bad == [2] and [row[:3] for row in rows] == [(3, "0", "b"), (4, "1", "d"), (5, "0", "e")]


def test_quoted_line_breaks_from_init_to_prepare(tmp_path):
    titles = ["New in", "Spring sale,\ntwo for one", 'a "b"\r\nc']
    rows = [{"label": n % 2, "site": n % 7, "title": titles[n % 3]} for n in range(4000)]
    api.init(write_csv(tmp_path / "rows.csv", rows, quoting=csv.QUOTE_ALL), tmp_path / "job.yaml")
    prepared = api.prepare(tmp_path / "job.yaml")
    assert prepared.rows_read == 4000 and prepared.fields["title"]["values"] == 3


def libsvm(path, order=list, qid=False):
    lines = []
    for n in range(300):
        ids = order([n % 7, 10 + n % 5, 20 + n % 3])
        pairs = " ".join(f"{i}:{1 + i % 2}" for i in ids)
        lines.append(f"{n % 7 % 2} qid:{n // 9} {pairs} # 99:1" if qid else f"{n % 7 % 2} {pairs}")
    path.write_text("# made by a test\n" * 40 * qid + "\n".join(lines))
    return path


def test_the_order_of_a_libsvm_rows_ids_changes_no_score(tmp_path):
    api.init(libsvm(tmp_path / "rising"), tmp_path / "job.yaml")
    train(job := load_job(tmp_path / "job.yaml", ["train.epochs=1"]))
    api.export(job.run_dir, tmp_path / "bundle")
    predict = Predictor(tmp_path / "bundle").predict
    rising, falling = predict(tmp_path / "rising"), predict(libsvm(tmp_path / "b", reversed))
    assert (rising == falling).all() and len(set(rising)) > 50


def test_qids_and_comments_are_no_features(tmp_path):
    for name in ("plain", "qid"):
        api.init(libsvm(tmp_path / name, qid=name == "qid"), tmp_path / f"{name}.yaml")
    undrawn = "data.split.valid=0", "legacy=[untrained_unseen]"  # comments move the rows' numbers
    plain, with_qids = (
        api.prepare(tmp_path / f"{name}.yaml", *undrawn) for name in ("plain", "qid")
    )
    assert with_qids.rows_read == 300 and rows_of(with_qids) == rows_of(plain)
    assert parsed(tmp_path / "qid", wanted=("qid",))[0][10] == (51, "1")


def test_predict_obeys_the_jobs_format(tmp_path):
    rows = [{"label": n % 2, "tags": f"{n % 2}:1 {3 + n % 5}:1"} for n in range(64)]
    (tmp_path / "train.csv").write_text("".join(f"{r['label']}\t{r['tags']}\n" for r in rows))
    tags = {"kind": "multi", "separator": " ", "value_separator": ":"}
    changes = {"data.format": "csv", "data.columns": ["label", "tags"], "data.valid": None}
    train(job := make_job(tmp_path, changes | {"features": {"tags": tags}}))
    api.export(job.run_dir, bundle := tmp_path / "bundle")
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    for name in ("train.csv", "rows.parquet"):
        api.predict(bundle, tmp_path / name, out := tmp_path / f"{name}.parquet")
        assert (pd.read_parquet(out).score == Predictor(bundle).predict(rows)).all()
    assert api.evaluate(bundle, tmp_path / "train.csv")["rows"] == 64


def test_a_delimiter_must_be_ascii(tmp_path):
    with pytest.raises(JobError, match="ASCII"):
        prepare(make_job(tmp_path, {"data.delimiter": "§"}))


def test_a_model_that_was_trained_on_parquet_scores_text(tmp_path):
    pd.DataFrame(rows := make_rows(64)).to_parquet(tmp_path / "train.csv")
    train(job := make_job(tmp_path, {"data.format": "parquet", "data.valid": None}))
    api.export(job.run_dir, tmp_path / "bundle")
    predict = Predictor(tmp_path / "bundle").predict
    assert (predict(write_csv(tmp_path / "rows.csv", rows)) == predict(rows)).all()

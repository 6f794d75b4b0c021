"""Files in forms that have been misread. Each is drafted by `init`, and then prepared."""

import pandas as pd
import pytest

from ctrdist.config.load import changed
from ctrdist.errors import JobError
from tests.formats.read import draft, read
from tests.prepare.prepared import prepare, rows_of


@pytest.fixture
def misread(real_data):
    return real_data / "misread"


def whole(job, changes=None):
    return prepare(changed(job, {"data.split.valid": 0} | (changes or {})))


@pytest.mark.parametrize(
    ("name", "rows", "column", "kind", "values"),
    [
        ("delta_table", 2000, "site", "categorical", None),
        ("libsvm/qid.txt", 300, "ids", "multi", None),
        ("new_column", 4000, "placement", "categorical", None),
        ("null_first_day", 4000, "history", "multi", 12),
        ("prices.csv", 500, "price", "numeric", None),
        ("prices_semicolon.csv", 500, "price", "numeric", None),
        ("quoted_line_break.csv", 4000, "title", "categorical", None),
        ("rows.jsonl", 500, "item", "categorical", None),
        ("spaced_lists.tsv", 500, "seen", "multi", 40),
        ("spark_vectors.parquet", 500, "assembled", "vector", None),
        ("stray_quote.tsv", 500, "title", "categorical", None),
        ("underscore", 500, "item", "categorical", None),
    ],
)
def test_every_row_is_read_and_the_column_is_of_its_kind(
    misread, tmp_path, name, rows, column, kind, values
):
    job, _ = draft(misread / name, tmp_path)
    prepared = whole(job)
    assert (prepared.splits["train"].rows, job.features[column].kind) == (rows, kind)
    assert values is None or prepared.fields[column]["values"] == values


def test_the_delta_table_gives_its_newest_file(misread):
    newest = pd.read_parquet(misread / "delta_table/part-00000-b-c000.snappy.parquet")
    assert read(misread / "delta_table", ["label", "site"]) == newest.to_dict("list")


def test_both_files_of_prices_hold_the_same_numbers(misread, tmp_path):
    expected = pd.read_csv(misread / "prices.csv", na_values="#DIV/0!").price
    for name in ("prices.csv", "prices_semicolon.csv"):
        job, notes = draft(misread / name, tmp_path)
        as_they_are = {"features.price.buckets": None, "features.price.scale": "none"}
        prices = pd.Series(rows_of(whole(job, as_they_are))["x0"])
        assert list(prices[expected.notna()]) == pytest.approx(list(expected.dropna()))
        assert ("prices.csv, line 42 is not a number" in notes) == (name == "prices.csv")


def test_sparks_vectors_have_four_numbers(misread):
    vectors = read(misread / "spark_vectors.parquet", ["assembled"])["assembled"]
    assert vectors[:2] == [[0, 0.927, 0, -0.539], [1.209, 0.317, 1.2, 0.203]]
    assert set(map(len, vectors)) == {4}


def test_windows_1252_needs_its_key(misread, tmp_path):
    with pytest.raises(JobError, match=r"data\.encoding"):
        draft(misread / "windows_1252.csv", tmp_path)
    job, _ = draft(misread / "windows_1252.csv", tmp_path, encoding="windows-1252")
    assert "cité" in job.features and whole(job).rows_read == 500


@pytest.mark.parametrize(
    ("train", "forms"),
    [
        (
            "train.parquet",
            [
                "rows.parquet",
                "rows_map_column.parquet",
                "rows_prices_as_text.csv",
                "rows_printed_lists.csv",
            ],
        ),
        ("libsvm/train.txt", ["libsvm/rising.txt", "libsvm/falling.txt"]),
    ],
)
def test_each_form_of_the_same_rows_is_encoded_alike(misread, tmp_path, train, forms):
    job, _ = draft(misread / train, tmp_path)
    if "tags" in job.features:
        job = changed(job, {"features.tags.value_separator": ":"})
    first, *others = (
        rows_of(whole(job, {"data.test": str(misread / form)}), "test") for form in forms
    )
    assert len(first["label"]) == 1000 and all(other == first for other in others)


def test_a_uuid_is_the_same_id_with_its_type_and_without(misread, tmp_path):
    job, _ = draft(misread / "uuid/train.parquet", tmp_path)
    prepared = whole(job, {"data.test": str(misread / "uuid/test.parquet")})
    assert set(rows_of(prepared, "test")["id0"]) <= set(rows_of(prepared)["id0"]) - {0, 1}

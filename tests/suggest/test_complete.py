import pandas as pd
import pytest

from ctrdist.errors import JobError
from ctrdist.suggest.complete import complete_job
from tests.jobs import make_rows
from tests.prepare.prepared import prepare

ROWS = pd.DataFrame(make_rows(200)).assign(year=2024)


def completed(folder, rows=ROWS, amendments=None, **keys):
    said = []
    tree = {"run_dir": str(folder), "data": {"label": "label"}} | keys
    return complete_job(tree, {"train": rows}, [], said.append, amendments), "\n".join(said)


@pytest.mark.parametrize("in_a_file", [False, True])
def test_the_columns_that_given_features_leave_out_are_named(tmp_path, in_a_file):
    rows = ROWS[["label", "user", "age", "price"]]
    rows.to_csv(path := tmp_path / "rows.csv", index=False)
    job, said = completed(tmp_path, path if in_a_file else rows, features={"USER": {}})
    assert list(job.features) == ["USER"] and "don't name them: 'age', 'price'. " in said
    everything = {"user": {}, "age": {}, "price": {}}
    assert not completed(tmp_path, path if in_a_file else rows, features=everything)[1]


def test_amendments_change_only_the_features_that_they_name(tmp_path):
    inferred, _ = completed(tmp_path)
    cross = {"kind": "cross", "columns": ["user", "item"], "hash_size": 9}
    amendments = {"Age": {"kind": "numeric"}, "user": {"hash_size": 9}, "price": {"dim": 4}}
    job, _ = completed(tmp_path, amendments=amendments | {"tags": None, "year": None, "x": cross})
    assert list(job.features) == ["user", "item", "price", "age", "x"]
    assert job.features["item"] == inferred.features["item"]
    assert job.features["age"].kind == "numeric" and job.features["user"].hash_size == 9
    assert (job.features["price"].buckets, job.features["price"].dim) == ("ranked", 4)


def test_a_misspelt_removal_is_refused(tmp_path):
    with pytest.raises(JobError, match="no 'prise' to remove; did you mean 'price'"):
        completed(tmp_path, amendments={"prise": None})


def test_every_column_that_is_left_out_is_named_unless_the_job_uses_it(tmp_path):
    rows = ROWS.assign(request=[f"r{n}" for n in range(200)], day="2024-03-01")
    rows.loc[150:, "day"] = "2024-03-02"
    split = {"column": "day", "valid_from": "2024-03-02"}
    _, said = completed(tmp_path, rows, data={"label": "label", "split": split})
    assert "'year' is left out" in said and "'request' is left out" in said
    assert "'day'" not in said


@pytest.mark.parametrize("labels", [[], [0]])
def test_columns_may_be_numbers(tmp_path, labels):
    rows = ROWS[["user", "label", "item"]].set_axis([1, 0, 2], axis=1)
    tree = {"run_dir": str(tmp_path), "data": {} if labels else {"label": 0}}
    job = complete_job(tree, {"train": rows}, labels, print)
    assert (job.all_tasks[0].label, list(job.features)) == ("0", ["1", "2"])
    assert prepare(job).rows_read == 200


def test_the_jobs_keys_say_how_the_sample_is_read(tmp_path):
    ROWS.to_csv(tmp_path / "text", sep="~", header=False, index=False, encoding="utf-16")
    data = {"encoding": "utf-16", "delimiter": "~", "columns": list(ROWS)}
    job, _ = completed(tmp_path, tmp_path / "text", data=data)
    assert job.features == completed(tmp_path)[0].features


def test_a_run_that_began_without_answers_about_its_text_gets_none(tmp_path):
    ROWS.to_csv(path := tmp_path / "rows.csv", index=False)
    assert completed(tmp_path, path)[0].data.delimiter == ","
    (tmp_path / "job.yaml").write_text("data: {format: auto, delimiter: null}")
    data = completed(tmp_path, path)[0].data
    assert (data.format, data.delimiter, data.header) == ("auto", None, None)


def test_nothing_is_in_doubt_that_the_caller_has_said(tmp_path):
    rows = ROWS.assign(label=[n % 5 for n in range(200)])
    assert "the task is regression" in completed(tmp_path, rows)[1]
    assert "the task is regression" not in completed(tmp_path, rows, task="poisson")[1]
    assert "Unsure: 'age'" in completed(tmp_path)[1]
    assert "Unsure: 'age'" not in completed(tmp_path, amendments={"age": {"kind": "numeric"}})[1]


def test_a_float_beside_text_with_decimal_commas_keeps_its_value(tmp_path):
    rows = pd.DataFrame({"label": [0, 1], "price": [2.125, "1.348,5"]})
    price = {"kind": "numeric", "decimal": ",", "buckets": 2}
    job, _ = completed(tmp_path, rows, features={"price": price})
    assert pd.read_parquet(job.data.train[0])["price"].tolist() == ["2,125", "1.348,5"]

import pandas as pd
import pytest

from ctrdist.errors import JobError
from ctrdist.suggest.complete import complete_job
from tests.jobs import make_rows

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
    assert (job.features["price"].buckets, job.features["price"].dim) == (32, 4)


def test_a_misspelt_removal_is_refused(tmp_path):
    with pytest.raises(JobError, match="no 'prise' to remove; did you mean 'price'"):
        completed(tmp_path, amendments={"prise": None})

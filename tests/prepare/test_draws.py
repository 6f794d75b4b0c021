"""What is drawn at random for each row: its split, whether it stays, and which ids are hidden."""

import numpy as np
import pandas as pd
import pytest

from ctrdist.errors import JobError
from ctrdist.features.vocabulary import UNSEEN
from ctrdist.formats import files
from tests.features.test_encoder import encode
from tests.jobs import make_job
from tests.prepare.prepared import prepare, rows_of

ROWS = 6000
NUMBER = {"row": {"kind": "numeric", "scale": "none"}}


def splits_of(folder, path, features):
    changes = {"data.train": str(path), "data.valid": None, "features": NUMBER | features}
    changes |= {"data.split": {"valid": 0.2, "test": 0.1}, "data.keep_negatives": 0.5}
    prepared = prepare(make_job(folder, changes, rows=1))
    return {split: rows_of(prepared, split)["x0"] for split in prepared.splits}


def test_the_split_and_the_sample_depend_on_no_feature_format_or_chunk(tmp_path, monkeypatch):
    wide = {f"c{i}": np.arange(ROWS) % 3 for i in range(500)}
    frame = pd.DataFrame({"label": np.arange(ROWS) % 2, "row": np.arange(ROWS)} | wide)
    frame.to_parquet(tmp_path / "wide.parquet", row_group_size=1700)
    frame.iloc[:, :3].to_csv(tmp_path / "narrow.csv", index=False)
    one = {"c0": {"hash_size": 5}}
    expected = splits_of(tmp_path, tmp_path / "wide.parquet", one)
    sizes = [len(expected[split]) / ROWS for split in ("train", "valid", "test")]
    assert sizes == pytest.approx([0.7 * 0.75, 0.2, 0.1], abs=0.02)
    many = {"c": {"columns": "c0..c499", "hash_size": 5}}  # which makes the chunks shorter
    assert splits_of(tmp_path, tmp_path / "wide.parquet", many) == expected
    monkeypatch.setattr(files, "CHUNK_BYTES", 10_000)
    assert splits_of(tmp_path, tmp_path / "narrow.csv", one) == expected


def test_sampled_rates_keep_the_odds_that_the_correction_assumes(tmp_path):
    rates = np.resize([0, 0.1, 0.5, 1], 4 * ROWS)
    pd.DataFrame({"label": rates, "row": rates, "a": 1}).to_csv(tmp_path / "train.csv")
    changes = {"features": NUMBER | {"a": {}}, "data.valid": None, "data.keep_negatives": 0.25}
    kept = pd.DataFrame(rows_of(prepare(make_job(tmp_path, changes)))).groupby("x0").label
    rates = np.unique(rates)
    assert list(kept.sum() / ROWS) == pytest.approx(rates, abs=0.015)
    assert list((kept.count() - kept.sum()) / ROWS) == pytest.approx(0.25 * (1 - rates), abs=0.015)


def test_ids_are_hidden_in_training_rows_only_and_rare_ones_most(tmp_path):
    is_rare = np.arange(ROWS) % 3 == 0
    users = np.where(is_rare, 100 + np.arange(ROWS), 1 + np.arange(ROWS) % 20)
    frame = pd.DataFrame({"label": np.arange(ROWS) % 2, "user": users, "day": 1 + users % 7})
    frame["tags"] = [f"t{user}|all" for user in users]
    for split in ("train", "valid"):
        frame.to_csv(tmp_path / f"{split}.csv")
    cross = {"kind": "cross", "columns": ["user", "day"], "hash_size": 10**6}
    features = {"user": {}, "day": {"min_count": 5}, "tags": {"kind": "multi"}, "both": cross}
    prepared = prepare(job := make_job(tmp_path, {"features": features}))
    train, valid = (pd.DataFrame(rows_of(prepared, split)) for split in ("train", "valid"))
    assert UNSEEN not in {*valid.id0, *valid.id1, *valid.id2.explode()}
    for hidden in (train.id0 == UNSEEN, train.id2.str[0] == UNSEEN):
        assert 0.15 < hidden[is_rare].mean() < 0.25 and not hidden[~is_rare].any()
    assert 0.005 < (train.id1 == UNSEEN).mean() < 0.015
    assert prepared.training_shares["user"].unseen == 0
    as_new = frame.assign(
        user=frame.user.mask(train.id0 == UNSEEN, -5), day=frame.day.mask(train.id1 == UNSEEN, -5)
    )
    assert encode(prepared.encoder(job), **as_new)["id3"] == list(train.id3)


def split_by_time(folder, times, valid_from):
    rows = {"label": [0, 1] * 3, "user": [1, 2, 3] * 2, "at": np.repeat(times, [4, 2])}
    pd.DataFrame(rows).to_csv(folder / "train.csv", index=False)
    split = {"column": "at", "valid_from": valid_from}
    return prepare(
        make_job(folder, {"features": {"user": {}}, "data.valid": None, "data.split": split})
    )


@pytest.mark.parametrize(
    ("times", "given", "unit", "advised"),
    [
        ([1709800000000, 1709900000000], "2024-03-08", "milliseconds", 1709856000000),
        ([1709800000 * 10**9, 1709900000 * 10**9], "2024-03-08", "nanoseconds", 1709856000 * 10**9),
        ([20240307, 20240308], "2024-03-08", "days written as numbers", 20240308),
        (["2024-03-07", "2024-03-08"], 1709856000000, "dates or Unix seconds", 1709856000),
    ],
)
def test_a_split_in_another_unit_than_its_column_says_what_to_set(
    tmp_path, times, given, unit, advised
):
    with pytest.raises(JobError, match=f"holds {unit}, such as {times[0]},.* set it to {advised}$"):
        split_by_time(tmp_path, times, given)
    assert split_by_time(tmp_path, times, advised).splits["valid"].rows == 2


def test_a_date_whose_day_could_be_its_month_is_refused(tmp_path):
    with pytest.raises(JobError, match=r"line 2, column 'at': '03/07/2024' is not a time.*ISO"):
        split_by_time(tmp_path, ["03/07/2024", "03/08/2024"], "2024-03-08")

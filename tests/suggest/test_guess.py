"""A column is taken for what it is, or is said to be left out."""

import numpy as np
import pandas as pd
import pytest

from ctrdist.config.load import changed
from ctrdist.suggest.leaks import history_leaks
from tests.formats.read import draft
from tests.prepare.prepared import prepare

ROWS = 200


def drafted(folder, cell, name="c", suffix="csv"):
    rows = range(ROWS)
    frame = pd.DataFrame({"label": [n % 2 for n in rows], "site": [n % 7 for n in rows]})
    frame[name] = [cell(n) for n in rows]
    write = frame.to_csv if suffix == "csv" else frame.to_parquet
    write(folder / "rows", index=False)
    return draft(folder / "rows", folder)


def price(n):
    return n * 7919 % 2003 + 0.25


def european(n):
    return f"{price(n):,.2f}".translate(str.maketrans(",.", ".,"))


@pytest.mark.parametrize(("spelled", "decimal"), [(price, None), (european, ",")])
@pytest.mark.parametrize("stray", ["#DIV/0!", "-"])
def test_numbers_with_a_stray_cell_are_numbers_and_the_cell_is_named(
    tmp_path, spelled, decimal, stray
):
    job, notes = drafted(tmp_path, lambda n: stray if n == 40 else spelled(n))
    assert (job.features["c"].kind, job.features["c"].decimal) == ("numeric", decimal)
    assert f"{stray!r} in {tmp_path}/rows, line 42 is not a number" in notes
    assert prepare(job).rows_read == ROWS


def test_a_mistyped_number_is_not_taken_for_a_missing_one(tmp_path):
    job, notes = drafted(tmp_path, lambda n: "12.5.0" if n == 40 else price(n))
    assert (job.features["c"].kind, job.features["c"].missing) == ("numeric", None)
    assert "line 42 is not a number; mend it" in notes


@pytest.mark.parametrize("separator", [" ", ",", "|"])
def test_joined_ids_are_a_bag_even_if_no_two_lists_are_alike(tmp_path, separator):
    job, _ = drafted(
        tmp_path, lambda n: separator.join(map(str, [n % 40, n // 40, 7][: 2 + n % 2]))
    )
    assert job.features["c"].separator == separator
    assert prepare(changed(job, {"data.split.valid": 0})).fields["c"]["values"] == 40


@pytest.mark.parametrize(
    "values",
    [["New York", "Rio de Janeiro"], ["SW1A 1AA", "EC1A 1BB"], ["10.15.7", "1.2.10"], ["$5", "$9"]],
)
def test_names_with_spaces_and_digits_stay_categories(tmp_path, values):
    assert drafted(tmp_path, lambda n: values[n % 3 % 2])[0].features["c"].kind == "categorical"


@pytest.mark.parametrize(
    ("name", "cell", "reason"),
    [
        ("c", lambda n: f"03/{1 + n % 9:02}/2024", "dates such as '03/01/2024'"),
        ("c", lambda n: f"{1 + n % 9}.3.2024 10:00", "dates such as '1.3.2024 10:00'"),
        ("c", lambda n: f"Mar {1 + n % 9}, 2024", "dates such as 'Mar 1, 2024'"),
        (
            "c",
            lambda n: f"2024-03-0{1 + n % 9}",
            "a time, whose values don't come again; `kind: time`",
        ),
        ("c", lambda n: f"${price(n)}", "numbers such as '$0.25'"),
        ("c", lambda n: f"{1000 + price(n):,}", "numbers such as '1,000.25'"),
        ("c", lambda n: f"{1000 + n * 13:,}", "numbers such as '1,000'"),
        ("user_id", lambda n: f"1.2345{n % 9}E+11", "ids that have lost digits"),
        ("user_id", lambda n: 2.0**60 * (1 + n % 9), "ids that have lost digits"),
        ("c", lambda n: f"r{n}", "a row id"),
    ],
)
def test_a_column_that_cant_be_used_is_printed_with_the_reason(tmp_path, name, cell, reason):
    job, notes = drafted(tmp_path, cell, name)
    assert list(job.features) == ["site"] and f"{name!r} is left out: {reason}" in notes


@pytest.mark.parametrize("spelled", [list, str, lambda ids: "|".join(map(str, ids))])
@pytest.mark.parametrize(("if_clicked", "warned"), [(1, True), (0.3, False), (0, False)])
def test_a_history_that_holds_its_clicked_candidate_is_warned_of(
    tmp_path, spelled, if_clicked, warned
):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"label": np.arange(400) % 2, "item": random.integers(50, size=400)})
    histories = random.integers(50, size=(400, 5))
    repeats = (frame.label == 1) & (random.random(400) < if_clicked)
    histories[repeats, -1] = frame.item[repeats]
    frame.assign(seen=list(map(spelled, histories.tolist()))).to_parquet(tmp_path / "rows")
    job, notes = draft(tmp_path / "rows", tmp_path)
    warning = "'seen' may give the label away: it already holds the row's 'item' in 100% of the"
    assert (warning in notes, "away" in notes) == (warned, warned)
    assert not history_leaks(job)
    features = {"item": {}, "seen": {"kind": "sequence", "target": "item"}}
    job = type(job).model_validate({"run_dir": job.run_dir, "data": job.data, "features": features})
    assert [warning in text for text in history_leaks(job)] == ([True] if warned else [])


@pytest.mark.parametrize(("other", "decimal"), [(european, ","), (price, None)])
def test_a_point_before_three_digits_is_read_as_the_other_columns_suggest(tmp_path, other, decimal):
    rows = (f"{n % 2};{other(n)};{1 + n % 9}.{n * 37 % 1000:03}\n" for n in range(ROWS))
    (tmp_path / "rows").write_text("label;price;views\n" + "".join(rows))
    job, notes = draft(tmp_path / "rows", tmp_path)
    assert job.features["views"].decimal == decimal
    assert ("took the point in '1.000'" in notes) == bool(decimal)

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ctrdist
from ctrdist import JobError, api
from ctrdist.daily.job import update_job
from ctrdist.errors import Rejected
from tests.daily.days import first_run, rows_of_day, update, write
from tests.jobs import train
from tests.ranks import TWO

BROKEN = {
    "no clicks": (lambda day: day.assign(click=0), "the rate of 'click' is 0%"),
    "shifted labels": (lambda day: day.assign(click=np.roll(day.click, 1000)), "AUC on 'click'"),
    "inverted labels": (lambda day: day.assign(click=1 - day.click), "AUC on 'click'"),
    "only clicks": (lambda day: day[day.click == 1], "the rate of 'click' is 100%"),
    "each row twice": (lambda day: pd.concat([day, day]), "more than once is 100.0%"),
    "yesterday's rows": (lambda _: rows_of_day(1).sample(frac=1, random_state=0), "seen before"),
    "half of yesterday's": (lambda day: pd.concat([day, rows_of_day(1)[::2]]), "seen before"),
    "no users": (lambda day: day.assign(user=None), "'user' is missing is 100.0%"),
    "swapped columns": (lambda day: day.assign(user=day["item"], item=day.user), "unseen values"),
    "no clicks on tablets": (
        lambda day: day.assign(click=day.click * (day.device != "tablet")),
        "on values of 'device' whose rate has leapt",
    ),
    "an empty file": (lambda day: day[:0], "day.parquet has no rows"),
    "prices in cents": (lambda day: day.assign(price=day.price * 100), "values of 'price'"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_day_is_stopped_with_its_evidence(first, tmp_path, command, name):
    broken, evidence = BROKEN[name]
    data = write(tmp_path / "day.parquet", broken(rows_of_day(2)))
    status, said = command("update", first, data, tmp_path / "run")
    assert status == 2 and evidence in said
    assert command("export", tmp_path / "run", tmp_path / "bundle")[0] == 2
    assert not list(tmp_path.glob("run/checkpoints/*")) and not (tmp_path / "bundle").exists()


def test_the_report_and_the_next_update_say_why_a_day_was_stopped(first, tmp_path):
    with pytest.raises(JobError):
        update(first, rows_of_day(2).assign(user=None), tmp_path)
    api.report(tmp_path / "run", tmp_path / "report.html")
    assert "was stopped: the " in (page := (tmp_path / "report.html").read_text())
    assert "is missing is 100.0%; usual is 0.0%" in page
    with pytest.raises(JobError, match=f"{first} is still the newest good run"):
        update(tmp_path / "run", rows_of_day(3), tmp_path / "next")


def test_a_copy_of_the_first_file_in_another_format_counts_as_seen(first, tmp_path):
    rows_of_day(1).to_csv(tmp_path / "copy.csv", index=False)
    with pytest.raises(Rejected, match=f"(?s)seen before.*the very rows of {first}"):
        api.update(first, tmp_path / "copy.csv", tmp_path / "run")


def test_a_worse_model_is_stopped_on_all_ranks_and_leaves_no_checkpoint(first, tmp_path):
    data = write(tmp_path / "day.parquet", rows_of_day(2))
    keys = ["tables.lr=0", "tables.shrink=20", "checkpoint.every_steps=20"]
    with pytest.raises(Rejected, match="held-out rows, the new model's"):
        train(update_job(str(first), [str(data)], str(tmp_path / "run"), keys), TWO)
    assert not list(tmp_path.glob("run/checkpoints/*"))
    assert api.update(first, data, tmp_path / "run")["accepted"] == []


def test_an_accepted_change_becomes_normal_and_may_end(first, tmp_path):
    with pytest.raises(Rejected, match="the rate of 'click'"):
        update(first, rows_of_day(2, shift=1.5), tmp_path / "2")
    result = update(first, rows_of_day(2, shift=1.5), tmp_path / "2", accept=True)
    assert "the rate of 'click'" in " ".join(result["accepted"])
    assert update(tmp_path / "2/run", rows_of_day(3, shift=1.5), tmp_path / "3")["accepted"] == []
    assert update(tmp_path / "3/run", rows_of_day(4), tmp_path / "4")["accepted"] == []
    with pytest.raises(Rejected, match="the rate of 'click' is 0%"):
        update(tmp_path / "4/run", rows_of_day(5).assign(click=0), tmp_path / "5")


def test_an_update_that_is_not_checked_yet_is_not_exported(first, tmp_path):
    update(first, rows_of_day(2), tmp_path)
    (tmp_path / "run/result.json").unlink()
    with pytest.raises(JobError, match="is not finished"):
        api.export(tmp_path / "run", tmp_path / "bundle")


def test_rare_clicks_pass_and_their_absence_does_not(tmp_path):
    def day(number):
        return rows_of_day(number, 12_000, shift=-4)

    run = first_run(tmp_path, "train.epochs=1", rows=day(1))
    assert day(2).click.mean() < 0.015
    assert update(run, day(2), tmp_path / "2")["accepted"] == []
    with pytest.raises(Rejected, match="the rate of 'click' is 0%"):
        update(tmp_path / "2/run", day(3).assign(click=0), tmp_path / "3")


def test_a_first_run_without_validation_rows_still_finds_shuffled_labels(tmp_path):
    run = first_run(tmp_path, "data.split.valid=0", "validation.patience=null", "train.epochs=4")
    day = rows_of_day(2)
    with pytest.raises(Rejected, match="AUC on 'click'"):
        update(run, day.assign(click=np.roll(day.click, 1)), tmp_path)
    assert update(run, day, tmp_path)["accepted"] == []


def test_rows_that_repeat_by_nature_and_a_weekday_stop_no_day(tmp_path):
    def day(number):
        return rows_of_day(number, 1000)[["item", "device", "click"]].assign(weekday=number % 7)

    run = first_run(tmp_path, "train.epochs=2", rows=pd.concat(map(day, range(7))))
    for number in (7, 8, 9):
        assert update(run, day(number), tmp_path / str(number))["accepted"] == []
        run = tmp_path / f"{number}/run"
    with pytest.raises(Rejected, match="the very rows of"):
        update(run, day(8)[::-1], tmp_path / "again")


def test_a_regression_is_stopped_when_its_unit_changes(tmp_path):
    def day(number):
        rows = rows_of_day(number, 1500)
        return rows.assign(click=30 + 20 * rows.click + np.log(rows.price))

    run = first_run(tmp_path, "train.epochs=3", "checkpoint.same_files=true", rows=day(1))
    with pytest.raises(Rejected, match="the mean of 'click'"):
        update(run, day(2).assign(click=day(2).click / 60), tmp_path)
    assert update(run, day(2), tmp_path)["accepted"] == []


def test_validation_rows_that_the_chain_trained_on_are_refused(first, tmp_path):
    old = write(tmp_path / "old.parquet", rows_of_day(1)[:1000])
    with pytest.raises(JobError, match=r"data\.valid has rows that the chain trains on"):
        update(first, rows_of_day(2), tmp_path, f"data.valid={old}")


def test_compare_can_fail_on_a_worse_model(first, tmp_path, command):
    day = rows_of_day(2)
    update(first, day.assign(click=1 - day.click), tmp_path, accept=True)
    later = write(tmp_path / "later.parquet", rows_of_day(3))
    status, said = command("compare", first, tmp_path / "run", later, "--fail-if-worse")
    assert status == 2 and "worse" in said
    status, said = command("compare", tmp_path / "run", first, later, "--fail-if-worse")
    assert status == 0 and json.loads(said)["worse"] == []


def test_real_days_pass_from_inits_job_and_make_the_model_better(real_data, tmp_path):
    for number in range(1, 6):
        rows = pd.read_parquet(real_data / f"kuairand/day_{number}.parquet")
        write(tmp_path / f"day_{number}.parquet", rows.drop(columns=["long_view", "is_like"]))
    ctrdist.fit(tmp_path / "day_1.parquet", label="is_click", run_dir=tmp_path / "1")
    for number in (2, 3, 4):
        api.update(
            tmp_path / str(number - 1), tmp_path / f"day_{number}.parquet", tmp_path / str(number)
        )
        if number > 2:
            shutil.rmtree(tmp_path / str(number - 1))
    gain = api.compare(tmp_path / "1", tmp_path / "4", tmp_path / "day_5.parquet")["auc"]
    assert gain["interval"][0] > 0


@pytest.mark.parametrize(
    ("column", "evidence"), [("label", "misses the rate of 'label'"), ("age", "'age' is missing")]
)
def test_a_released_chain_is_checked_from_its_next_day_on(tmp_path, column, evidence):
    run = shutil.copytree(Path(__file__).parents[1] / "stored/v3/run", tmp_path / "old")
    rows = pd.read_csv(Path(__file__).parents[1] / "stored/v3/new.csv")
    with pytest.raises(Rejected, match=evidence):
        update(run, rows.assign(**{column: 0 if column == "label" else None}), tmp_path)


def test_weights_in_another_unit_are_stopped(first, tmp_path):
    with pytest.raises(Rejected, match="the mean weight of a row is 100; usual is 1,"):
        update(first, rows_of_day(2).assign(w=100), tmp_path, "data.weight=w")


def test_an_added_feature_that_gives_the_label_away_gets_a_warning(first, tmp_path, capsys):
    day = rows_of_day(2)
    update(first, day.assign(bought=day.click), tmp_path, "features.bought={}")
    assert "leapt with 'bought', which may give the label away" in capsys.readouterr().err
    without = write(tmp_path / "without.parquet", rows_of_day(3))
    assert api.compare(first, tmp_path / "run", without)["rows"] == len(day)
    assert ctrdist.load(tmp_path / "run").evaluate(rows_of_day(3))["rows"] == len(day)

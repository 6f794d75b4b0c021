"""`kind: time`, against Python's own calendar."""

import datetime
import random
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from ctrdist import JobError, Predictor, api
from ctrdist.formats.files import Chunk
from ctrdist.formats.parse import parse
from tests.features.doors import RECIPE, assert_recipe_agrees, encoder_for, recipe_of
from tests.jobs import make_job, write_csv
from tests.serve.served import served

UTC = datetime.UTC
BERLIN = {"zone": "Europe/Berlin"}


def time_encoder(**keys):
    return encoder_for({"at": {"kind": "time"} | keys})


def parts_of(values, **keys):
    """The hour and the weekday of each value, with −1 for a missing one."""
    encoder = time_encoder(**keys)
    table = encoder.encode(raw := parse(Chunk("rows", pa.table({"at": values})), ["at"], ""))
    raw.refuse_bad_rows()
    return [tuple(row - 1 for row in ids.values()) for ids in table.to_pylist()]


@pytest.mark.parametrize(
    "zone", ["UTC", "Europe/Berlin", "America/St_Johns", "Australia/Lord_Howe"]
)
def test_every_form_gives_the_hour_and_weekday_of_the_zone(zone):
    changes = ["2024-03-31", "2024-10-27", "2024-03-10", "2024-04-06", "2040-03-25", "1969-12-31"]
    days = [datetime.datetime.fromisoformat(day).replace(tzinfo=UTC) for day in changes]
    steps = [900 * quarter + before for quarter in range(96) for before in (-1, 0)]
    moments = [day + datetime.timedelta(seconds=step) for day in days for step in steps]
    local = [moment.astimezone(ZoneInfo(zone)) for moment in moments]
    expected = [(time.hour, time.weekday()) for time in local] + [(-1, -1)]
    seconds = [int(moment.timestamp()) for moment in moments]
    forms = [
        (pa.array([*moments, None], pa.timestamp("ns", "Asia/Tokyo")), {}),
        (pa.array([*moments, None], pa.timestamp("ms")), {"without_offset": "utc"}),
        ([t.replace(tzinfo=None) for t in local] + [None], {"without_offset": "local"}),
        ([time.isoformat() for time in local] + [""], {}),
        ([f"{time:%F %T}.999999 UTC" for time in moments] + ["NaT"], {}),
        ([*seconds, -999], {"unit": "s", "missing": -999}),
        ([f"{second + 0.5}" for second in seconds] + [None], {"unit": "s"}),
    ]
    for values, keys in forms:
        assert parts_of(values, zone=zone, **keys) == expected, keys


@pytest.mark.parametrize(("unit", "factor"), [("ms", 10**3), ("us", 10**6), ("ns", 10**9)])
def test_a_number_counts_its_unit(unit, factor):
    friday_at_two = int(datetime.datetime(2024, 3, 8, 14, tzinfo=UTC).timestamp())
    values = [(friday_at_two - 1) * factor, friday_at_two * factor]
    assert parts_of(values, unit=unit) == [(13, 4), (14, 4)]


@pytest.mark.parametrize("dates", [["2024-03-08"], [datetime.date(2024, 3, 8)]], ids=str)
def test_a_date_has_its_weekday_in_any_zone(dates):
    keys = {"zone": "America/Los_Angeles", "without_offset": "utc"}
    assert parts_of(dates, parts="weekday", **keys) == [(4,)]


@pytest.mark.parametrize(
    ("values", "keys", "message"),
    [
        ([1709906400], {}, "is a number; set the feature's `unit`"),
        (["20240308"], {}, "is a number; set the feature's `unit`"),
        ([1709906400000], {"unit": "s"}, "not between the years 1000 and 2999; check .* `unit`"),
        ([1709906400], {"unit": "ms"}, "is in 1970 if it counts ms"),
        ([20240308], {"unit": "s"}, "is in 1970 if it counts s"),
        (["2024-03-08 14:00"], BERLIN, "may be in UTC or in Europe/Berlin; .* `without_offset`"),
        ([datetime.datetime(2024, 3, 8)], BERLIN, "`without_offset`"),
        (["2024-03-08"], {}, "has no time of day; set `parts: weekday`"),
        (["03/08/2024 14:00"], {}, "is not a time, written as"),
        (["2023-02-29 14:00"], {}, "is not a time"),
        (np.float32([1709906400]), {"unit": "s"}, "holds float; a time is"),
        ([datetime.time(14)], {}, "holds time64"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_key_to_set(values, keys, message):
    with pytest.raises(JobError, match=f"column 'at'.*{message}"):
        parts_of(values, **keys)


def test_an_unknown_zone_is_refused():
    with pytest.raises(JobError, match=r"features\.at\.zone: .*did you mean 'Europe/Berlin'"):
        time_encoder(zone="Europe/Berlim")


@pytest.mark.parametrize(
    "keys",
    [
        {},
        BERLIN | {"unit": "s", "missing": ["-1", "never"]},
        BERLIN | {"unit": "ms", "without_offset": "utc", "parts": "weekday"},
        {"zone": "Asia/Kolkata", "without_offset": "local", "parts": "weekday"},
    ],
    ids=str,
)
def test_the_onnx_recipe_reads_each_text_as_the_encoder_does(tmp_path, keys):
    draw = random.Random(0)
    dates = ["2024-03-31", "2024-10-27", "2040-07-01", "1969-12-31", "2024-02-30", "0001-01-01"]
    clocks = ["", "T00:59:59.9", " 01:00", "t23:30:00,5", "T24:00:00", "T12:00:60", "T1:00"]
    offsets = ["", "", "Z", " UTC", "+01:00", "-0330", "+05", "+25:00", " CET"]
    cells = ["".join(map(draw.choice, (dates, clocks, offsets))) for _ in range(300)]
    cells += ["", "NaT", "Never", "-1", "-1.0", "0", "1711846800", "1.7118468e12", "1e40", "true"]
    encoder = time_encoder(**keys)
    assert_recipe_agrees(encoder, recipe_of(encoder, tmp_path), [{"at": cell} for cell in cells])


def rows_of_day(day):
    """People click in Berlin's evening."""
    draw, rows = random.Random(day), []
    for _ in range(600):
        at = datetime.datetime(2024, 3, 29, tzinfo=UTC) + datetime.timedelta(day + draw.random())
        rate = 0.8 if at.astimezone(ZoneInfo("Europe/Berlin")).hour >= 16 else 0.2
        row = {"label": int(draw.random() < rate), "user": f"u{draw.randrange(5)}"}
        rows.append(row | {"at": at.isoformat(), "sent": int(1000 * at.timestamp())})
    return rows


def test_it_is_trained_crossed_added_by_an_update_exported_and_served(tmp_path):
    days = [write_csv(tmp_path / f"day-{day}.csv", rows_of_day(day)) for day in range(3)]
    features = {
        "user": {},
        "at": {"kind": "time"} | BERLIN,
        "habit": {"kind": "cross", "columns": ["user", "at_hour"], "hash_size": 200},
    }
    data = {"train": days[0], "valid": None}
    api.train(job := make_job(tmp_path, {"features": features, "data": data, "train.epochs": 4}))
    api.update(job.run_dir, days[1], tmp_path / "new", "features.sent={kind: time, unit: ms}")
    api.export(tmp_path / "new", bundle := tmp_path / "bundle", onnx=True)
    assert api.evaluate(bundle, days[2])["auc"] > 0.7
    predictor, rows = Predictor(bundle), rows_of_day(2)[:20]
    expected = pytest.approx(predictor.predict(days[2])[:20], abs=1e-5)

    scorer = RECIPE["Scorer"](bundle / "onnx")
    assert [scorer.scores({k: str(v) for k, v in row.items()})[0] for row in rows] == expected
    frame = pd.DataFrame(rows)
    assert predictor.predict(frame.assign(at=pd.to_datetime(frame["at"]))) == expected
    assert predictor.predict(rows) == expected
    with served(bundle) as server:
        answer = server.session.post(f"{server.url}/score", json={"rows": rows})
    assert answer.json()["scores"] == expected
    first, second = (datetime.datetime.fromisoformat(row["at"]) for row in rows[:2])
    mixed = [rows[0] | {"at": first}, rows[1] | {"at": second.replace(tzinfo=None)}]
    with pytest.raises(JobError, match=r"row 2, column 'at'.* has no offset"):
        predictor.predict(mixed)

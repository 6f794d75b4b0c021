"""`ctrdist init`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ctrdist import api
from ctrdist.config.load import load_job
from ctrdist.errors import JobError
from ctrdist.suggest import guess
from tests.formats.test_formats import SAVED
from tests.jobs import make_rows, train, write_csv
from tests.prepare.prepared import prepare

ROWS = make_rows(300)


def drafted(path, **options):
    doubts = api.init(path, job := f"{path}.yaml", **options)
    with open(job) as file:
        return load_job(job), file.read(), doubts


def test_the_job_trains_as_it_stands_and_says_what_is_left_out(tmp_path):
    rows = [
        {"": n, "request": f"r{n}", "when": f"2024-03-01 10:{n % 60:02}", **row}
        for n, row in enumerate(make_rows(2000))
    ]
    job, text, doubts = drafted(write_csv(tmp_path / "rows.csv", rows))
    kinds = {name: feature.kind for name, feature in job.features.items()}
    assert kinds == dict.fromkeys(["user", "item", "age"], "categorical") | {
        "price": "numeric",
        "tags": "multi",
    }
    for reason in ("'' is left out: an index", "'request' is left out: a row id", "'when' is left"):
        assert reason in text
    assert [doubt.partition(":")[0] for doubt in doubts] == ["'age'", "'tags'"]
    assert train(job)["valid"]["auc"] > 0.75


@pytest.mark.parametrize("how", SAVED)
def test_text_as_people_save_it_gives_the_same_features(tmp_path, how):
    clean, _, _ = drafted(write_csv(tmp_path / "clean.csv", ROWS))
    (tmp_path / "saved").write_bytes(SAVED[how]((tmp_path / "clean.csv").read_bytes()))
    job, _, _ = drafted(tmp_path / "saved")
    assert {name.lower(): feature for name, feature in job.features.items()} == clean.features
    assert sum(split.rows for split in prepare(job).splits.values()) == 300


@pytest.mark.parametrize("options", [{}, {"label": "2", "positive": "buy"}, {"label": "-1"}])
def test_a_file_without_a_header_and_with_words_for_labels(tmp_path, options):
    lines = (
        f"{r['user']},{r['price'] or '?'},{'buy' if n % 3 == 0 else 'pass'}\n"
        for n, r in enumerate(ROWS)
    )
    (tmp_path / "rows").write_text("".join(lines))
    job, _, doubts = drafted(tmp_path / "rows", **options)
    assert (job.data.label, job.data.positive, job.data.negative) == (
        "column2",
        ("buy",),
        ("pass",),
    )
    assert job.features["column1"].kind == "numeric" and job.data.missing == ("?",)
    assert bool(doubts) == ("positive" not in options)


def test_awkward_names_stay_text(tmp_path):
    names = ["a: b", "# c", "null", "1", "x\nrun_dir: /", "é😀", "{[", "'"]
    table = pa.table({"label": [0, 1] * 9} | {name: ["p", "q"] * 9 for name in names})
    pq.write_table(table, tmp_path / "rows")
    assert list(drafted(tmp_path / "rows")[0].features) == names


def test_a_column_of_very_many_values_is_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(guess, "HASH_FROM_VALUES", 20)
    features = drafted(write_csv(tmp_path / "rows.csv", ROWS))[0].features
    assert (features["user"].hash_size, features["item"].hash_size) == (None, 30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "lable"}, "did you mean 'label'"),
        ({"label": "6"}, "positions go from 0 to 5"),
        ({"label": "user"}, "holds 12 values"),
        ({"positive": "yes"}, "never holds 'yes'"),
    ],
)
def test_a_wrong_label_is_refused(tmp_path, options, message):
    with pytest.raises(JobError, match=message):
        drafted(write_csv(tmp_path / "rows.csv", ROWS), **options)


def test_every_real_file_trains_or_is_scored(real_data, tmp_path):
    paths = sorted(
        path
        for name in ("adult", "criteo", "libffm", "libsvm")
        for path in real_data.glob(f"{name}/**/*.*")
    )
    for path in sorted(paths, key=lambda path: "unlabelled" in path.name):
        name = tmp_path / f"{path.parent.name}-{path.stem}"
        if "unlabelled" in path.name:
            with pytest.raises(JobError, match="`ctrdist predict` scores them"):
                api.init(path, f"{name}.yaml")
            api.export(tmp_path / "runs/criteo-valid", tmp_path / "bundle", overwrite=True)
            assert api.predict(tmp_path / "bundle", path, f"{name}.csv") >= 200
        else:
            api.init(path, f"{name}.yaml")
            result = train(load_job(f"{name}.yaml", ["train.epochs=3"]))
            assert result["valid"]["rows"] < 1000 or result["valid"]["auc"] > 0.68, path
    assert len(paths) > 10


def rows_with(column):
    random = np.random.default_rng(0)
    clicks = random.random(4000) < 0.2
    return [
        {"click": int(click), "site": random.integers(9), "c": column(click, random)}
        for click in clicks
    ]


@pytest.mark.parametrize(
    "column",
    [
        lambda click, random: int(click and random.random() < 0.1),
        lambda click, random: round(random.exponential(9), 2) if click else 0,
        lambda click, random: round(random.exponential(9), 2) if click else None,
        lambda click, random: random.normal(6 * click),
        lambda click, random: "opened" if click else random.choice(["skipped", "hidden"]),
    ],
    ids=["a purchase", "a dwell time", "filled after a click", "a score", "an outcome"],
)
def test_a_column_that_gives_the_label_away_is_warned_of(tmp_path, column):
    job, _, doubts = drafted(write_csv(tmp_path / "rows.csv", rows_with(column)))
    (warning,) = (doubt for doubt in doubts if "away" in doubt)
    assert warning.startswith("'c' may give the label away") and "c" in job.features


@pytest.mark.parametrize(
    "column",
    [
        lambda click, random: int(random.random() < (0.7 if click else 0.1)),
        lambda click, random: random.normal(1.5 * click),
        lambda click, random: f"user{random.integers(2000)}",
        lambda click, random: int(not click and random.random() < 0.2),
    ],
    ids=["a strong flag", "a strong number", "rare ids", "a place without clicks"],
)
def test_a_strong_feature_is_no_leak(tmp_path, column):
    assert "away" not in drafted(write_csv(tmp_path / "rows.csv", rows_with(column)))[1]


def test_constant_columns_are_left_out(tmp_path):
    constants = {"one": 1, "empty": None, "word": "x"}
    rows = [row | constants | {"flag": "x" if n % 3 else None} for n, row in enumerate(ROWS)]
    job, text, _ = drafted(write_csv(tmp_path / "rows.csv", rows))
    assert set(job.features) == {"flag", *ROWS[0]} - {"label"}
    assert text.count("is the same in every row") == 3


def test_a_header_above_rows_that_look_like_libsvm(tmp_path):
    lines = (f"{n % 2}\t{n % 5}:1 7:1\n" for n in range(50))
    (tmp_path / "rows").write_text("label\ttags\n" + "".join(lines))
    assert prepare(drafted(tmp_path / "rows")[0]).fields["tags"]["values"] == 6

"""`kind: text`, against words that are split by hand and by Python's own Unicode tables."""

import random

import numpy as np
import pyarrow as pa
import pytest

from ctrdist import JobError, Predictor, api
from tests.daily import days
from tests.features.doors import RECIPE, assert_recipe_agrees, encoded_rows, encoder_for, recipe_of
from tests.life import whole_life

SIZE = 1_000_003


def text_encoder(**keys):
    return encoder_for({"query": {"kind": "text", "hash_size": SIZE} | keys})


def assert_words(cells, expected, **keys):
    rows = encoded_rows(text_encoder(**keys), {"query": cells})
    for row, words in zip(rows, expected, strict=True):
        ids = [RECIPE["hashed_id"](RECIPE["key_of"](word), SIZE) for word in words]
        shares = pytest.approx([1 / len(words) for _ in words])
        assert row.to_pylist() == [{"id0": ids, "value0": shares}], words


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("  Red SHOES,red\tsocks!", ["red", "shoes", "red", "socks"]),
        ("[men's t_shirt|2.0]", ["men", "s", "t", "shirt", "2", "0"]),
        ("CAF\u00c9 cafe\u0301 cafe", ["cafe\u0301", "cafe\u0301", "cafe"]),
        ("\uff34\uff36 \ufb01t", ["tv", "fit"]),
        ("ΦΩΣ φως", ["φωσ", "φωσ"]),
        ("हिन्दी गाने", ["हिन्दी", "गाने"]),
        ("iPhone手机が15", ["iphone", "手", "机", "か\u3099", "15"]),
        ("\u2764\ufe0fyou \u2764\ufe0f", ["you"]),
        ("?!", []),
        ("", []),
        (None, []),
    ],
    ids=ascii,
)
def test_a_text_is_the_mean_of_its_words(text, words):
    assert_words([text], [words])
    assert_words([text, "я"], [words, ["я"]])


def test_each_row_keeps_its_first_words():
    assert_words(["- a b c", None, "d"], [["a", "b"], [], ["d"]], max_length=2)


def test_a_marker_is_a_whole_cell():
    assert_words(["none", "none left"], [[], ["none", "left"]], missing="none")


@pytest.mark.parametrize("cells", [[501], [501.0], [b"501"], pa.array(["501"]).dictionary_encode()])
def test_a_typed_cell_is_read_as_its_text(cells):
    assert_words(cells, [["501"]])


def test_a_list_is_refused():
    with pytest.raises(JobError, match="column 'query' holds list"):
        encoded_rows(text_encoder(), {"query": [["red", "shoes"]]})


@pytest.mark.parametrize("keys", [{}, {"max_length": 2, "missing": ["a", "7"]}], ids=str)
def test_the_onnx_recipe_reads_each_text_as_the_encoder_does(tmp_path, keys):
    draw = random.Random(0)
    letters = "aA7.0 _-\n\0éİßẞΣς½™手がｶ・한ह\u093f\u0301\u0323\u3099\u00a0\u2764\ufe0f"
    cells = ["".join(draw.choices(letters, k=draw.randrange(9))) for _ in range(500)]
    encoder = text_encoder(**keys)
    rows = [{"query": cell} for cell in [*cells, "a", " 7.0"]]
    assert_recipe_agrees(encoder, recipe_of(encoder, tmp_path), rows)


def rows_of_day(day):
    """Only one word of a query tells of the click. Hardly any query comes twice."""
    draw, rows = random.Random(day), days.rows_of_day(day, 1000)
    rows["click"] = [int(draw.random() < 0.4) for _ in rows.index]
    queries = []
    for click in rows["click"]:
        wants = click if draw.random() < 0.9 else not click
        words = [draw.choice(["Buy", "BUY!"] if wants else ["free", "(Free)"]), f"day{day}"]
        words += [f"w{draw.randrange(30)}" for _ in range(3)]
        queries.append(" ".join(draw.sample(words, len(words))))
    return rows.assign(query=["", *queries[1:]], title=rows["device"] + " to buy")


def test_it_is_trained_updated_exported_and_served(tmp_path):
    keys = "{kind: text, table: words, min_count: 2}"
    features = [f"features.{name}={keys}" for name in ("query", "title")]
    _, scores = whole_life(tmp_path, *features, rows_of_day=rows_of_day)
    assert api.evaluate(tmp_path / "bundle", tmp_path / "3.parquet")["auc"] > 0.8

    scorer = RECIPE["Scorer"](tmp_path / "bundle/onnx")
    rows = rows_of_day(3)[:20].astype(str).to_dict("records")
    assert [scorer.scores(row)[0] for row in rows] == pytest.approx(scores[:20], rel=1e-4)

    predictor = Predictor(tmp_path / "bundle")
    shouted, learned, unseen, unheard = predictor.vectors("query", ["DAY2", "day2", "day3", "x"])
    assert np.array_equal(shouted, learned)
    assert np.array_equal(unseen, unheard)
    assert not np.array_equal(learned, unseen)


def test_an_update_adds_it_and_another_drops_it(tmp_path):
    run = days.first_run(tmp_path, rows=rows_of_day(1).drop(columns=["query", "title"]))
    days.update(run, rows_of_day(2), tmp_path / "2", "features.query={kind: text}")
    days.update(
        tmp_path / "2/run", rows_of_day(3), tmp_path / "3", "features.query=null", accept=True
    )
    rows = rows_of_day(4)[:20]
    for day, is_read in (2, True), (3, False):
        api.export(tmp_path / f"{day}/run", bundle := tmp_path / f"{day}/bundle")
        predictor = Predictor(bundle)
        changes = predictor.predict(rows) != predictor.predict(rows.assign(query=""))
        assert changes.any() == is_read

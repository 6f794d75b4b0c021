"""Several tasks, through each command."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score, root_mean_squared_error

import ctrdist
from ctrdist import api
from ctrdist.errors import JobError
from ctrdist.features.layout import layout_of
from ctrdist.model.network import Network
from tests.jobs import job_file, logged, train
from tests.rankers import TASKS, ranker_job, ranker_rows
from tests.ranks import TWO


@pytest.fixture(scope="module")
def ranker(tmp_path_factory):
    job = ranker_job(folder := tmp_path_factory.mktemp("ranker"), {"train.epochs": 2})
    result = train(job, TWO)
    api.export(job.run_dir, folder / "bundle")
    return folder, job, result


def test_each_task_is_scored_and_measured_on_its_labelled_rows(ranker, tmp_path):
    folder, job, result = ranker
    rows = pd.read_csv(folder / "valid.csv", dtype={"history": str, "cart": str})
    rows.drop(columns=["click", "bought", "seconds", "position"]).to_csv(tmp_path / "new.csv")
    for overwrite in (False, True):
        api.predict(folder / "bundle", tmp_path / "new.csv", tmp_path / "out.csv", (), overwrite)
    scores = pd.read_csv(tmp_path / "out.csv")
    assert list(scores) == ["score_click", "score_buy", "score_seconds"]
    assert (scores.score_buy <= scores.score_click).all()
    evaluated = api.evaluate(job.run_dir, folder / "valid.csv", "user", ["category"], True)
    rows.loc[rows.click == 0, "bought"] = 0
    clicked = rows[rows.click == 1]
    for name, task in TASKS.items():
        labels = rows[task.get("label", name)].dropna()
        stands_for = len(clicked) / clicked.bought.count() if name == "buy" else 1
        weights = np.where(rows.click[labels.index], stands_for, 1)
        key, metric = (
            ("rmse", root_mean_squared_error) if "kind" in task else ("auc", roc_auc_score)
        )
        expected = metric(labels, scores[f"score_{name}"][labels.index], sample_weight=weights)
        for found in (result["valid"], evaluated):
            assert found["tasks"][name]["rows"] == len(labels)
            assert found["tasks"][name][key] == pytest.approx(expected, abs=2e-3)
    assert result["valid"]["auc"] == result["valid"]["tasks"]["click"]["auc"]
    assert (
        evaluated["gauc"]
        == evaluated["tasks"]["click"]["gauc"]
        != evaluated["tasks"]["buy"]["gauc"]
    )
    assert evaluated["importance"]["history"]["tasks"]["seconds"]["rmse"] != 0
    assert not {"position", "history_categories"} & set(evaluated["importance"])
    assert (
        sum(s["tasks"]["buy"]["rows"] for s in evaluated["slices"]["category"])
        == rows.bought.count()
    )
    api.report(job.run_dir, tmp_path / "report.html")
    assert "Validation RMSE of seconds" in (tmp_path / "report.html").read_text()


def test_the_commands_print_each_task_and_plan_each_table(ranker, tmp_path, command):
    path = job_file(ranker[1], tmp_path / "job.yaml")
    status, said = command("train", path)
    assert status == 0 and "valid, buy: AUC" in said and "valid, seconds: RMSE" in said
    assert "seconds: mean label" in command("prepare", path)[1]
    plan = api.plan(path, nodes=2, gpus_per_node=2)
    assert plan.head_bytes < 2.1e9  # the head was measured
    widths = {"user": 6, "item": 9, "category": 6, "position": 3, "pair": 3}
    assert {table.table: table.width for table in plan.tables} == widths


def test_rows_without_a_header_may_lack_the_labels_and_the_position(tmp_path):
    rows = pd.DataFrame(ranker_rows(100))
    rows.to_csv(tmp_path / "train.csv", header=False, index=False)
    train(job := ranker_job(tmp_path, {"data.columns": list(rows), "data.valid": None}))
    model = ctrdist.load(job.run_dir)
    rows.iloc[:, 3:-1].to_csv(tmp_path / "new.csv", header=False, index=False)
    np.testing.assert_equal(model.predict(tmp_path / "new.csv"), model.predict(rows))
    assert model.vectors("history", [3, 4]).shape == (2, 9)


def test_a_conditional_score_is_the_product_of_two_probabilities(tmp_path):
    job = ranker_job(tmp_path, {"features": {"user": {}}, "model.name": "shared_bottom"})
    network = Network(job, layout_of(job), [0.5, 0.25, 0])
    logits = torch.tensor([[a, b, 3.0] for a in (-90, -2, 0, 3, 90) for b in (-90, -1, 2, 90)])
    network.head.forward = lambda fields: logits
    joint = network(torch.zeros(20, 0), {"fields": torch.zeros(20, 1, 6)})
    click, both, seconds = network.scores(joint).T
    assert joint.isfinite().all() and (seconds == 3).all()
    torch.testing.assert_close(
        [click, both], [logits[:, 0].sigmoid(), logits[:, :2].sigmoid().prod(1)]
    )


def test_a_heads_own_loss_is_weighted_and_skips_missing_labels(tmp_path):
    changes = {"model.head": "tests.export.custom_head:LastClick", "train.batch_size": 200}
    changes |= {"train.lr": 1e-12, "tables.lr": 1e-12, "features.position": None}
    changes |= {"tasks.buy.after": None, "legacy": ["untrained_unseen"]}  # the rows as they are
    train(job := ranker_job(tmp_path, changes))
    predictor, rows = (
        ctrdist.load(job.run_dir).predictor,
        pd.read_csv(tmp_path / "train.csv", dtype=str),
    )
    labels = rows[["click", "bought", "seconds"]].to_numpy(float)
    errors = np.abs(predictor.task_logits(predictor.encode(rows)).numpy() - labels)
    assert logged(job)[0]["loss"] == pytest.approx(np.nansum(errors * [1, 2, 0.5]) / 200, rel=1e-4)


def test_init_and_fit_take_several_labels_and_find_vectors(tmp_path, command):
    rows = pd.DataFrame(ranker_rows(300)).rename(columns={"seconds": "time spent"})
    rows["text"] = list(np.random.default_rng(0).normal(size=(300, 4)).astype("f"))
    rows.to_parquet(tmp_path / "rows.parquet")
    labels = ["--label", "click", "--label", "time spent"]
    assert command("init", tmp_path / "rows.parquet", *labels, "-o", tmp_path / "job.yaml")[0] == 0
    job = yaml.safe_load((tmp_path / "job.yaml").read_text())
    assert job["tasks"]["time_spent"] == {"label": "time spent", "kind": "regression"}
    assert job["features"]["text"] == {"kind": "vector", "length": 4}
    assert job["features"]["image"] == {"kind": "vector", "length": 3}
    more = {"tasks": {"bought": {"after": "click"}}, "train": {"epochs": 1}}
    more["data"] = {"split": {"valid": 0.1}}
    model = ctrdist.fit(rows, label=["click", "bought", "time spent"], job=more)
    assert list(model.predict(rows)) == list(model.metrics["valid"]["tasks"])
    assert [(o.kind, o.after) for o in model.job.all_tasks][1:] == [
        ("binary", 0),
        ("regression", None),
    ]
    json.dumps(model.evaluate(rows), allow_nan=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model.name": "deepfm"}, "deepfm gives one logit, but there are 3 tasks; use shared_b"),
        ({"tasks.click.after": "buy"}, "'click' comes after 'buy', which is no binary task listed"),
        ({"tasks.seconds.after": "click"}, "tasks.seconds: `after` .* don't apply to regression"),
        ({"tasks.buy.label": "price"}, "'price' is the label, so it can't be a field"),
        ({"tasks.buy.lable": "x"}, "did you mean 'tasks.buy.label'"),
        ({"data.keep_negatives": 0.5}, "keep_negatives does not apply with `tasks`"),
        ({"tasks.buy.label": "sold"}, "no column 'sold'"),
        ({"tasks.seconds.kind": "binary"}, "column 'seconds'.* in tasks.seconds.positive"),
        ({"model.head": "tests.export.custom_head:Bilinear"}, r"must give \[batch, 3\]"),
    ],
)
def test_tasks_that_do_not_fit_are_refused(tmp_path, changes, message):
    with pytest.raises(JobError, match=message):
        train(ranker_job(tmp_path, changes))

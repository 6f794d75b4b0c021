"""Each field's part of a logit."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
import torch

import ctrdist
from ctrdist import Predictor, api
from ctrdist.config.load import changed
from ctrdist.config.model import HEADS
from ctrdist.export.read import open_bundle
from ctrdist.model.network import Network
from ctrdist.score.explaining import BASELINE
from tests.daily.days import rows_of_day
from tests.rankers import ranker_job, ranker_rows

ROWS = ranker_rows(9, seed=5)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("explained")
    api.train(ranker_job(folder))
    api.export(folder / "run", folder / "bundle")
    return open_bundle(str(folder / "bundle"))


def assert_adds_up(predictor):
    logits = predictor.task_logits(predictor.encode(ROWS)).T
    explained = predictor.explain(ROWS)
    for parts, of_task in zip(explained.values(), logits, strict=True):
        assert list(parts) == [BASELINE, *(f.name for f in predictor.encoder.served_fields)]
        assert sum(parts.values()) == pytest.approx(of_task.numpy(), abs=1e-4)
        assert np.ptp(parts[BASELINE]) < 1e-5 < np.ptp(parts["item"])


def test_the_parts_add_up_for_each_task(bundle):
    assert_adds_up(Predictor(bundle))


@pytest.mark.parametrize("head", [*HEADS, "tests.export.custom_head:LastClick"])
def test_the_parts_add_up_under_every_head(bundle, head):
    """With random weights, a calibration, and no baseline."""
    model = {"head" if ":" in head else "name": head, "init_from": "unused"}
    tasks = {"tasks.buy": None, "tasks.seconds": None, "data.train": "unused"}
    job = changed(bundle.manifest.job, {"model": model, **tasks})
    network = Network(job, bundle.encoder.layout).eval()
    network.calibration = torch.tensor([[1.5], [0.2]])
    sizes = bundle.encoder.layout.tables
    tables = {
        name: [{"weights": torch.randn(sizes[name], w) / 4}] for name, w in network.widths.items()
    }
    manifest = bundle.manifest.model_copy(update={"job": job, "baseline": None})
    assert_adds_up(
        Predictor(dataclasses.replace(bundle, manifest=manifest, network=network, tables=tables))
    )


def test_noise_gets_about_nothing_and_the_command_and_report_show_the_parts(tmp_path, command):
    rows = rows_of_day(1, 8000).drop(columns="time")
    model = ctrdist.fit(rows, label="click", run_dir=tmp_path / "run", job={"train": {"epochs": 4}})
    parts = pd.DataFrame(model.explain(rows[:500]))
    assert parts.device.abs().mean() < 0.08 * parts.item.abs().mean()
    assert abs(parts.device.mean()) < 0.02

    rows[:50].to_csv(tmp_path / "rows.csv", index=False)
    best = int(model.predict(rows[:50]).argmax())
    status, text = command("explain", tmp_path / "run", tmp_path / "rows.csv", "--keep", "item")
    printed = re.search(r"(?m)^  item +(\S+)", text)[1]
    assert status == 0 and float(printed) == pytest.approx(parts.item[best], abs=1e-3)
    api.report(tmp_path / "run", tmp_path / "page.html")
    assert f"1. {rows.item[best]}" in (tmp_path / "page.html").read_text()

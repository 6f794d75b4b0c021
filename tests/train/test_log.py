import json
import os
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.jobs import assert_same, logged, make_job, notes_of, tensors_of, train


def test_tensorboard_and_the_trace_show_the_run_without_changing_it(tmp_path):
    noisy = {"model.mlp": {"dropout": 0.5, "batch_norm": True}}
    watched = make_job(tmp_path, noisy | {"log": {"histograms": True, "trace_steps": [1, 3]}})
    for job in (watched, plain := make_job(tmp_path, noisy, run="plain")):
        train(job)
    assert_same(tensors_of(watched.run_dir), tensors_of(plain.run_dir))
    board = EventAccumulator(f"{watched.run_dir}/tensorboard").Reload()
    scalars = {f"train/{name}" for name in ("loss", "lr", "rows_per_second", "data_wait_seconds")}
    assert scalars | {"valid/auc", "zeros/head.mlp.rest.1"} <= set(board.Tags()["scalars"])
    assert "output/head.mlp.first_output" in board.Tags()["histograms"]
    assert [e.value for e in board.Scalars("train/loss")] == pytest.approx(
        [x["loss"] for x in logged(plain)]
    )
    events = json.loads(Path(watched.run_dir, "trace.json").read_text())["traceEvents"]
    assert sum(event["name"] == "aten::dot" for event in events) == 2 * 3


def test_a_run_says_if_it_can_not_compile(tmp_path):
    job = make_job(tmp_path, {"train.compile": True})
    assert not train(job, before=lambda: os.environ.update(PATH=""))["compiled"]
    assert "needs g++" in notes_of(job)

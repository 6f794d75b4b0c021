"""Takes a job through all that its user would: training, an update, export and serving."""

import csv
import io
import json

import numpy as np
import onnxruntime
import pytest

from ctrdist import Predictor, api
from ctrdist.export.onnx import onnx_inputs
from tests.daily.days import ONE_THREAD, rows_of_day, write
from tests.features.doors import RECIPE
from tests.serve.served import served


def whole_life(folder, *overrides, rows_of_day=rows_of_day):
    """Starts from `init`'s job, and sees that each way of scoring day 3 gives the same scores.

    `overrides` are merged into that job, so they may have to undo one of its guesses.
    Returns the update's result, and those scores.
    """
    first, second, third = (write(folder / f"{day}.parquet", rows_of_day(day)) for day in (1, 2, 3))
    api.init(first, folder / "job.yaml", label="click")
    api.train(folder / "job.yaml", f"run_dir={folder}/1", ONE_THREAD, *overrides)
    result = api.update(folder / "1", second, folder / "2")
    api.export(folder / "2", folder / "bundle", onnx=True)

    predictor = Predictor(folder / "bundle")
    scores = predictor.predict(third)
    session = onnxruntime.InferenceSession(folder / "bundle/onnx/model.onnx")
    (from_onnx,) = session.run(["score"], onnx_inputs(predictor, third))
    assert from_onnx == pytest.approx(scores, rel=1e-4)
    script = RECIPE["Scorer"](folder / "bundle/onnx")
    texts = csv.DictReader(io.StringIO(rows_of_day(3)[:20].to_csv(index=False)))
    assert [script.scores(row)[0] for row in texts] == pytest.approx(scores[:20], rel=1e-4)
    with served(folder / "bundle") as server:
        request = {"rows": json.loads(rows_of_day(3)[:20].to_json(orient="records"))}
        answer = server.session.post(f"{server.url}/score", json=request).json()
    assert np.array(answer["scores"]) == pytest.approx(scores[:20], rel=1e-4)
    return result, scores

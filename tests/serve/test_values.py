"""Each route takes and refuses the values that `Predictor.predict` does, and scores them alike."""

import json
import uuid

import numpy as np
import pandas as pd
import pytest
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype

import ctrdist
from ctrdist.errors import JobError
from ctrdist.serve import protocols
from tests.serve.served import answer

RAW_IDS = [b"\xff\xfe", b"\x80", uuid.UUID(int=1).bytes, b"a\x00"]
FEATURES = {
    "id": {"min_count": 1},
    "hashed": {"hash_size": 1000},
    "number": {"kind": "numeric"},
    "bucket": {"kind": "numeric", "buckets": [0.1, 4.99]},
    "bag": {"kind": "multi", "hash_size": 1000},
    "vector": {"kind": "vector"},
}
USUAL = {"id": "a", "hashed": "a", "number": 1.5, "bucket": 2, "bag": "a|b", "vector": "1|2"}
REFUSED = "refused"
TENSORS = {
    "raw bytes": np.array(RAW_IDS, object),
    "lists of raw bytes": np.array(RAW_IDS, object).reshape(2, 2),
    "text": np.array(["cité", "a|b", "", "2024-01-01T01:00:00Z"], object),
    "numbers as text": np.array(["4.99", " 7", "NaN", "1e-07"], object),
    "vectors as text": np.array(["1|2", "[3.0, 4.0]"], object),
    "booleans": np.array([True, False]),
    "int64": np.array([-(2**63), 7]),
    "uint64": np.array([2**64 - 1, 7], np.uint64),
    "float16": np.array([4.99, 0.1, 7], np.float16),
    "float32": np.array([4.99, 0.1, 7, np.nan], np.float32),
    "float32 that is no exact id": np.array([2**24 + 2, 7], np.float32),
    "lists of float32": np.array([[4.99, 0.1], [7, 8]], np.float32),
    "float64": np.array([4.99, 1e-7, -0.0, np.nan]),
    "infinity": np.array([np.inf, 1]),
    "empty lists": np.zeros((2, 0), np.int64),
    "no rows": np.zeros(0, np.int64),
}


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    rows = pd.DataFrame(
        USUAL | {"id": RAW_IDS[i % 4], "number": i, "label": i % 2} for i in range(40)
    )
    job = {"features": FEATURES, "model": {"name": "fm", "init_std": 0.3}, "train": {"epochs": 1}}
    folder = tmp_path_factory.mktemp("values")
    return ctrdist.fit(rows, label="label", valid=rows, job=job, run_dir=folder / "run").predictor


def through_tensors(predictor, column, values, binary):
    arrays = {name: np.array([value], object) for name, value in USUAL.items()}
    arrays |= {"number": np.array([USUAL["number"]]), column: values}
    inputs = [
        triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
        for name, array in arrays.items()
    ]
    for tensor in inputs:
        tensor.set_data_from_numpy(arrays[tensor.name()], binary)
    outputs = [triton.InferRequestedOutput("score", binary_data=False)]
    body, json_bytes = triton.InferenceServerClient.generate_request_body(inputs, outputs)
    header = str(json_bytes) if json_bytes else None
    return answer(predictor, protocols.infer, body, "ctrdist", header)["outputs"][0]["data"]


def through_score(predictor, column, values):
    rows = [USUAL | {column: value} for value in values.tolist()]
    return answer(predictor, protocols.score, json.dumps({"rows": rows}).encode())["scores"]


def through_python(predictor, column, values):
    cells = values if values.ndim == 1 else list(values)
    return predictor.predict({n: [v] * len(values) for n, v in USUAL.items()} | {column: cells})


def outcome(route, *arguments):
    try:
        return list(route(*arguments))
    except JobError:
        return REFUSED


@pytest.mark.parametrize("tensor", TENSORS)
def test_every_route_agrees_with_python(predictor, tensor):
    values = TENSORS[tensor]
    for column in FEATURES:
        expected = outcome(through_python, predictor, column, values)
        served = {"binary": outcome(through_tensors, predictor, column, values, True)}
        if "raw bytes" not in tensor:  # JSON has no bytes
            served["json"] = outcome(through_tensors, predictor, column, values, False)
            if values.dtype not in (np.float16, np.float32):  # and `/score` has one float type
                served["score"] = outcome(through_score, predictor, column, values)
        for route, scores in served.items():
            assert scores == pytest.approx(expected, abs=1e-6), (column, route)


def test_each_id_of_raw_bytes_gets_the_row_that_it_trained(predictor):
    ids = np.array([*RAW_IDS, b"\xfe unseen"], object)
    assert len(set(through_tensors(predictor, "id", ids, True))) == len(ids)


def test_a_uuid_whose_bytes_happen_to_be_utf8_gets_its_row(predictor):
    ids = np.array([uuid.UUID(int=1).bytes] * 2, object)
    expected = through_python(predictor, "id", ids)
    assert through_tensors(predictor, "id", ids, True) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("datatype", "number"), [("FP16", 70_000), ("FP32", 1e39)])
def test_a_json_number_that_its_datatype_cannot_hold_is_refused(predictor, datatype, number):
    inputs = [{"name": "number", "shape": [1], "datatype": datatype, "data": [number]}]
    with pytest.raises(JobError, match=f"'number' has a number too large for {datatype}"):
        answer(predictor, protocols.infer, json.dumps({"inputs": inputs}).encode(), "ctrdist", None)

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from ctrdist import Predictor, api
from ctrdist.serve import protocols
from ctrdist.serve.limits import MAX_BRACKETS, MAX_BYTES
from tests.jobs import make_job, make_rows
from tests.rankers import ranker_rows
from tests.serve.served import answer, served, switch

TOKEN = "a-test-token"
ROWS = make_rows(20, seed=4)
INFER = "/v2/models/ctrdist/infer"


@pytest.fixture(scope="module")
def server(trained):
    with served(trained / "bundle", TOKEN) as running:
        yield running


def test_score_gives_the_predictor_s_scores_and_counts_unseen_values(server, trained):
    assert server.url.startswith("http://127.0.0.1:")
    rows = [{k: v for k, v in row.items() if k != "user"} for row in ROWS]
    answer = server.session.post(
        f"{server.url}/score", json={"rows": rows, "shared": {"user": "new"}}
    )
    expected = Predictor(trained / "bundle").predict([row | {"user": "new"} for row in ROWS])
    bundle = answer.headers["Ctrdist-Bundle"]
    assert answer.json() == {"scores": pytest.approx(expected, abs=1e-6), "bundle": bundle}
    assert server.metrics()[f'ctrdist_bundle_info{{id="{bundle}"}}'] == 1
    assert server.metrics()['ctrdist_unseen_share{field="user"}'] > 0
    assert server.session.post(f"{server.url}/score", json={"rows": []}).json()["scores"] == []


@pytest.mark.parametrize("binary", [True, False])
def test_triton_s_client_gets_the_predictor_s_scores(server, trained, binary):
    rows = [row | {"price": row["price"] or 1, "user": "u3"} for row in ROWS]
    columns = {name: np.array([row[name] for row in rows]) for name in ("item", "price", "age")}
    columns |= {
        "tags": np.array([[row["tags"]] for row in rows], object),
        "user": np.array(["u3"], object),
    }
    inputs = [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary
        )
        for name, x in columns.items()
    ]
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        assert (
            client.is_server_live()
            and client.is_server_ready()
            and client.is_model_ready("ctrdist")
        )
        assert not client.is_model_ready("other")
        listed = client.get_model_metadata("ctrdist", headers=headers)["inputs"]
        assert {tensor["name"] for tensor in listed} == set(columns)
        outputs = None if binary else [triton.InferRequestedOutput("score", False)]
        scores = client.infer("ctrdist", inputs, outputs=outputs, headers=headers).as_numpy("score")
        with pytest.raises(InferenceServerException, match="no column 'item'"):
            client.infer("ctrdist", inputs[1:], headers=headers)
    assert scores == pytest.approx(Predictor(trained / "bundle").predict(rows), abs=1e-6)


def tensor(**changes):
    return {"inputs": [{"name": "age", "shape": [2], "datatype": "FP32", "data": [1, 2]} | changes]}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/score", b"{", 400, "Invalid JSON"),
        ("/score", b"[" * 10_000, 400, "Invalid JSON"),
        ("/score", {"rows": ["valid.csv"]}, 400, "rows.0"),
        ("/score", {"rows": ROWS, "share": {}}, 400, "share"),
        ("/score", {"rows": [{"user": "u1"}]}, 400, "no column 'item'"),
        ("/score", {"rows": [ROWS[0], ROWS[1] | {"price": "free"}]}, 400, "row 2, column 'price'"),
        ("/score", {"rows": [ROWS[0] | {"user": {"a": [1]}}]}, 400, "'user'"),
        ("/score", {"rows": [ROWS[0] | {"tags": [[1], "a", {"b": None}]}]}, 400, "'tags'"),
        ("/score", {"rows": ROWS, "shared": {"age": 1}}, 400, "'age' is both"),
        ("/score", {"rows": [{}] * 10_001}, 413, "10,000"),
        ("/score", b" " * (MAX_BYTES + 1), 413, "bytes"),
        ("/score", b'{"rows": [' + b"1," * 5_000_000 + b"1]}", 413, "10,000"),
        ("/score", b"[" + b"[]," * MAX_BRACKETS + b"1]", 413, "brackets"),
        ("/score", [], 400, "must be a JSON object"),
        ("/score", {"rows": [ROWS[0] | {"price": "1" * 500_000 + "x"}]}, 400, "'price'"),
        (INFER, tensor(shape=[2, 2], data=[[1], [2, 3, 4]]), 400, "don't fit the shape"),
        (INFER, tensor(shape=[2, 2], data=[[1, 2], 3, 4]), 400, "nested in another way"),
        (INFER, tensor(shape=[2, 1], data=[[[1]], [[2]]]), 400, "nested in another way"),
        (INFER, tensor(data=[[1, 2]]), 400, "nested in another way"),
        (INFER, tensor(shape=[3]), 400, "'age' has 2 values"),
        (INFER, tensor(shape=[10**12, 0], data=[]), 413, "10,000"),
        (INFER, tensor(datatype="FP31"), 400, "'age' has no known datatype"),
        (INFER, tensor(parameters={"binary_data_size": 0}), 400, "'age' has both"),
        ("/v2/models/other/infer", tensor(), 404, "Not Found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, path, body, status, message):
    answer = server.session.post(
        server.url + path, body if isinstance(body, bytes) else json.dumps(body)
    )
    assert answer.status_code == status and message in answer.json()["error"]
    assert "Ctrdist-Bundle" in answer.headers


@pytest.mark.parametrize(
    ("size", "sent", "message"), [(12, 8, "only 8 are left"), (8, 12, "4 bytes more")]
)
def test_a_binary_tensor_of_another_size_than_it_says_is_refused(server, size, sent, message):
    head = json.dumps(tensor(data=None, parameters={"binary_data_size": size})).encode()
    headers = {protocols.JSON_LENGTH: str(len(head))}
    answer = server.session.post(server.url + INFER, head + bytes(sent), headers=headers)
    assert answer.status_code == 400 and message in answer.json()["error"]


def test_null_stands_for_no_parameters(server):
    inputs = [
        {"name": name, "shape": [1, 1], "datatype": "BYTES", "data": [[value]], "parameters": None}
        for name, value in ROWS[0].items()
    ]
    body = {"inputs": inputs, "outputs": [{"name": "score", "parameters": None}]}
    answer = server.session.post(server.url + INFER, json=body | {"parameters": None})
    scored = server.session.post(f"{server.url}/score", json={"rows": ROWS[:1]}).json()
    assert answer.json()["outputs"][0]["data"] == scored["scores"]
    assert answer.json()["parameters"] == {"bundle": scored["bundle"]}


@pytest.mark.parametrize("given", [None, "Bearer wrong", f"Basic {TOKEN}", "Bearer é"])
def test_only_health_needs_no_token(server, given):
    def status(method, path):
        return server.session.request(
            method, server.url + path, headers={"Authorization": given}
        ).status_code

    counter = 'ctrdist_requests_total{status="401"}'
    before = server.metrics().get(counter, 0)
    assert [status("POST", "/score"), status("POST", INFER), status("GET", "/metrics")] == [401] * 3
    assert status("GET", "/v2/health/ready") == 200
    assert server.metrics()[counter] == before + 2


def test_each_task_has_its_scores_in_both_protocols(ranker_bundle):
    def ask(protocol, content, *arguments):
        return answer(predictor, protocol, json.dumps(content).encode(), *arguments)

    predictor, rows = Predictor(ranker_bundle), ranker_rows(3, seed=1)
    expected = {task: own.tolist() for task, own in predictor.predict(rows).items()}
    assert ask(protocols.score, {"rows": rows})["scores"] == expected
    inputs = [
        {"name": c, "shape": [3], "datatype": "BYTES", "data": [r[c] for r in rows]}
        for c in predictor.encoder.columns
    ]
    outputs = ask(protocols.infer, {"inputs": inputs}, "ctrdist", None)["outputs"]
    assert {own["name"].removeprefix("score_"): own["data"] for own in outputs} == expected


def test_no_request_fails_while_the_bundle_is_replaced_or_the_server_is_told_to_stop(
    trained, tmp_path
):
    api.train(job := make_job(tmp_path))
    api.export(job.run_dir, second := tmp_path / "second")
    first, damaged = (
        shutil.copytree(trained / "bundle", tmp_path / n) for n in ("first", "damaged")
    )
    (damaged / "table-000-00000.safetensors").write_bytes(b"cut")
    one, two = (pytest.approx(Predictor(b).predict(ROWS), abs=1e-6) for b in (first, second))
    (link := tmp_path / "current").symlink_to(first)
    done = threading.Event()

    def scores():
        return requests.post(f"{server.url}/score", json={"rows": ROWS}).json()["scores"]

    def client():
        while not done.wait(0.01):
            assert scores() in (one, two)

    with served(link) as server, ThreadPoolExecutor(3) as pool:
        clients = [pool.submit(client) for _ in range(3)]
        try:
            assert scores() == one != two
            switch(link, second)
            server.wait_for("loaded", 1)
            assert scores() == two
            (second / "table-000-00000.safetensors").write_bytes(b"")  # in place, under the server
            server.wait_for("refused", 1)
            switch(link, damaged)
            server.wait_for("refused", 2)
            assert scores() == two and "is damaged" in server.log.read_text()
            api.export(trained / "run", damaged, overwrite=True)
            server.wait_for("loaded", 2)
            assert scores() == one
            server.process.terminate()
            while (probe := server.session.get(f"{server.url}/v2/health/ready")).ok:
                pass
            assert probe.status_code == 503 and scores() == one
            alive = server.session.get(f"{server.url}/v2/health/live")
            assert alive.status_code == 200
        finally:
            done.set()
        for finished in clients:
            finished.result()
        assert server.process.wait() == 0

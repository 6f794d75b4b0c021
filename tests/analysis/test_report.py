import html
import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from ctrdist import api
from ctrdist.analysis.report import page
from tests.daily.test_update import day
from tests.jobs import make_job, make_rows, train, write_csv

NAME, VALUE = "<script>", "</script><img src=x onerror=console.error(1)>"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --enable-logging=stderr --virtual-time-budget=5000"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rows = [row | {NAME: VALUE if row["age"] > 30 else "<b>young</b>"} for row in make_rows(300)]
    for split in ("train", "valid"):
        write_csv(folder / f"{split}.csv", rows)
    runs = []
    for name in ("fm", "deepfm"):
        job = make_job(folder, {f"features.{NAME}": {}, "model.name": name}, run=f"<i>{name}")
        train(job)
        api.evaluate(job.run_dir, folder / "valid.csv", "user", [NAME], importance=True)
        runs.append(job.run_dir)
    api.report(runs, folder / "report.html")
    return folder / "report.html"


def in_chromium(file, scratch):
    """The page after its scripts, its console's messages, and the URLs that it asked for."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs `chromium` on PATH")
    flags = [*FLAGS.split(), f"--user-data-dir={scratch}", f"--log-net-log={scratch}/net.json"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    shown = subprocess.run([chromium, *flags, "--dump-dom", file], capture_output=True, text=True)
    events = json.loads((scratch / "net.json").read_text())["events"]
    asked = [event.get("params", {}) for event in events]
    urls = [p["url"] for p in asked if p.get("initiator", "not an origin") in ("null", "file://")]
    return shown.stdout, re.findall(r":CONSOLE.*source: (?!chrome)", shown.stderr), urls


def test_it_draws_with_no_error_and_no_request_and_names_stay_text(report, tmp_path):
    dom, messages, urls = in_chromium(report, tmp_path)
    body = re.sub(r"(?s)<script.*?</script>", "", dom)
    assert (messages, urls) == ([], [])
    assert body.count('class="plot-container plotly"') == 8 and "<img" not in body
    assert re.search(r"<h1>&lt;i&gt;\w+ .* with a validation AUC of 0\.\d+ ± 0\.\d+\.</h1>", body)
    for text in (
        "AUC by &lt;script&gt;",
        "&lt;b&gt;young&lt;/b&gt;",
        "&lt;i&gt;deepfm",
        "model.name",
        "False positive rate",
    ):
        assert f">{text}<" in body


def test_runs_on_different_rows_are_not_ranked(tmp_path):
    rows = make_rows(101, seed=1)
    files = {"one": rows, "copy": rows, "other": make_rows(101, seed=2)}
    for name, own in files.items():
        api.train(
            make_job(tmp_path, {"data.valid": write_csv(tmp_path / f"{name}.csv", own)}, run=name)
        )
    assert "have the same AUC on these rows" in page([f"{tmp_path}/one", f"{tmp_path}/copy"])
    mixed = page([f"{tmp_path}/one", f"{tmp_path}/other"])
    assert "<h1>These runs were validated on different rows" in mixed and ">set 2<" in mixed


def test_the_chain_of_updates_is_drawn_from_its_last_run_alone(tmp_path):
    api.train(make_job(tmp_path, {"data.valid": None}, run="0"))
    results = [
        api.update(tmp_path / str(n - 1), day(tmp_path, n), tmp_path / str(n)) for n in (1, 2)
    ]
    shutil.rmtree(tmp_path / "1")
    text, aucs = page([f"{tmp_path}/2"]), [result["before"]["auc"] for result in results]
    assert json.dumps(aucs, separators=",:") in text
    assert re.search(r'"name":"gained","x":\["1","2"\],"y":\[12,12\]', text)


def test_runs_of_the_first_release_are_shown_without_a_paired_test(tmp_path):
    runs = [
        shutil.copytree(Path(__file__).parents[1] / "stored/v1/run", tmp_path / n) for n in "ab"
    ]
    assert "lack the record for a paired test" in page(list(map(str, runs)))


def test_the_browser_check_sees_errors_and_requests(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/x"
        (file := tmp_path / "bad.html").write_text(f"<img src={url}><script>no()</script>")
        _, messages, urls = in_chromium(file, tmp_path)
    assert "no is not defined" in messages[0] and url in urls


def test_a_folder_that_is_no_run_is_refused(tmp_path, command):
    status, said = command("report", tmp_path, "-o", tmp_path / "report.html")
    assert status == 2 and "is no run" in said


def test_a_run_in_a_bucket_is_shown_beside_one_on_disk(report, far_store, tmp_path):
    local = report.parent / "<i>fm"
    shutil.copytree(report.parent / "<i>deepfm", far_store.bucket / "run")
    api.report(["s3://far/run", local], tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert "<td>s3://far/run</td><td>deepfm</td>" in text
    assert f"<td>{html.escape(str(local))}</td><td>fm</td>" in text
    assert re.search("<h1>.* with a validation AUC of", text)


def test_runs_that_a_metric_without_influences_decides_are_ranked_without_a_test(tmp_path):
    results = {}
    for name in ("fm", "deepfm"):
        job = make_job(tmp_path, {"model.name": name, "validation.metric": "accuracy"}, run=name)
        results[name] = api.train(job)["valid"]["accuracy"]
    importance = api.evaluate(job.run_dir, job.data.valid, importance=True)["importance"]
    assert importance["user"]["accuracy"] > 0
    text = page([f"{tmp_path}/fm", f"{tmp_path}/deepfm"])
    best = max(results, key=results.get)
    assert f"<h1>{best} leads, with a validation accuracy of {results[best]:.4f}.</h1>" in text
    assert "no paired test of the accuracy" in text and "Worsening of accuracy" in text

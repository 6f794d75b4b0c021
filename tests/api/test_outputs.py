"""An output replaces only what ctrdist wrote, and never an input."""

import os
import shutil

import pandas as pd
import pytest
import yaml

from ctrdist import Predictor, api, storage
from ctrdist.config.load import load_job
from ctrdist.errors import JobError
from tests.jobs import job_file, make_job, make_rows, train, write_csv


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_export_keeps_the_users_files_and_the_run(trained, tmp_path, command):
    api.export(trained / "run", serve := tmp_path / "serve")
    own = set(contents(serve))
    shutil.copytree(trained / "run", serve / "run")
    for name in ("app.py", ".env", "onnx/notes.txt"):
        storage.write(f"{serve}/{name}", b"mine")
    others = {path: content for path, content in contents(serve).items() if path not in own}
    assert command("export", serve / "run", serve, "--overwrite", "--dtype", "int8")[0] == 0
    assert Predictor(serve).manifest.dtype == "int8"
    assert {path: content for path, content in contents(serve).items() if path not in own} == others


def test_export_to_a_bucket_keeps_the_users_files_and_drops_the_old_bundles(trained, far_store):
    api.export(trained / "run", "s3://far/serve")
    for name in ("app.py", "table-099-00000.safetensors"):
        storage.write(f"s3://far/serve/{name}", b"old")
    api.export(trained / "run", "s3://far/serve", dtype="fp16", overwrite=True)
    manifest = Predictor("s3://far/serve").manifest
    assert set(storage.children("s3://far/serve")) == {"app.py", "bundle.json", *manifest.files}


def test_a_link_stays_a_link(trained, tmp_path):
    api.export(trained / "run", tmp_path / "v1")
    api.predict(tmp_path / "v1", trained / "valid.csv", tmp_path / "scores.csv")
    (tmp_path / "current").symlink_to("v1")
    (tmp_path / "latest.csv").symlink_to("scores.csv")
    api.export(trained / "run", tmp_path / "current", dtype="int8", overwrite=True)
    rows = api.predict(
        tmp_path / "v1", trained / "train.csv", tmp_path / "latest.csv", overwrite=True
    )
    assert (tmp_path / "current").is_symlink() and (tmp_path / "latest.csv").is_symlink()
    assert Predictor(tmp_path / "v1").manifest.dtype == "int8"
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + rows


def test_a_damaged_bundle_is_replaced_but_not_another_tools(trained, tmp_path):
    manifest = shutil.copytree(trained / "bundle", tmp_path / "bundle") / "bundle.json"
    manifest.write_bytes(manifest.read_bytes()[:200])
    api.export(trained / "run", tmp_path / "bundle", overwrite=True)
    assert Predictor(tmp_path / "bundle").manifest.step
    manifest.write_text('{"name": "my-app"}')
    with pytest.raises(JobError, match="is no bundle"):
        api.export(trained / "run", tmp_path / "bundle", overwrite=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("predict B latest.csv data/in.csv", "among the inputs"),
        ("predict B data/in.csv latest.csv", "among the inputs"),
        ("predict B linked data/in.csv", "among the inputs"),
        ("predict B data/in.csv linked/in.csv", "among the inputs"),
        ("predict B data/in.csv hard.csv", "among the inputs"),
        ("predict B data/in.csv other.csv", "not a file of scores"),
        ("predict B data/in.csv ratings.parquet", "not a file of scores"),
        ("init data/in.csv -o data/in.csv", "among the inputs"),
        ("init latest.csv -o linked/in.csv", "among the inputs"),
        ("init data/in.csv -o other.csv", "not a job file"),
        ("init data/in.csv -o linked", "not a job file"),
        ("init data -o linked/job.yaml", "would be read as rows"),
        ("report R -o other.csv", "not a report"),
        ("report R -o R/result.json", "not a report"),
        ("export R other.csv", "is no bundle"),
        ("export R linked", "is no bundle"),
        ("export R R", "is no bundle"),
    ],
)
def test_overwrite_is_refused(trained, tmp_path, command, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name in ("data/in.csv", "other.csv"):
        write_csv(name, make_rows(20))
    for link, target in {
        "latest.csv": "data/in.csv",
        "linked": "data",
        "B": trained / "bundle",
    }.items():
        os.symlink(target, link)
    pd.DataFrame({"score": [1]}, dtype="float32").to_parquet("ratings.parquet")
    os.link("data/in.csv", "hard.csv")
    shutil.copytree(trained / "run", "R")
    before = contents(tmp_path)
    status, said = command(*arguments.split(), "--overwrite")
    assert status == 2 and message in said and contents(tmp_path) == before


def test_each_command_replaces_its_own_output(trained, tmp_path, command):
    for arguments in 2 * [
        ("init", trained / "train.csv", "-o", tmp_path / "job.yaml"),
        ("report", trained / "run", "-o", tmp_path / "page.html"),
        ("predict", trained / "bundle", trained / "valid.csv", tmp_path / "a.parquet"),
        (
            "predict",
            trained / "bundle",
            trained / "valid.csv",
            tmp_path / "a.csv",
            "--keep",
            "user",
        ),
    ]:
        assert command(*arguments, "--overwrite")[0] == 0


def test_a_run_keeps_the_users_job_file_in_its_folder(tmp_path):
    job_file(make_job(tmp_path, run="."), path := tmp_path / "job.yaml")
    path.write_text(text := f"# my notes\n{path.read_text()}")
    for epochs in (1, 2):
        train(load_job(path, [f"train.epochs={epochs}"]))
    assert path.read_text() == text and load_job(tmp_path / "job.used.yaml").train.epochs == 2


@pytest.mark.parametrize("name", ["result.json", "lock"])
def test_a_run_refuses_a_folder_whose_files_it_would_replace(tmp_path, name):
    job = make_job(tmp_path, run=".")
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job.model_dump(mode="json"), sort_keys=False))
    (tmp_path / name).write_text("mine")
    with pytest.raises(JobError, match=f"would replace .*{name}"):
        api.train(job)
    assert (tmp_path / name).read_text() == "mine"


def test_pruning_checkpoints_keeps_the_users_files(tmp_path):
    storage.write(mine := f"{tmp_path}/run/checkpoints/step-000000001/model.pt", b"mine")
    train(make_job(tmp_path, {"checkpoint.every_steps": 1}))
    assert storage.children(os.path.dirname(mine)) == ["model.pt"]
    assert len(storage.children(f"{tmp_path}/run/checkpoints")) == 3


def test_evaluate_writes_nothing_into_a_bundles_folder(trained, tmp_path):
    bundle = shutil.copytree(trained / "bundle", tmp_path / "bundle")
    (bundle / "job.yaml").touch()
    api.evaluate(bundle, trained / "valid.csv", slices=["user"])
    assert not (bundle / "evaluation.json").exists()

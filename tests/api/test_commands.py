"""What all commands share: their arguments, their warnings and their lazy imports."""

import subprocess
import sys

import pytest

import ctrdist
from ctrdist import api
from ctrdist.cli.parsing import parse
from tests.jobs import job_file, make_job, make_rows, write_csv

WARNING = "Warning: model.cross_layers has no effect, as deepfm doesn't use it. It is for dcnv2"


def test_a_key_of_another_head_gets_one_warning_and_the_job_runs(tmp_path, command, capsys):
    job = make_job(tmp_path, {"model.name": "deepfm", "model.cross_layers": 2})
    path = job_file(job, tmp_path / "job.yaml")
    day = write_csv(tmp_path / "day.csv", make_rows(200, seed=5))
    for arguments in [
        ("prepare", path),
        ("train", path),
        ("plan", path, "--nodes", 1, "--gpus-per-node", 0),
        ("update", job.run_dir, day, tmp_path / "next", "model.cross_layers=3"),
    ]:
        status, said = command(*arguments)
        assert status == 0 and said.count(WARNING) == 1
    assert ctrdist.fit(job=path).metrics["valid"]["rows"] == 101
    assert capsys.readouterr().err.count(WARNING) == 1
    status, said = command("update", job.run_dir, day, tmp_path / "plain")
    assert status == 0 and "has no effect" not in said


def test_overrides_are_told_from_the_paths_of_an_update():
    call = parse(["update", "run", "day=1", "day=2", "new", "train.lr=1", "--accept", "task=x"])
    assert call.function is api.update and call.options == {"accept": True}
    assert call.arguments == ["run", ["day=1", "day=2"], "new", "train.lr=1", "task=x"]
    with pytest.raises(SystemExit):
        parse(["evaluate", "run", "rows", "--importance", "train.lr=1"])


def test_the_command_line_is_parsed_without_torch():
    code = "import sys, ctrdist.cli; ctrdist.cli.parse(['demo']); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)

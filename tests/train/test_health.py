"""A broken model is a failure."""

import json
import shutil
from pathlib import Path

import pytest

import ctrdist
from ctrdist import api, storage
from ctrdist.config.load import load_job
from ctrdist.errors import Diverged, JobError, RunError
from ctrdist.stored.seal import _digest
from tests.jobs import job_file, logged, make_job, make_rows, poisoned, train, write_csv
from tests.prepare.prepared import prepare
from tests.ranks import TWO


def fails(command, job):
    """Trains through the command line, and sees that nothing takes the model. Gives the message."""
    folder = Path(job.run_dir).parent
    status, said = command("train", job_file(job, folder / "job.yaml"))
    assert status == 2 and not storage.exists(f"{job.run_dir}/result.json")
    status, refusal = command("export", job.run_dir, folder / "bundle")
    assert status == 2 and "is broken" in refusal and not (folder / "bundle").exists()
    with pytest.raises(Diverged):
        ctrdist.load(job.run_dir)
    return said


def test_a_model_whose_losses_are_finite_but_huge_fails(tmp_path, command):
    changes = {"train.optimizer": "sgd", "train.lr": 1000, "checkpoint.every_steps": 50}
    said = fails(command, make_job(tmp_path, changes, 4000))
    assert "No checkpoint is known to be good" in said
    assert "its log loss on training rows is" in said and "train.lr=1000 with sgd" in said


def test_too_high_a_rate_is_named_and_stops_the_run_early(tmp_path, command):
    changes = {"train.optimizer": "sgd", "train.lr": 1000, "data.valid": None, "train.epochs": 9}
    job = make_job(tmp_path, changes | {"model.mlp.widths": [64, 64, 64]}, rows=4000)
    assert "too high a learning rate (train.lr=1000 with sgd" in fails(command, job)
    assert logged(job)[-1]["step"] == 100  # of 1,125
    assert train(load_job(job, ["train.lr=0.01", "train.epochs=1"]))["rows_skipped"] == 0
    assert api.export(job.run_dir, tmp_path / "bundle")


@pytest.mark.parametrize("split", ["train", "valid"])
def test_a_column_with_huge_values_is_named(tmp_path, command, split):
    rows = [row | {"price": 1e30} if n % 200 == 0 else row for n, row in enumerate(make_rows(2000))]
    write_csv(tmp_path / f"{split}.csv", rows)
    said = fails(command, make_job(tmp_path, {"features.price.scale": "none"}))
    assert "the column 'price', which reaches 1e+30" in said
    assert ("rows were skipped" if split == "train" else "10 of 2,000 valid rows") in said


def test_all_ranks_fail_and_the_last_good_checkpoint_can_be_exported(tmp_path):
    job = make_job(tmp_path, {"checkpoint.every_steps": 2, "data.valid": None, "train.epochs": 2})
    with pytest.raises(RunError, match=r"last good checkpoint is .*step-000000006$"):
        train(job, TWO, poisoned(range(7, 14)))
    good = storage.read_json(f"{job.run_dir}/failed.json")["last_good_checkpoint"]
    assert api.export(good, tmp_path / "bundle")
    allowed = load_job(job, ["train.max_skipped_share=0.9"])
    assert train(allowed, TWO, poisoned({0, 1}))["rows_skipped"] == 96
    assert api.export(job.run_dir, tmp_path / "other")


def test_a_last_step_that_breaks_the_model_fails_without_validation_rows(tmp_path, command):
    changes = {"train.optimizer": "sgd", "train.lr": 1e38, "train.batch_size": 200}
    said = fails(command, make_job(tmp_path, changes | {"data.valid": None}))
    assert "train rows got a score that is not finite" in said


def test_export_refuses_a_broken_run_from_before_the_limit(tmp_path):
    job = make_job(tmp_path, {"train.max_skipped_share": 1})
    train(job, 1, poisoned(range(1, 7)))
    (path,) = Path(job.run_dir).glob("checkpoints/*/manifest.json")
    content = {
        k: v for k, v in json.loads(path.read_text()).items() if k not in ("version", "sha256")
    }
    del content["origin"]["job"]["train"]["max_skipped_share"]
    content["progress"]["rate_cut"] = content["progress"].pop("plateau_lr_scale")
    path.write_text(json.dumps({"version": 1, "sha256": _digest(content), **content}))
    with pytest.raises(Diverged, match="skipped 84% of its rows"):
        api.export(job.run_dir, tmp_path / "bundle")
    assert api.export(path.parent, tmp_path / "bundle")


def test_weights_that_are_all_zero_are_named(tmp_path):
    write_csv(tmp_path / "train.csv", [row | {"w": 0} for row in make_rows(9)])
    with pytest.raises(JobError, match="the column 'w' is 0 in every train row"):
        prepare(make_job(tmp_path, {"data.weight": "w", "data.valid": None}))


@pytest.mark.parametrize("change", ["gained", "lost"])
def test_a_resume_names_a_new_or_lost_file_before_it_prepares(tmp_path, change):
    for day in (1, 2):
        write_csv(tmp_path / f"days/{day}.csv", make_rows(64, day))
    train(job := make_job(tmp_path, {"data.train": str(tmp_path / "days")}))
    if change == "gained":
        shutil.copy(tmp_path / "days/1.csv", tmp_path / "days/3.csv")
    else:
        (tmp_path / "days/2.csv").unlink()
    with pytest.raises(
        JobError, match=rf"has {change} .*days/[23].csv.*checkpoint.same_files=true"
    ):
        train(load_job(job, ["train.epochs=2"]))
    resumed = load_job(job, ["train.epochs=2", "checkpoint.same_files=true"])
    assert train(resumed)["rows_trained"] == 256
    assert len(storage.children(f"{job.run_dir}/prepared")) == 1


def test_a_resume_names_a_file_that_was_written_again(tmp_path):
    train(job := make_job(tmp_path))
    write_csv(tmp_path / "valid.csv", make_rows(5))
    with pytest.raises(JobError, match=r"other rows: .*valid.csv changed"):
        train(job)


def test_a_regression_that_diverges_fails(tmp_path, command):
    changes = {"task": "regression", "train.lr": 30, "tables.lr": 30}
    assert "its RMSE on training rows is" in fails(command, make_job(tmp_path, changes))

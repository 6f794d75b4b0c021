"""`ctrdist.fit` and `ctrdist.load`, as a script or a notebook uses them."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import nbclient
import nbformat
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score
from torch import nn

import ctrdist
from ctrdist.base import process
from ctrdist.errors import Stopped
from tests.export.custom_head import Bilinear
from tests.jobs import FEATURES, assert_same, job_file, make_job, make_rows, tensors_of, train
from tests.launch.on_ray.commands import Command

ROOT = Path(__file__).parents[2]
TRAIN, VALID = pd.DataFrame(make_rows(600)), pd.DataFrame(make_rows(200, seed=1))
JOB = {
    "features": FEATURES,
    "model": {"dim": 4, "mlp": {"widths": [8]}},
    "train": {"batch_size": 50, "epochs": 3, "lr": 0.02},
    "tables": {"lr": 0.1},
}


@pytest.fixture(scope="module")
def model():
    return ctrdist.fit(TRAIN, valid=VALID, job=JOB)


def forms(rows, folder):
    rows.to_csv(folder / "rows.csv", index=False)
    rows.to_parquet(folder / "rows.parquet")
    polars = pl.from_pandas(rows)
    return [
        rows.set_index(rows.index[::-1]).astype({"user": "category"}),
        polars,
        polars.lazy().with_columns(pl.col("user").cast(pl.Categorical)),
        pa.table(polars),
        rows.to_dict("records"),
        folder / "rows.csv",
        [str(folder / "rows.parquet")],
    ]


def test_rows_of_any_form_train_the_same_model_and_get_the_same_scores(model, tmp_path):
    expected = model.predict(VALID)
    for rows in forms(TRAIN, tmp_path):
        assert np.array_equal(ctrdist.fit(rows, valid=VALID, job=JOB).predict(VALID), expected)
    for rows in forms(VALID, tmp_path):
        assert np.array_equal(model.predict(rows), expected)
        assert model.evaluate(rows)["auc"] == pytest.approx(model.metrics["valid"]["auc"], abs=1e-4)
    assert model.metrics["valid"]["auc"] == pytest.approx(
        roc_auc_score(VALID.label, expected), 1e-3
    )
    assert model.predict(VALID[:0]).shape == (0,)


def test_a_job_is_a_file_a_dict_or_a_job_and_gives_a_workers_bits(tmp_path):
    changes = {"resources.cpus_per_worker": 1, "model.mlp.dropout": 0.3}
    train(job := make_job(tmp_path, changes))
    path = job_file(job, tmp_path / "job.yaml")
    for number, given in enumerate([job, path, {"extends": Path(path)}]):
        fitted = ctrdist.fit(job=given, run_dir=tmp_path / str(number))
        assert_same(tensors_of(fitted.path), tensors_of(job.run_dir))


def test_without_features_they_are_suggested():
    rows = TRAIN.rename(columns={"label": "bought"}).assign(w=1.0, row_id=range(len(TRAIN)))
    fitted = ctrdist.fit(
        rows, label="bought", job={"model": {"name": "fm"}, "data": {"weight": "w"}}
    )
    kinds = {name: feature.kind for name, feature in fitted.job.features.items()}
    assert kinds == {name: FEATURES[name].get("kind", "categorical") for name in kinds} | {
        "age": "categorical"
    }
    assert set(kinds) == set(FEATURES) and fitted.job.model.name == "fm"
    assert fitted.metrics["valid"]["rows"] == pytest.approx(60, abs=25)


def test_a_bundle_and_a_run_load_and_a_temporary_run_goes_with_its_model(tmp_path):
    fitted = ctrdist.fit(TRAIN, test=VALID, job=JOB)
    fitted.export(tmp_path / "bundle")
    expected, folder = fitted.predict(VALID), fitted.path
    run, bundle = ctrdist.load(folder), ctrdist.load(tmp_path / "bundle")
    assert run.metrics == fitted.metrics and list(run.metrics) == ["test"] and not bundle.metrics
    del fitted
    gc.collect()
    assert not os.path.exists(folder)
    assert all(np.array_equal(loaded.predict(VALID), expected) for loaded in (run, bundle))


def test_the_same_rows_resume_and_a_changed_job_shows_both_values(tmp_path, capsys):
    for _ in range(2):
        ctrdist.fit(TRAIN.copy(), job=JOB, run_dir=tmp_path)
    assert "already finished" in capsys.readouterr().err
    with pytest.raises(ctrdist.JobError, match=r"tables.lr was 0.1 and is now 0.5"):
        ctrdist.fit(TRAIN, job=JOB | {"tables": {"lr": 0.5}}, run_dir=tmp_path)


def test_vectors_are_what_the_head_gets(model):
    seen = []
    hook = model.predictor.network.head.register_forward_pre_hook(
        lambda head, inputs: seen.append(inputs[0].vectors.numpy())
    )
    rows = {"user": ["u3", "new"], "item": [7, None], "age": [20, 50], "tags": ["t1", "t2"]}
    model.predict(rows := rows | {"price": [2.5, None]})
    hook.remove()
    for place, (field, values) in enumerate(rows.items()):
        assert model.vectors(field, values) == pytest.approx(seen[0][:, place], abs=1e-7)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: ctrdist.fit(), "needs rows to train on"),
        (lambda model: ctrdist.fit(np.zeros((3, 3)), label=0), "of the type ndarray"),
        (lambda model: ctrdist.fit(TRAIN[:0]), "the train rows are empty"),
        (lambda model: ctrdist.fit(TRAIN, job=3), "a job is a file, a dict or a Job"),
        (lambda model: ctrdist.fit(TRAIN, job={"modle": {}}), "did you mean 'model'"),
        (lambda model: ctrdist.fit(TRAIN, label="lable"), "did you mean 'label'"),
        (lambda model: ctrdist.fit(TRAIN.drop(columns="age"), job=JOB), "no column 'age'"),
        (lambda model: ctrdist.fit(TRAIN, head=nn.Identity()), "no subclass of torch.nn.Module"),
        (lambda model: ctrdist.load(model.path, head=Bilinear), "takes no head"),
        (lambda model: model.vectors("usr", ["u1"]), "did you mean 'user'"),
    ],
)
def test_a_wrong_argument_is_named(model, call, message):
    with pytest.raises(ctrdist.JobError, match=message):
        call(model)


def state_of_the_process():
    return (
        list(sys.path),
        {name: value for name, value in os.environ.items() if "TORCHINDUCTOR" not in name},
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        sys.excepthook,
        torch.get_num_threads(),
        torch.random.get_rng_state().tolist(),
        dist.is_initialized(),
    )


def test_a_head_runs_in_the_calling_thread_of_a_process_that_stays_as_it_was(monkeypatch):
    seen = set()

    class Watched(Bilinear):
        def forward(self, fields):
            seen.add((os.getpid(), threading.get_ident(), signal.getsignal(signal.SIGINT)))
            return super().forward(fields)

    monkeypatch.setattr(process.ctypes, "CDLL", None)  # through which the allocator is set
    before, resources = state_of_the_process(), {"cpus_per_worker": 1, "env": {"SOME": "thing"}}
    with pytest.warns(UserWarning, match="Other programs can't import .*Watched"), torch.no_grad():
        ctrdist.fit(TRAIN, job=JOB | {"resources": resources}, head=Watched)
    assert seen == {(os.getpid(), threading.get_ident(), before[2][0])}
    assert state_of_the_process() == before


@pytest.mark.filterwarnings("ignore:Other programs")
def test_an_interrupted_call_leaves_nothing_running_and_resumes(tmp_path):
    calls = []

    class Interrupted(Bilinear):
        def forward(self, fields):
            calls.append(1)
            if len(calls) == 20:
                raise KeyboardInterrupt
            return super().forward(fields)

    job, threads = JOB | {"checkpoint": {"every_steps": 5}}, set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        ctrdist.fit(TRAIN, job=job, head=Interrupted, run_dir=tmp_path)
    gc.collect()
    assert {t.name for t in set(threading.enumerate()) - threads} <= {"tqdm_monitor"}
    resumed = ctrdist.fit(TRAIN, job=job, head=Interrupted, run_dir=tmp_path)
    assert len(calls) < 20 + 36
    unbroken = ctrdist.fit(TRAIN, job=job, head=Bilinear)
    assert_same(tensors_of(resumed.path), tensors_of(unbroken.path))


def test_the_command_with_one_worker_saves_on_a_signal_and_starts_no_process(tmp_path):
    job = make_job(
        tmp_path, {"model.head": "tests.launch.on_ray.faulty_heads:Slow", "train.epochs": 999}
    )
    with Command("train", job_file(job, tmp_path / "job.yaml")) as run:
        run.until_step(job.run_dir, 3)
        assert not run.named("ray")
        run.process.terminate()
        assert run.end() == 1 and "stopped and saved at step" in run.said
    assert issubclass(Stopped, ctrdist.RunError) and tensors_of(job.run_dir)


SCRIPT = """
import sys, warnings
import pandas as pd, polars as pl, ctrdist
from torch import nn

class Mine(nn.Module):
    def __init__(self, model, shape):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(shape.flat, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, fields):
        return self.layers(fields.vectors.flatten(1)).squeeze(1)

library, head = sys.argv[1:]
train, valid = (
    pd.read_parquet(f"census/{split}.parquet").drop(columns="never_married") if library == "pandas"
    else pl.read_parquet(f"census/{split}.parquet").drop("never_married")
    for split in ("train", "valid")
)
small = {"name": "dcnv2", "mlp": {"widths": [32]}, "cross_layers": 1}
job = {"model": small, "train": {"epochs": 2}}
model = ctrdist.fit(train, label="high_income", valid=valid, job=job, head=globals().get(head))
assert model.metrics["valid"]["auc"] >= 0.94
assert model.vectors("occupation", ["Sales"]).shape == (1, 16)
model.export("bundle")
assert (ctrdist.load("bundle").predict(valid) == model.predict(valid)).all()
assert "ray" not in sys.modules
"""


@pytest.mark.parametrize("arguments", ["pandas built-in", "polars Mine"])
def test_a_script_learns_census_without_ray(real_data, tmp_path, arguments):
    (tmp_path / "census").symlink_to(real_data / "census")
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "script.py", *arguments.split()], cwd=tmp_path, check=True)
    if "Mine" in arguments:
        with pytest.raises(ctrdist.JobError, match=r"can't import __main__:Mine .* ctrdist.load"):
            ctrdist.load(tmp_path / "bundle")


def test_the_notebook_runs_and_draws_its_progress_in_plain_output(tmp_path):
    notebook = nbformat.read(ROOT / "docs/quickstart.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed, red = (
        "".join(o.text for o in outputs if o.get("name") == name) for name in ("stdout", "stderr")
    )
    assert re.search(r"100%\|█+\| step", printed)
    red = re.sub(
        r"WARNING:root:\s*\S+\s*_fbgemm_torch_compat(.*\n){4}", "", red
    )  # FBGEMM 1.6's own
    assert re.fullmatch(r".*UserWarning: Other programs can't import.*\n.*\n", red), red

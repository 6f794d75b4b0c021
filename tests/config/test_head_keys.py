"""Each head brings its own keys of `model`."""

import pickle
import subprocess
import sys

import pytest

from ctrdist.config.keys import differing_keys
from ctrdist.config.load import load_job
from ctrdist.errors import JobError
from ctrdist.prepare.preparation import Preparation
from tests.jobs import make_job


def job_with(*overrides):
    return load_job({"run_dir": "run", "data": {"train": "a"}, "features": {"a": {}}}, overrides)


def test_a_key_of_other_heads_changes_nothing_and_its_warning_names_them():
    job = job_with("model.structure=stacked")
    assert job.model.warnings() == [
        "model.structure has no effect, as deepfm doesn't use it. It is for dcnv2, autoint, masknet"
    ]
    assert differing_keys(job, job_with()) == [] == job_with().model.warnings()


def test_it_holds_again_once_an_override_picks_its_head():
    job = load_job(job_with("model.cross_layers=5"), ["model.name=dcnv2"])
    assert (job.model.cross_layers, job.model.warnings()) == (5, [])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.cross_layer=2"], "unknown key 'model.cross_layer'; did you mean 'model.cross_la"),
        (["model.name=dcn"], "model.name: .*did you mean 'dcnv2'"),
        (["model.name=[1]"], "model.name: input should be a valid string"),
        (["model.name=dcnv2", "model.cross_layers=0"], "model.cross_layers: input should be gre"),
        (["model.mlp.width=3"], "did you mean 'model.mlp.widths'"),
        (["model=3"], "model: input should be a valid dictionary"),
    ],
)
def test_a_wrong_key_or_value_is_named(overrides, message):
    with pytest.raises(JobError, match=message):
        job_with(*overrides)


def test_a_users_head_gets_every_key():
    job = pickle.loads(pickle.dumps(job_with("model.head=mine:Head", "model.options.a=1")))
    assert (job.model.options, job.model.cross_layers, job.model.tower.widths) == (
        {"a": 1},
        3,
        (64,),
    )


def test_preparing_in_another_process_imports_no_torch(tmp_path):
    script = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).run(); print('torch' in sys.modules)"
    )
    preparation = pickle.dumps(Preparation(make_job(tmp_path)))
    assert subprocess.check_output([sys.executable, "-c", script], input=preparation) == b"False\n"

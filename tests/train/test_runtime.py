import json

import pytest
import torch

from ctrdist.errors import JobError, RunError
from ctrdist.train import runtime
from ctrdist.train.runtime import check_device, check_versions, installed
from tests.jobs import make_job

CPU = {
    "torch": "2.13.0+cpu",
    "fbgemm-gpu-cpu": "1.8.0",
    "fbgemm-gpu": None,
    "torchrec": "1.8.0",
    "driver": None,
    "cards": [],
}
CUDA = CPU | {"torch": "2.11.0", "fbgemm-gpu-cpu": None, "fbgemm-gpu": "1.6.0", "torchrec": "1.6.1"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"fbgemm-gpu-cpu": "1.6.0"}, ["torch 2.13.0+cpu", "cpu 1.6.0", "fbgemm-gpu-cpu==1.8.0"]),
        ({"torchrec": None}, ["torchrec missing", "pip install --no-deps torchrec==1.8.0"]),
        ({"fbgemm-gpu": "1.8.0"}, ["pip uninstall -y fbgemm-gpu-cpu fbgemm-gpu"]),
        ({"torch": "2.11.0"}, ["fbgemm-gpu-cpu==1.6.0", "torchrec==1.6.1"]),
    ],
)
def test_a_wrong_set_of_versions_is_named_with_the_command_that_mends_it(changes, words):
    check_versions(CPU, "cpu")
    with pytest.raises(RunError) as refusal:
        check_versions(CPU | changes, "cpu")
    assert all(word in str(refusal.value) for word in words)


def test_the_cuda_build_needs_a_driver():
    for device in ("cuda", "cpu"):
        check_versions(CUDA | {"driver": "12.8"}, device)
    with pytest.raises(RunError, match=r"fbgemm-gpu-cpu missing.*no NVIDIA driver"):
        check_versions(CUDA | {"driver": None}, "cpu")


@pytest.mark.parametrize(
    ("name", "major", "minor"), [("V100", 7, 0), ("T4", 7, 5), ("B300", 10, 3), ("RTX 5090", 12, 0)]
)
def test_a_card_without_kernels_is_refused(name, major, minor):
    found = CUDA | {"driver": "13.0", "cards": [(name, major, minor)]}
    with pytest.raises(RunError, match=rf"node 7 has the GPU {name} \(sm_{major}{minor}\).*sm_80"):
        check_versions(found, "cuda", "node 7")
    check_versions(found, "cpu")
    check_versions(found | {"fbgemm-gpu": "1.6.0+cu126"}, "cuda")
    check_versions(found | {"cards": [*found["cards"], ("A100", 8, 0)]}, "cuda")


@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0)])
def test_a_card_with_kernels_is_accepted(capability):
    check_versions(CUDA | {"driver": "13.0", "cards": [("a card", *capability)]}, "cuda")


def test_this_installation_is_described_in_plain_data_and_accepted():
    found = json.loads(json.dumps(installed()))
    assert found.keys() == CPU.keys()
    check_versions(found, "cuda" if found["driver"] else "cpu")


def test_fused_adam_is_refused_on_cpu_with_the_choices(tmp_path):
    check_device(job := make_job(tmp_path, {"tables.optimizer": "adam"}), "cuda")
    with pytest.raises(JobError, match="rowwise_adagrad, adagrad and sgd"):
        check_device(job, "cpu")


@pytest.mark.parametrize(("dropout", "compiles"), [(0, True), (0.1, False)])
def test_a_users_head_is_compiled_on_cpu_unless_it_has_dropout(tmp_path, dropout, compiles):
    head = "tests.export.custom_head:LastClick"
    job = make_job(tmp_path, {"model.head": head, "model.mlp.dropout": dropout})
    assert runtime.compiles(job, runtime.COMPILE_FROM_ROWS, torch.device("cpu")) == compiles

import pytest

from ctrdist.errors import JobError, RunError
from ctrdist.train.runtime import check_device, check_versions
from tests.jobs import make_job

CPU = {
    "torch": "2.13.0+cpu",
    "fbgemm-gpu-cpu": "1.8.0",
    "fbgemm-gpu": None,
    "torchrec": "1.8.0",
    "driver": None,
}
CUDA = {"torch": "2.11.0", "fbgemm-gpu-cpu": None, "fbgemm-gpu": "1.6.0", "torchrec": "1.6.1"}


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
    with pytest.raises(RunError, match="fbgemm-gpu-cpu missing"):
        check_versions(CUDA | {"driver": None}, "cpu")


def test_fused_adam_is_refused_on_cpu_with_the_choices(tmp_path):
    check_device(job := make_job(tmp_path, {"tables.optimizer": "adam"}), "cuda")
    with pytest.raises(JobError, match="rowwise_adagrad, adagrad and sgd"):
        check_device(job, "cpu")

"""Each private API still does what `torchrec_internals` expects of it."""

import re
from pathlib import Path

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from ctrdist.tables import torchrec_internals
from ctrdist.train import runtime


def test_fbgemm_counts_on_from_the_step_that_it_is_given():
    spec = (3, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)
    adagrad = EmbOptimType.EXACT_ROWWISE_ADAGRAD
    table = SplitTableBatchedEmbeddingBagsCodegen([spec], optimizer=adagrad, device="cpu")
    torchrec_internals.set_step(table, 41)
    table(torch.tensor([2]), torch.tensor([0, 1]))
    assert table.iter.item() == table.iter_cpu.item() == 42


def test_the_file_names_every_supported_version():
    for torch_version, (_, torchrec) in runtime.SUPPORTED.items():
        assert torch_version in torchrec_internals.__doc__
        assert torchrec.removesuffix(".0") in torchrec_internals.__doc__


def test_no_other_file_of_train_or_tables_uses_a_private_attribute():
    private = r"(\w+)(?:\.[a-z]\w*)*\._(?!replace|fields)[a-zA-Z]"  # those two are a named tuple's
    package = Path(torchrec_internals.__file__).parents[1]
    for path in [*package.glob("train/*.py"), *package.glob("tables/*.py")]:
        owners = set(re.findall(private, path.read_text()))
        assert path.stem == "torchrec_internals" or owners <= {"self", "torch"}, path

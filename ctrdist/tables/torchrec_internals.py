"""Every private API of TorchRec and FBGEMM that training relies on.

Written for TorchRec 1.6.1 and 1.8, with FBGEMM 1.6 and 1.8 and torch 2.11 and 2.13.
`tests/tables/test_torchrec_internals.py` fails when one of them moves.
"""

import logging
import warnings

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor

# TorchRec warns about its own internals, and about each replicated table.
for _logger in ("torchrec", "torch.fx._symbolic_trace"):
    logging.getLogger(_logger).setLevel(logging.ERROR)
logging.getLogger().addFilter(lambda record: "Sharding spec not found" not in str(record.msg))
warnings.filterwarnings("ignore", category=FutureWarning, module="torch(rec)?\\.")


def declare_optimizer(weight: Tensor, optimizer: type[torch.optim.Optimizer]) -> None:
    """Tells the planner how much optimizer state to allow for a table."""
    weight._optimizer_classes = [optimizer]  # type: ignore[attr-defined]


def set_step(table: SplitTableBatchedEmbeddingBagsCodegen, step: int) -> None:
    """FBGEMM's own `set_optimizer_step` waits for the device, and misses the host's copy."""
    table.iter.fill_(step)
    table.iter_cpu.fill_(step)

"""`metrics.jsonl` and TensorBoard, as rank 0 writes them."""

import contextlib
import json
import os
import tempfile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from ctrdist import storage
from ctrdist.config.load import flatten
from ctrdist.model.network import Network
from ctrdist.stored.history import read_lines
from ctrdist.stored.run_folder import RunFolder
from ctrdist.train.gradients import HeadInputs


class MetricsLog:
    def __init__(self, folder: RunFolder, step: int) -> None:
        """Drops what was logged after `step`, as those steps will be trained again."""
        self._folder = folder
        self.earlier = [line for line in read_lines(folder.uri) if line["step"] <= step]
        # S3 can't append, so the files are written locally and uploaded with each checkpoint.
        self._scratch = None if storage.is_local(folder.uri) else tempfile.TemporaryDirectory()
        local = RunFolder(self._scratch.name) if self._scratch else folder
        storage.write(local.log, "".join(json.dumps(line) + "\n" for line in self.earlier).encode())
        self._file = open(local.log, "ab", buffering=0)  # noqa: SIM115
        self._board = SummaryWriter(local.tensorboard, purge_step=step + 1)

    def write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line).encode() + b"\n")
        for key, value in flatten(line).items():
            if isinstance(value, float) and key != "time":
                name = key.replace(".", "/") if "." in key else f"train/{key}"
                self._board.add_scalar(name, value, line["step"])

    @torch.no_grad()
    def write_layers(self, network: Network, inputs: HeadInputs, step: int) -> None:
        """Logs layer outputs from an extra forward pass in eval mode, so training is unaffected."""

        def record(layer: nn.Module, _: Any, output: Any) -> None:
            if isinstance(output, Tensor) and output.numel() and output.isfinite().all():
                self._board.add_histogram(f"output/{names[layer]}", output, step)
                self._board.add_scalar(f"zeros/{names[layer]}", (output == 0).float().mean(), step)

        names = {layer: name for name, layer in network.named_modules() if name}
        with contextlib.ExitStack() as hooks:
            for layer in names:
                hooks.enter_context(layer.register_forward_hook(record))
            network.eval().separate_logits(*inputs)
            network.train()

    def store(self) -> None:
        """Flushes the logs to disk, and uploads them if the run is in an object store."""
        self._board.flush()
        os.fsync(self._file.fileno())
        if self._scratch:
            storage.copy(self._scratch.name, self._folder.uri)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._board.close()
        self._file.close()

"""A checkpoint in storage: raw pieces of tensors, and a JSON manifest that says where they go.

Nothing in it is a pickle, and the manifest names no file, so reading a checkpoint can't run code.
"""

import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from ctrdist import storage
from ctrdist.base.threads import ahead
from ctrdist.checkpoint.progress import Progress
from ctrdist.config.job import Job
from ctrdist.errors import Damaged
from ctrdist.features.encoder import Encoder
from ctrdist.features.shares import Shares
from ctrdist.stored.fingerprints import fingerprint
from ctrdist.stored.formats import CHECKPOINT
from ctrdist.stored.run_folder import RunFolder
from ctrdist.stored.seal import read_sealed
from ctrdist.tables.slices import Part, TensorName, TensorSlice

PIECE_BYTES = 2**25
_PIECES_AT_ONCE = 8


class TensorPiece(NamedTuple):
    """A block of a tensor's rows and columns, stored row-major at `offset` in one rank's file."""

    rank: int
    offset: int
    row: int
    rows: int
    column: int
    columns: int
    sha256: str


class StoredTensor(BaseModel):
    dtype: Literal["float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]
    shape: tuple[int, ...]
    pieces: list[TensorPiece]
    scale: float = 1
    """The tensor is the stored values times this."""

    @property
    def torch_dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])


class RunMetadata(BaseModel):
    """What is the same in every checkpoint of a run."""

    job: Job
    defaulted: list[str]
    """The keys that the job left out. They keep these values when the run resumes."""
    data: str
    """The fingerprint of the prepared rows."""
    training_data: str | None
    """The fingerprint without the rows of `data.test`, if the prepared data has one."""
    encoder: str
    epoch_steps: int
    widths: dict[str, int]
    """The width of each table, without its padding."""
    shares: dict[str, Shares]
    """Each field's missing and unseen values in the validation split."""


class CheckpointManifest(BaseModel):
    origin: RunMetadata
    progress: Progress
    tensors: dict[str, StoredTensor]


class SavedTotals(NamedTuple):
    """The tensor `totals`, whose numbers are in this order."""

    loss: float
    weight: float
    """The weighted loss, and the rows' weights, summed since the last line of the log."""
    trained_rows: float
    skipped_rows: float
    """These two count from the start of the run."""


class _Overlap(NamedTuple):
    """The part of a piece, from `row` and `column` on, that belongs in `target`."""

    name: str
    piece: TensorPiece
    row: int
    column: int
    target: Tensor
    factor: float


@dataclass(frozen=True)
class Checkpoint:
    uri: str
    origin: RunMetadata
    progress: Progress
    tensors: dict[str, StoredTensor]

    def read_into(self, name: TensorName, target: Tensor, row: int = 0, column: int = 0) -> None:
        """Fills `target`, [rows, columns], from (`row`, `column`) on, under any saved sharding."""
        self.fill([TensorSlice(name, self.tensors[name].shape, target, row, column)])

    def fill(
        self, slices: Iterable[TensorSlice], on_progress: Callable[[], None] = lambda: None
    ) -> None:
        """Fills the slices, several pieces at a time, and calls `on_progress` after each piece."""
        overlaps = [overlap for tensor_slice in slices for overlap in self._overlaps(tensor_slice)]
        for _ in ahead(self._copy, overlaps, _PIECES_AT_ONCE):
            on_progress()

    def tensor(self, name: TensorName) -> Tensor:
        stored = self.tensors[name]
        whole = torch.empty(stored.rows, stored.columns, dtype=stored.torch_dtype)
        self.read_into(name, whole)
        return whole.view(stored.shape)

    def part(self, part: Part) -> dict[str, Tensor]:
        """All tensors of one part of the checkpoint, by path."""
        names = [name for name in map(TensorName, self.tensors) if name.part is part]
        tensors = ahead(self.tensor, names, _PIECES_AT_ONCE)
        return {name.path: tensor for name, tensor in zip(names, tensors, strict=True)}

    def scale_of(self, part: Part) -> float:
        """The scale of the sharded tables' weights, or of their optimizer's state."""
        scales = (
            stored.scale for name, stored in self.tensors.items() if TensorName(name).part is part
        )
        return min(scales, default=1)

    @property
    def identity(self) -> str:
        """A hash of its tensors, which is the same wherever it lies."""
        hashes = {
            name: [piece.sha256 for piece in stored.pieces] for name, stored in self.tensors.items()
        }
        return fingerprint("checkpoint", 1, hashes)

    def totals(self) -> SavedTotals:
        return SavedTotals(*self.tensor(Part.TOTALS.tensor()).tolist())

    def encoder(self, job: Job) -> Encoder:
        fitted = {name: tensor.numpy() for name, tensor in self.part(Part.ENCODER).items()}
        return Encoder(job, fitted)

    def _overlaps(self, tensor_slice: TensorSlice) -> Iterator[_Overlap]:
        stored = self.tensors[tensor_slice.name]
        factor = stored.scale / tensor_slice.scale
        target = tensor_slice.tensor.detach()
        rows, columns = target.shape
        filled = 0
        for piece in stored.pieces:
            top = max(tensor_slice.row, piece.row)
            bottom = min(tensor_slice.row + rows, piece.row + piece.rows)
            left = max(tensor_slice.column, piece.column)
            right = min(tensor_slice.column + columns, piece.column + piece.columns)
            if top < bottom and left < right:
                target_rows = slice(top - tensor_slice.row, bottom - tensor_slice.row)
                target_columns = slice(left - tensor_slice.column, right - tensor_slice.column)
                place = target[target_rows, target_columns]
                yield _Overlap(
                    tensor_slice.name, piece, top - piece.row, left - piece.column, place, factor
                )
                filled += place.numel()
        if filled != target.numel():
            raise Damaged(
                f"the checkpoint {self.uri} is damaged: it lacks a part of {tensor_slice.name}"
            )

    def _copy(self, overlap: _Overlap) -> None:
        content = self._read(overlap.name, overlap.piece)
        rows, columns = overlap.target.shape
        block = content[overlap.row : overlap.row + rows, overlap.column : overlap.column + columns]
        if overlap.factor != 1:
            block.mul_(overlap.factor)
        overlap.target.copy_(block)

    def _read(self, name: str, piece: TensorPiece) -> Tensor:
        uri = rank_file(self.uri, piece.rank)
        dtype = self.tensors[name].torch_dtype
        size = piece.rows * piece.columns * dtype.itemsize
        try:
            with storage.Source(uri) as source:
                content = source.read_at(size, piece.offset)
        except FileNotFoundError:
            raise Damaged(f"the checkpoint {self.uri} is damaged: {uri} is gone") from None
        if hashlib.sha256(content).hexdigest() != piece.sha256:
            raise Damaged(f"the checkpoint {self.uri} is damaged: {uri} is cut or altered")
        array = np.frombuffer(content, np.uint8).copy()
        return torch.from_numpy(array).view(dtype).view(piece.rows, piece.columns)


def manifest_file(checkpoint: str) -> str:
    return f"{checkpoint}/manifest.json"


def rank_file(checkpoint: str, rank: int) -> str:
    return f"{checkpoint}/rank-{rank}.bin"


def is_checkpoint(uri: str) -> bool:
    """A checkpoint counts once its manifest is written."""
    return storage.exists(manifest_file(uri))


def committed(run_dir: str) -> Iterator[str]:
    """The checkpoints that have a manifest, newest first."""
    run = RunFolder(run_dir)
    return filter(is_checkpoint, map(run.checkpoint, run.checkpoint_steps()))


def open_checkpoint(uri: str) -> Checkpoint:
    manifest = read_sealed(
        manifest_file(uri), CheckpointManifest, CHECKPOINT, f"the checkpoint {uri}"
    )
    return Checkpoint(uri, manifest.origin, manifest.progress, manifest.tensors)

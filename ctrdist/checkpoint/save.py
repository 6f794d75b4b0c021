"""Saving in the background. Training waits only while the state is copied to buffers."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ctrdist import storage
from ctrdist.base.collectives import all_gathered
from ctrdist.checkpoint import stored
from ctrdist.checkpoint.buffers import host_buffers
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.stored import CheckpointManifest, RunMetadata, StoredTensor, TensorPiece
from ctrdist.errors import Damaged, RunError, StoreError
from ctrdist.stored.formats import CHECKPOINT
from ctrdist.stored.run_folder import RunFolder
from ctrdist.stored.seal import write_sealed
from ctrdist.tables.slices import Part, TensorSlice, replicated_slice

T = TypeVar("T")
_SAVED_FILE = re.compile(r"\.?(manifest\.json|rank-\d+\.bin)(\.\w{8})?")
"""Matches a checkpoint's files, and the drafts that `storage.writing` leaves if it is killed."""


class _WrittenSlice(NamedTuple):
    name: str
    tensor: StoredTensor
    """With the pieces of this slice alone."""


class Saver:
    """Every worker makes one and calls `save` at the same steps. Each writes its own slices."""

    def __init__(
        self,
        origin: RunMetadata,
        state: Callable[[], list[TensorSlice]],
        fitted: Mapping[str, np.ndarray],
        before_commit: Callable[[], None] = lambda: None,
        on_saved: Callable[[str], None] = lambda uri: None,
    ) -> None:
        self.origin = origin
        self._state = state
        self._before_commit = before_commit
        self._on_saved = on_saved
        self._rank = dist.get_rank()
        self._run = origin.job.folder
        # The saving thread needs its own group: two threads' collectives could be mismatched.
        timeout = timedelta(seconds=origin.job.resources.timeout_seconds + 60)
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._encoder = [
            replicated_slice(Part.ENCODER.tensor(name), torch.from_numpy(array))
            for name, array in fitted.items()
        ]
        self._buffers = host_buffers(
            [tensor_slice.tensor for tensor_slice in self._slices_to_write(state())]
        )
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None

    def save(self, progress: Progress) -> None:
        self.wait()
        pairs = zip(self._slices_to_write(self._state()), self._buffers, strict=True)
        copies = [
            tensor_slice._replace(tensor=buffer.copy_(tensor_slice.tensor))
            for tensor_slice, buffer in pairs
        ]
        self._pending = self._thread.submit(
            self._write, copies + self._slices_to_write(self._encoder), progress
        )

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending = self._pending
        self._pending = None
        if pending:
            pending.result()

    def close(self) -> None:
        """Waits for a pending save only in a one-worker run: a dead peer could block it."""
        self._thread.shutdown(wait=dist.get_world_size() == 1)

    def _slices_to_write(self, slices: Sequence[TensorSlice]) -> list[TensorSlice]:
        return [
            tensor_slice
            for tensor_slice in slices
            if self._rank == 0 or not tensor_slice.replicated
        ]

    def _write(self, slices: Sequence[TensorSlice], progress: Progress) -> None:
        uri = self._run.checkpoint(progress.step)

        def write_slices() -> list[_WrittenSlice]:
            with storage.writing(stored.rank_file(uri, self._rank)) as file:
                return [_write_slice(file, tensor_slice, self._rank) for tensor_slice in slices]

        def commit() -> None:
            if self._rank != 0:
                return
            tensors = _whole_tensors(itertools.chain.from_iterable(written_by_rank))
            self._before_commit()
            manifest = CheckpointManifest(origin=self.origin, progress=progress, tensors=tensors)
            write_sealed(stored.manifest_file(uri), manifest, CHECKPOINT)
            self._on_saved(uri)
            _prune(self._run, self.origin.job.checkpoint.keep)

        try:
            written_by_rank = self._on_all_ranks(write_slices)
            self._on_all_ranks(commit)
        except RunError:
            with contextlib.suppress(OSError):  # frees space on a full disk
                if not stored.is_checkpoint(uri):
                    storage.remove(stored.rank_file(uri, self._rank))
            raise

    def _on_all_ranks(self, act: Callable[[], T]) -> list[T]:
        """Runs `act` and all-gathers the results. If storage fails on one rank, all ranks raise."""
        outcome: T | Exception
        try:
            outcome = act()
        except OSError as error:
            kind = StoreError if isinstance(error, StoreError) else RunError
            outcome = kind(f"saving failed: {error}. Earlier checkpoints are whole")
        results = []
        for ranks_outcome in all_gathered(outcome, self._group):
            if isinstance(ranks_outcome, Exception):
                raise ranks_outcome
            results.append(ranks_outcome)
        return results


def _write_slice(file: BinaryIO, tensor_slice: TensorSlice, rank: int) -> _WrittenSlice:
    pieces = []
    for start, block in _row_blocks(tensor_slice.tensor):
        content = block.view(-1).view(torch.uint8).numpy().data
        pieces.append(
            TensorPiece(
                rank=rank,
                offset=file.tell(),
                row=tensor_slice.row + start,
                rows=len(block),
                column=tensor_slice.column,
                columns=block.shape[1],
                sha256=hashlib.sha256(content).hexdigest(),
            )
        )
        file.write(content)
    dtype: Any = str(tensor_slice.tensor.dtype).removeprefix("torch.")
    tensor = StoredTensor(
        dtype=dtype, shape=tensor_slice.shape, pieces=pieces, scale=tensor_slice.scale
    )
    return _WrittenSlice(tensor_slice.name, tensor)


def _row_blocks(matrix: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Blocks of whole rows and up to `PIECE_BYTES`, each with the number of its first row."""
    rows, columns = matrix.shape
    if not columns:
        return
    block_rows = max(1, stored.PIECE_BYTES // (columns * matrix.itemsize))
    for start in range(0, rows, block_rows):
        yield start, matrix[start : start + block_rows]


def _whole_tensors(slices: Iterable[_WrittenSlice]) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for tensor_slice in slices:
        if tensor_slice.name in tensors:
            tensors[tensor_slice.name].pieces += tensor_slice.tensor.pieces
        else:
            tensors[tensor_slice.name] = tensor_slice.tensor
    return tensors


def _prune(run: RunFolder, keep: int) -> None:
    """Deletes all but the newest `keep` checkpoints, and the best one that each refers to.

    A resume may start from any of them, and then needs its best checkpoint.
    """
    kept: list[Progress] = []
    for uri in stored.committed(run.uri):
        if len(kept) < keep:
            with contextlib.suppress(Damaged):
                kept.append(stored.open_checkpoint(uri).progress)
    wanted = {step for progress in kept for step in (progress.step, progress.best_step)}
    for step in run.checkpoint_steps():
        if step not in wanted and step < kept[0].step:
            _remove(run.checkpoint(step))


def remove_all(run_dir: str) -> None:
    run = RunFolder(run_dir)
    for step in run.checkpoint_steps():
        _remove(run.checkpoint(step))


def _remove(checkpoint: str) -> None:
    """Deletes the manifest first. Files that a user has put there stay."""
    names = storage.children(checkpoint)
    saved_names = [name for name in names if _SAVED_FILE.fullmatch(name)]
    storage.remove(stored.manifest_file(checkpoint))
    if saved_names == names:
        storage.remove(checkpoint)
    else:
        for name in saved_names:
            storage.remove(f"{checkpoint}/{name}")

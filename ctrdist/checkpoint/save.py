"""Saving in the background. Training waits only while the state is copied to buffers."""

import contextlib
import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, BinaryIO

import numpy as np
import torch
import torch.distributed as dist

from ctrdist import storage
from ctrdist.checkpoint import stored
from ctrdist.checkpoint.buffers import host_buffers
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.stored import CheckpointManifest, RunMetadata, StoredTensor, TensorPiece
from ctrdist.errors import Damaged, RunError, StoreError
from ctrdist.stored.formats import CHECKPOINT
from ctrdist.stored.seal import write_sealed
from ctrdist.tables.shard import Part, Shard, replicated_shard


class Saver:
    """Every worker makes one and calls `save` at the same steps. Each writes its own shards."""

    def __init__(
        self,
        origin: RunMetadata,
        state: Callable[[], list[Shard]],
        fitted: Mapping[str, np.ndarray],
        before_commit: Callable[[], None] = lambda: None,
        on_saved: Callable[[str], None] = lambda uri: None,
    ) -> None:
        self.origin, self._state, self._before_commit = origin, state, before_commit
        self._on_saved = on_saved
        self._rank, self._run_dir = dist.get_rank(), origin.job.run_dir
        # The saving thread needs its own group: two threads' collectives could be mismatched.
        timeout = timedelta(seconds=origin.job.resources.timeout_seconds + 60)
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._encoder = [
            replicated_shard(Part.ENCODER.tensor(n), torch.from_numpy(a)) for n, a in fitted.items()
        ]
        self._buffers = host_buffers([shard.tensor for shard in self._own(state())])
        self._thread = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None

    def save(self, progress: Progress) -> None:
        self.wait()
        pairs = zip(self._own(self._state()), self._buffers, strict=True)
        copies = [shard._replace(tensor=buffer.copy_(shard.tensor)) for shard, buffer in pairs]
        self._pending = self._thread.submit(
            self._write, copies + self._own(self._encoder), progress
        )

    def check(self) -> None:
        """Raises the error of a save that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        """Waits for a pending save only in a one-worker run: a dead peer could block it."""
        self._thread.shutdown(wait=dist.get_world_size() == 1)

    def _own(self, shards: Sequence[Shard]) -> list[Shard]:
        return [shard for shard in shards if self._rank == 0 or not shard.replicated]

    def _write(self, shards: Sequence[Shard], progress: Progress) -> None:
        uri = stored.folder(self._run_dir, progress.step)

        def write_shards() -> list[tuple[str, StoredTensor]]:
            with storage.writing(stored.rank_file(uri, self._rank)) as file:
                return [(shard.name, _write_shard(file, shard, self._rank)) for shard in shards]

        def commit() -> None:
            tensors: dict[str, StoredTensor] = {}
            for name, part in (entry for entries in written for entry in entries):
                if tensors.setdefault(name, part) is not part:
                    tensors[name].pieces += part.pieces
            self._before_commit()
            manifest = CheckpointManifest(origin=self.origin, progress=progress, tensors=tensors)
            write_sealed(f"{uri}/manifest.json", manifest, CHECKPOINT)
            self._on_saved(uri)
            _prune(self._run_dir, self.origin.job.checkpoint.keep)

        try:
            written = self._together(write_shards)
            self._together(commit if self._rank == 0 else lambda: None)
        except RunError:
            with contextlib.suppress(OSError):  # frees space on a full disk
                if not storage.exists(f"{uri}/manifest.json"):
                    storage.remove(stored.rank_file(uri, self._rank))
            raise

    def _together(self, act: Callable[[], Any]) -> list[Any]:
        """Runs `act` and all-gathers the results. If storage fails on one rank, all ranks raise."""
        try:
            outcome = act()
        except OSError as error:
            kind = StoreError if isinstance(error, StoreError) else RunError
            outcome = kind(f"saving failed: {error}. Earlier checkpoints are whole")
        outcomes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(outcomes, outcome, self._group)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


def _write_shard(file: BinaryIO, shard: Shard, rank: int) -> StoredTensor:
    (rows, columns), pieces = shard.tensor.shape, []
    size = max(1, stored.PIECE_BYTES // max(1, columns * shard.tensor.itemsize))
    for start in range(0, rows if columns else 0, size):
        block = shard.tensor[start : start + size]
        content = block.view(-1).view(torch.uint8).numpy().data
        place = (shard.row + start, len(block), shard.column, columns)
        pieces.append(TensorPiece(rank, file.tell(), *place, hashlib.sha256(content).hexdigest()))
        file.write(content)
    dtype: Any = str(shard.tensor.dtype).removeprefix("torch.")
    return StoredTensor(dtype=dtype, shape=shard.shape, pieces=pieces, scale=shard.scale)


def _prune(run_dir: str, keep: int) -> None:
    """Deletes all but the newest `keep` checkpoints, and the best one that each refers to.

    A resume may start from any of them, and then needs its best checkpoint.
    """
    kept: list[Progress] = []
    for uri in stored.committed(run_dir):
        if len(kept) < keep:
            with contextlib.suppress(Damaged):
                kept.append(stored.open_checkpoint(uri).progress)
    wanted = {step for progress in kept for step in (progress.step, progress.best_step)}
    for step in stored.steps_in(run_dir):
        if step not in wanted and step < kept[0].step:
            _remove(stored.folder(run_dir, step))


def remove_all(run_dir: str) -> None:
    for step in stored.steps_in(run_dir):
        _remove(stored.folder(run_dir, step))


def _remove(checkpoint: str) -> None:
    """Deletes the manifest first. Files that a user has put there stay."""
    names = storage.children(checkpoint)
    own = [
        name for name in names if re.fullmatch(r"\.?(manifest\.json|rank-\d+\.bin)(\.\w{8})?", name)
    ]
    storage.remove(f"{checkpoint}/manifest.json")
    for uri in [checkpoint] if own == names else [f"{checkpoint}/{name}" for name in own]:
        storage.remove(uri)

"""Finding a good checkpoint, and loading it under any number of workers and any plan."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.stored import Checkpoint, committed, is_checkpoint, open_checkpoint
from ctrdist.checkpoint.together import Report, together
from ctrdist.errors import Damaged, Diverged, JobError, Rejected
from ctrdist.stored.formats import read_object
from ctrdist.stored.run_folder import RunFolder
from ctrdist.tables.slices import TensorSlice

T = TypeVar("T")


def first_good(uris: Iterable[str], use: Callable[[Checkpoint], T], log: Logger) -> T | None:
    """Calls `use` on the first undamaged checkpoint of `uris`. Returns None if `uris` is empty."""
    remaining = iter(uris)
    first = next(remaining, None)
    return None if first is None else _use_or_fall_back(first, remaining, use, log)


def use_outcome(run: str, use: Callable[[Checkpoint], T], log: Logger, fall_back: bool = True) -> T:
    """Calls `use` on the checkpoint that a run ended with, or its newest if it is unfinished.

    `run` may also be the folder of one checkpoint. A failed run is refused. With `fall_back`, an
    earlier checkpoint stands in for a damaged one. An update has only the one that it checked.
    """
    preferred, *earlier = _outcome_checkpoints(run, log, fall_back)
    return _use_or_fall_back(preferred, earlier, use, log)


def _use_or_fall_back(
    uri: str, earlier: Iterable[str], use: Callable[[Checkpoint], T], log: Logger
) -> T:
    remaining = iter(earlier)
    while True:
        try:
            return use(open_checkpoint(uri))
        except Damaged as damage:
            fallback = next(remaining, None)
            if fallback is None:
                raise Damaged(
                    f"{damage}, and no earlier one is left; to start again, delete its folder"
                ) from None
            log(f"Warning: {damage}. Trying {fallback} instead.")
            uri = fallback


def _outcome_checkpoints(run: str, log: Logger, fall_back: bool) -> list[str]:
    """The checkpoint that stands for a run, and then those that may replace it if it is damaged."""
    if is_checkpoint(run):
        return [run]
    folder = RunFolder(run)
    _refuse_if_failed(folder)
    uris = list(committed(run))
    result = read_object(folder.result)
    if not uris:
        raise JobError(f"{run} has no checkpoint; name the run_dir of a trained run")
    may_fall_back = fall_back and not storage.exists(folder.updates)
    if not result:
        if not may_fall_back:
            raise JobError(
                f"{run} is not finished. Resume it first, or to take its model as it stands, "
                f"name {uris[0]}"
            )
        log(f"{run} is not finished; using its newest checkpoint.")
        return uris
    chosen = f"{folder.checkpoints}/{result['checkpoint']}"
    if not may_fall_back:
        open_checkpoint(chosen)  # names any damage, without the advice to start again
        return [chosen]
    return [chosen, *(uri for uri in uris if uri < chosen)]  # names sort as their steps do


def _refuse_if_failed(folder: RunFolder) -> None:
    failure = read_object(folder.failure)
    if not failure:
        return
    if failure.get("stopped"):
        raise Rejected(f"{folder.uri} has no model, as {failure['message']}")
    raise Diverged(f"the run {folder.uri} failed, as {failure['message']}")


def load(
    checkpoint: Checkpoint, slices: Sequence[TensorSlice], on_progress: Report = lambda: None
) -> Checkpoint:
    """Each worker reads its own slices, in place. If one finds damage, all raise."""

    def fill(report: Report) -> None:
        for tensor_slice in slices:
            stored = checkpoint.tensors.get(tensor_slice.name)
            if not stored or stored.shape != tensor_slice.shape:
                has = f"the shape {stored.shape}" if stored else "no such tensor"
                raise JobError(
                    f"the model's {tensor_slice.name} has the shape {tensor_slice.shape}, "
                    f"but {checkpoint.uri} "
                    f"has {has}"
                )
        checkpoint.fill(slices, report)

    together(fill, on_progress)
    return checkpoint

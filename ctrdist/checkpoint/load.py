"""Finding a good checkpoint, and loading it under any number of workers and any plan."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.stored import Checkpoint, committed, open_checkpoint
from ctrdist.checkpoint.together import Report, together
from ctrdist.errors import Damaged, Diverged, JobError, Rejected
from ctrdist.stored.formats import read_object
from ctrdist.stored.run_folder import RunFolder
from ctrdist.tables.shard import Shard

T = TypeVar("T")


def first_good(uris: Iterable[str], use: Callable[[Checkpoint], T], log: Logger) -> T | None:
    """Calls `use` on the first undamaged checkpoint of `uris`. Returns None if `uris` is empty."""
    damage: Damaged | None = None
    for uri in uris:
        if damage:
            log(f"Warning: {damage}. Trying {uri} instead.")
        try:
            return use(open_checkpoint(uri))
        except Damaged as error:
            damage = error
    if damage:
        raise Damaged(f"{damage}, and no earlier one is left; to start again, delete its folder")
    return None


def use_outcome(run: str, use: Callable[[Checkpoint], T], log: Logger, fall_back: bool = True) -> T:
    """Calls `use` on the checkpoint that a run ended with, or its newest if it is unfinished.

    `run` may also be the folder of one checkpoint. A failed run is refused. With `fall_back`, an
    earlier checkpoint stands in for a damaged one. An update has only the one that it checked.
    """

    def candidates() -> Iterator[str]:
        if storage.exists(f"{run}/manifest.json"):
            yield run
            return
        if failure := read_object(RunFolder(run).failure):
            if failure.get("stopped"):
                raise Rejected(f"{run} has no model, as {failure['message']}")
            raise Diverged(f"the run {run} failed, as {failure['message']}")
        uris, result = list(committed(run)), read_object(RunFolder(run).result)
        if not uris:
            raise JobError(f"{run} has no checkpoint; name the run_dir of a trained run")
        strict = not fall_back or storage.exists(RunFolder(run).updates)
        if not result and strict:
            raise JobError(
                f"{run} is not finished. Resume it first, or to take its model as it stands, "
                f"name {uris[0]}"
            )
        if not result:
            log(f"{run} is not finished; using its newest checkpoint.")
            yield from uris
            return
        chosen = f"{run}/checkpoints/{result['checkpoint']}"
        if strict:
            open_checkpoint(chosen)  # names any damage
        yield chosen
        if not strict:
            yield from (uri for uri in uris if uri < chosen)

    used = first_good(candidates(), lambda checkpoint: [use(checkpoint)], log)
    assert used
    return used[0]


def load(
    checkpoint: Checkpoint, shards: Sequence[Shard], on_progress: Report = lambda: None
) -> Checkpoint:
    """Each worker reads its own shards, in place. If one finds damage, all raise."""

    def fill(report: Report) -> None:
        for shard in shards:
            stored = checkpoint.tensors.get(shard.name)
            if not stored or stored.shape != shard.shape:
                has = f"the shape {stored.shape}" if stored else "no such tensor"
                raise JobError(
                    f"the model's {shard.name} has the shape {shard.shape}, but {checkpoint.uri} "
                    f"has {has}"
                )
        checkpoint.fill(shards, report)

    together(fill, on_progress)
    return checkpoint

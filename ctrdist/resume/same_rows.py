"""Checks that a resumed run gets the same rows that it began with."""

from collections.abc import Iterator

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.stored import RunMetadata
from ctrdist.features.encoder import Encoder
from ctrdist.prepare.preparation import prepared_dir
from ctrdist.prepare.shards import Prepared, open_prepared
from ctrdist.stored.old_fingerprints import equal_but_for_rounding


def same_rows(now: RunMetadata, before: RunMetadata, prepared: Prepared, log: Logger) -> bool:
    """The files of `data.test` may differ. Where a fingerprint can't tell, the shards do."""
    if now.data == before.data:
        return True
    if now.training_data and before.training_data:
        return now.training_data == before.training_data
    logarithms = set(Encoder(now.job, {}).logarithms)
    if not logarithms or now.encoder != before.encoder or now.epoch_steps != before.epoch_steps:
        return False
    for former in _prepared_for(now, before):
        if former.fingerprint == before.data:
            return list(former.splits) == list(prepared.splits) and equal_but_for_rounding(
                _shards(former), _shards(prepared), logarithms
            )
    log(
        "Warning: the rows that this run was prepared from are gone, and its checkpoint can't "
        "confirm these. They give the same encoder and as many steps, so the run goes on."
    )
    return True


def _prepared_for(*origins: RunMetadata) -> Iterator[Prepared]:
    for folder in dict.fromkeys(prepared_dir(origin.job) for origin in origins):
        for name in storage.children(folder):
            prepared = open_prepared(f"{folder}/{name}")
            if prepared:
                yield prepared


def _shards(prepared: Prepared) -> list[str]:
    return [uri for split in prepared.splits.values() for uri in split.shards]

"""What a run keeps for the next update, so that earlier runs and their rows may be deleted."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from ctrdist import storage
from ctrdist.config.features import fields_of
from ctrdist.config.job import Job
from ctrdist.errors import Damaged
from ctrdist.features.shares import Shares
from ctrdist.prepare import growth, held_out
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.row_sample import RowSample
from ctrdist.prepare.shards import Prepared
from ctrdist.stored.formats import PROFILE
from ctrdist.stored.run_folder import RunFolder


@dataclass(frozen=True)
class Handover:
    """A run's `profile.json`."""

    own: Profile
    """Of the run's own `data.train`."""
    chain: Profile
    """Of that of all runs up to this one."""
    shares: dict[str, Shares]
    """What new rows are expected to have."""
    held_out: dict[str, int]
    """The size of each file in the run's `held_out/`."""

    @property
    def trained(self) -> RowSample:
        return self.chain.sample.without(self.own.held_out)


def read_handover(run: str) -> Handover | None:
    """None if the run's rows have no profile."""
    if not (stored := PROFILE.read(RunFolder(run).profile)):
        return None
    own, chain = (Profile.from_stored(stored[key]) for key in ("own", "chain"))
    shares = {name: Shares(**values) for name, values in stored["shares"].items()}
    return Handover(own, chain, shares, stored["held_out"])


def held_out_files(run: str) -> list[storage.File]:
    handover, folder = read_handover(run), f"{run}/{held_out.FOLDER}"
    if not (handover and handover.held_out):
        return []
    there = {file.uri.rpartition("/")[2]: file for file in storage.find(folder)}
    for name, size in handover.held_out.items():
        if name not in there or there[name].size != size:
            raise Damaged(
                f"{folder}/{name}, with rows that are still to be trained on, is cut or gone"
            )
    return [there[name] for name in handover.held_out]


def keep(job: Job, prepared: Prepared, earlier: Handover | None) -> None:
    """Copies to the run folder what the next update needs, as prepared data may be deleted."""
    if rare := growth.load_rare(prepared.base):
        storage.copy(f"{prepared.base}/counts", job.folder.counts)
    if rare is not None:
        growth.save_rare(job.run_dir, rare)
    manifest = prepared.manifest()
    if "train" not in manifest["profiles"]:
        return
    folder, names = f"{job.run_dir}/{held_out.FOLDER}", manifest["held_out"]
    if names:
        storage.copy(f"{prepared.base}/{held_out.FOLDER}", folder, set(names))
    sizes = {file.uri.rpartition("/")[2]: file.size for file in storage.find(folder)}
    own = Profile.from_stored(manifest["profiles"]["train"])
    chain = Profile()
    for part in [earlier.chain, own] if earlier else [own]:
        chain.add(Profile(rows=part.rows, histograms=part.histograms, sample=part.sample))
    shares = _expected_shares(job, prepared, manifest)
    content = {
        "own": own.stored(),
        "chain": chain.stored(),
        "shares": {name: dataclasses.asdict(values) for name, values in shares.items()},
        "held_out": {name: sizes[name] for name in names},
    }
    PROFILE.write(job.folder.profile, content)


def _expected_shares(job: Job, prepared: Prepared, manifest: dict[str, Any]) -> dict[str, Shares]:
    """Without validation rows, the unseen share is a bound: it takes every id in the vocabulary
    to be so rare that new rows would have another in its place."""
    shares = {}
    for field in fields_of(job.features):
        if not (own := prepared.training_shares.get(field.name)) or field.feature.train_only:
            continue
        unseen = own.unseen
        if unseen is not None and "valid" in prepared.splits:
            unseen = prepared.shares[field.name].unseen
        elif unseen is not None:
            ids = max(manifest["tally"]["counts"].get(f"train/ids/{field.name}", 0), 1)
            values = prepared.fields[field.name]["values"]
            min_count = (field.target or field).feature.min_count
            unseen = min(unseen + min_count * values / ids, 1)
        shares[field.name] = Shares(own.rows, own.missing, unseen)
    return shares

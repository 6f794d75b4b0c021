"""What a run keeps for the next update, so that earlier runs and their rows may be deleted."""

from typing import cast

from ctrdist import storage
from ctrdist.config.features import Field, fields_of
from ctrdist.config.job import Job
from ctrdist.errors import Damaged
from ctrdist.features.keyed import KeyedFeature
from ctrdist.features.shares import Shares
from ctrdist.prepare import growth
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.manifest import PreparedManifest, StoredProfile
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.row_sample import RowSample
from ctrdist.prepare.shards import Prepared
from ctrdist.stored.formats import PROFILE
from ctrdist.stored.json_file import JsonFile
from ctrdist.stored.run_folder import RunFolder


class Handover(JsonFile):
    """A run's `profile.json`."""

    format = PROFILE

    own: StoredProfile
    """Of the run's own `data.train`."""
    chain: StoredProfile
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
    return Handover.read(RunFolder(run).profile)


def held_out_files(run: str) -> list[storage.File]:
    handover = read_handover(run)
    if not handover or not handover.held_out:
        return []
    folder = RunFolder(run).held_out
    files = _files_by_name(folder)
    for name, size in handover.held_out.items():
        if name not in files or files[name].size != size:
            raise Damaged(
                f"{folder}/{name}, with rows that are still to be trained on, is cut or gone"
            )
    return [files[name] for name in handover.held_out]


def keep(job: Job, prepared: Prepared, earlier: Handover | None) -> None:
    """Copies to the run what export and the next update need, as prepared data may be deleted."""
    base = PreparedFolder(prepared.base)
    storage.copy(base.side, job.folder.side)
    rare = growth.load_rare(base.uri)
    if rare:
        storage.copy(base.counts, job.folder.counts)
    if rare is not None:
        growth.save_rare(job.run_dir, rare)
    manifest = prepared.manifest()
    if "train" not in manifest.profiles:
        return
    if manifest.held_out:
        storage.copy(base.held_out, job.folder.held_out, set(manifest.held_out))
    copies = _files_by_name(job.folder.held_out)
    today = manifest.profiles["train"]
    chain = Profile()
    if earlier:
        chain.add(earlier.chain)
    chain.add(Profile(rows=today.rows, histograms=today.histograms, sample=today.sample))
    Handover(
        own=today,
        chain=chain,
        shares=_expected_shares(job, manifest),
        held_out={name: copies[name].size for name in manifest.held_out},
    ).write(job.folder.profile)


def _files_by_name(folder: str) -> dict[str, storage.File]:
    return {file.uri.rpartition("/")[2]: file for file in storage.find(folder)}


def _expected_shares(job: Job, manifest: PreparedManifest) -> dict[str, Shares]:
    training = manifest.shares_in("train")
    validation = manifest.shares_in("valid") if "valid" in manifest.splits else None
    expected = {}
    for field in fields_of(job.features):
        if field.name not in training or field.feature.train_only:
            continue
        shares = training[field.name]
        if shares.unseen is None:
            unseen = None
        elif validation:
            unseen = validation[field.name].unseen
        else:
            unseen = min(shares.unseen + _most_newly_unseen(field, manifest), 1)
        expected[field.name] = Shares(shares.rows, shares.missing, unseen)
    return expected


def _most_newly_unseen(field: Field, manifest: PreparedManifest) -> float:
    """A bound on the share of unseen ids that new rows have beyond the training rows'. It takes
    every id in the vocabulary to be so rare that new rows would have another in its place."""
    table_owner = field.target or field
    min_count = cast(KeyedFeature, table_owner.feature).min_count
    ids = manifest.tally.count("train", "ids", field.name)
    return min_count * manifest.fields[field.name]["values"] / max(ids, 1)

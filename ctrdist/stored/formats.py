"""Each stored format, with the chain of migrations that leads to its newest version.

A migration runs once, as a manifest is read. To change a format, append one to its chain.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ctrdist import storage
from ctrdist.errors import Damaged, JobError
from ctrdist.stored import old_jobs

Content = dict[str, Any]


@dataclass(frozen=True)
class Format:
    migrations: tuple[Callable[[Content], Content], ...] = ()
    """The first leads from version 1 to 2, and so on."""

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def check(self, version: object, owner: str) -> int:
        if not isinstance(version, int) or not 1 <= version <= self.version:
            raise JobError(
                f"{owner} has format version {version}, and this ctrdist reads up to "
                f"{self.version}; upgrade it"
            )
        return version

    def migrated(self, content: Content, version: int) -> Content:
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return content

    def read(self, uri: str) -> Content | None:
        """A JSON file in the newest version's shape, or None if there is no such file."""
        content = read_object(uri)
        if content is None:
            return None
        return self.migrated(content, self.check(content.get("version"), uri))

    def write(self, uri: str, content: Content) -> None:
        storage.write_json(uri, {"version": self.version, **content})


def read_object(uri: str) -> Content | None:
    """The JSON object in a file that ctrdist wrote, or None if there is no such file."""
    try:
        content = json.loads(storage.read(uri))
    except FileNotFoundError:
        return None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise Damaged(f"{uri} is damaged: it is cut or altered")
    return content


def _prepared_2(manifest: Content) -> Content:
    """Version 1 has each field's shares, but not the counts behind them."""
    counts = {}
    for split, facts in manifest["splits"].items():
        for name, field in manifest["fields"].items():
            counts[f"{split}/missing/{name}"] = field.get("missing", 0) * facts["rows"]
            counts[f"{split}/unseen/{name}"] = field.get("unseen", 0) * facts["rows"]
            counts[f"{split}/ids/{name}"] = facts["rows"]
    added = {"base": None, "training_fingerprint": None, "rows_read": None}
    return added | {"tally": {"counts": counts, "sketches": {}}} | manifest


def _prepared_3(manifest: Content) -> Content:
    splits = {
        name: {"label_means": [split["label_mean"]]} | split
        for name, split in manifest["splits"].items()
    }
    return {"tasks": {}, "absent": {}} | manifest | {"splits": splits}


def _prepared_4(manifest: Content) -> Content:
    splits = {
        name: {"label_deviations": [1] * len(split["label_means"])} | split
        for name, split in manifest["splits"].items()
    }
    return {"held_out": [], "profiles": {}} | manifest | {"splits": splits}


def _checkpoint_2(manifest: Content) -> Content:
    """Version 2 adds only what a manifest may leave out."""
    return manifest


def _checkpoint_3(manifest: Content) -> Content:
    origin = manifest["origin"]
    progress = dict(manifest["progress"])
    job = {"job": old_jobs.migrated(origin["job"]), "defaulted": old_jobs.defaulted(origin["job"])}
    progress["plateau_lr_scale"] = progress.pop("rate_cut")
    origin = {"training_data": None, "shares": {}} | origin | job
    return manifest | {"origin": origin, "progress": progress}


def _checkpoint_4(manifest: Content) -> Content:
    origin = manifest["origin"]
    lacking = old_jobs.lacking_in_version_3(origin["job"])
    job = old_jobs.with_nulls(origin["job"], lacking)
    defaulted = [*origin["defaulted"], *(".".join(path) for path in lacking)]
    return manifest | {"origin": origin | {"job": job, "defaulted": defaulted}}


def _checkpoint_5(manifest: Content) -> Content:
    origin = manifest["origin"]
    job = dict(origin["job"])
    job["tables"] = job["tables"] | {"shrink": 0}
    job["validation"] = job["validation"] | {"tasks": "first"}
    job["legacy"] = [*job["legacy"], "short_batches"]
    defaulted = [*origin["defaulted"], "tables.shrink", "validation.tasks"]
    return manifest | {"origin": origin | {"job": job, "defaulted": defaulted}}


def _checkpoint_6(manifest: Content) -> Content:
    origin = manifest["origin"]
    lacking = [*_keys_of_logs(origin["job"]), ("data", "split", "last_of")]
    job = old_jobs.with_nulls(origin["job"], lacking)
    job["train"]["loss"] = "pointwise"
    defaulted = [*origin["defaulted"], "train.loss", *(".".join(path) for path in lacking)]
    return manifest | {"origin": origin | {"job": job, "defaulted": defaulted}}


def _keys_of_logs(job: Content) -> list[old_jobs.KeyPath]:
    """Those of side tables, built histories, groups and retrieval. In each, null means none."""
    sequences = [name for name, feature in job["features"].items() if feature["kind"] == "sequence"]
    return [
        ("retrieval",),
        *(("data", key) for key in ("join", "time", "group")),
        *(("features", name, "built") for name in sequences),
    ]


def _bundle_2(manifest: Content) -> Content:
    return {"shares": {}, "calibration": None} | manifest


def _bundle_3(manifest: Content) -> Content:
    return manifest | {"job": old_jobs.migrated(manifest["job"])}


def _bundle_4(manifest: Content) -> Content:
    job = manifest["job"]
    return manifest | {"job": old_jobs.with_nulls(job, old_jobs.lacking_in_version_3(job))}


def _bundle_5(manifest: Content) -> Content:
    job = old_jobs.with_nulls(manifest["job"], _keys_of_logs(manifest["job"]))
    return manifest | {"job": job, "side": [], "baseline": None}


def _delta_2(manifest: Content) -> Content:
    return manifest | {"bundle": _bundle_3(manifest["bundle"])}


def _delta_3(manifest: Content) -> Content:
    return manifest | {"bundle": _bundle_4(manifest["bundle"])}


def _delta_4(manifest: Content) -> Content:
    return manifest | {"bundle": _bundle_5(manifest["bundle"])}


def _chain_2(chain: Content) -> Content:
    """Version 2 adds only what a record may leave out."""
    return chain


PREPARED = Format((_prepared_2, _prepared_3, _prepared_4))
CHECKPOINT = Format((_checkpoint_2, _checkpoint_3, _checkpoint_4, _checkpoint_5, _checkpoint_6))
BUNDLE = Format((_bundle_2, _bundle_3, _bundle_4, _bundle_5))
DELTA = Format((_delta_2, _delta_3, _delta_4))
CHAIN = Format((_chain_2,))
COUNTS = Format()
PROFILE = Format()
INPUTS = Format()
SIDE = Format()
BASELINE = Format()

"""Turns raw files into an encoder and shards, in a folder named by a hash of files and settings.

The rows of `data.test` get a folder of their own, so new test files don't re-encode the other rows.
"""

import dataclasses
import functools
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.config.keys import description
from ctrdist.config.section import Affects
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import CARRIED, TRAINING_SOURCES, wanted_columns
from ctrdist.features.vocabulary import GENERATIONS, VOCABULARY_PARTS
from ctrdist.formats.files import PIECE_BYTES, find_files
from ctrdist.prepare import shards
from ctrdist.prepare.encoding import bad_rows_file, encode_piece
from ctrdist.prepare.engine import Engine, in_process
from ctrdist.prepare.fitting import fit_encoder
from ctrdist.prepare.growth import Earlier
from ctrdist.prepare.labels import label_moments
from ctrdist.prepare.passes import Files, Receipt, run_pass, source_of
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.row_sample import SAMPLE_SIZE
from ctrdist.prepare.tally import Tally
from ctrdist.stored import old_fingerprints
from ctrdist.stored.fingerprints import array_digests, fingerprint
from ctrdist.stored.formats import PREPARED
from ctrdist.suggest.reading import check_columns

Manifest = dict[str, Any]


def prepared_dir(job: Job) -> str:
    return job.data.prepared_dir or job.folder.prepared


class Preparation:
    def __init__(
        self,
        job: Job,
        encoder: Encoder | None = None,
        listed: Files | None = None,
        earlier: Earlier | None = None,
    ) -> None:
        """Lists the raw files of each split that `listed` lacks. If `encoder` is given, as in a
        warm start, none is fitted. An update fits one that goes on from `earlier`."""
        self.job, self.given, self.earlier = job.without_head(), encoder, earlier
        named = {name: getattr(job.data, name) for name in job.data.splits}
        self.files = {
            name: (listed or {}).get(name) or find_files(patterns)
            for name, patterns in named.items()
            if patterns
        }
        if earlier and earlier.held_out:
            self.files[CARRIED] = earlier.held_out
        self._base_files = {name: files for name, files in self.files.items() if name != "test"}
        old = "fingerprints" in job.legacy
        self._versions = old_fingerprints.NAMINGS if old else (PREPARED.version,)
        self.uri = self._folder(self._versions[-1], self.files)
        self._base = self._folder(self._versions[-1], self._base_files)

    def existing(self) -> shards.Prepared | None:
        """The data that an earlier call prepared, or None."""
        folders = (self._folder(version, self.files) for version in self._versions)
        prepared = next(filter(None, map(shards.open_prepared, folders)), None)
        if prepared:
            self._check_bad_share(prepared.uri, prepared.bad_rows, prepared.rows_read)
        return prepared

    def bytes_left(self) -> int:
        """The size of the raw files that are not prepared yet."""
        done = self._base_files if shards.read_manifest(self._base) else ()
        return sum(f.size for name, files in self.files.items() if name not in done for f in files)

    def run(self, engine: Engine = in_process) -> shards.Prepared:
        while not (prepared := self.existing()):
            if base := shards.read_manifest(self._base):
                self._check_columns({"test": self.files["test"]})
                self._encode(self.uri, {"test": self.files["test"]}, base, engine)
            else:
                self._check_columns(self.files)
                self._fit(engine)
                self._encode(self._base, self._base_files, {}, engine)
        return prepared

    def _folder(self, version: int, files: Files) -> str:
        """Where that version of the format keeps these files' rows."""
        sources: list[Any] = [self.given and self.given.fingerprint]
        if self.earlier:
            sources += [self.earlier.encoder.fingerprint, self.earlier.rare]
        if version in old_fingerprints.NAMINGS:
            name = old_fingerprints.folder_name(version, self.job.model_dump(), files, sources)
        else:
            keys = description(self.job, Affects.ENCODING | Affects.VOCABULARY | Affects.ROWS)
            listed = {split: list(map(dataclasses.astuple, own)) for split, own in files.items()}
            described = {"keys": keys, "tasks": list(self.job.tasks), "files": listed}
            name = fingerprint("prepared", version, described | {"sources": sources})[:16]
        return f"{prepared_dir(self.job)}/{name}"

    def _check_columns(self, files: Files) -> None:
        for source, found in files.items():
            if source != CARRIED:  # which lacks the columns of added features
                check_columns(found, self.job.data, wanted_columns(Encoder(self.job, {}), source))

    def _fit(self, engine: Engine) -> None:
        if storage.exists(f"{self._base}/encoder.safetensors"):
            return
        if self.given:
            return shards.save_fitted(self._base, self.given.fitted)
        files = {name: self.files[name] for name in TRAINING_SOURCES if name in self.files}
        fitted = fit_encoder(self.job, self._base, files, engine, self.earlier)
        if fitted is None:
            raise self._no_rows("train")
        shards.save_fitted(self._base, fitted)

    def _as_before(self, encoder: Encoder) -> Encoder | None:
        """The earlier run's encoder, extended to any added features."""
        if not self.earlier:
            return None
        changed = (*VOCABULARY_PARTS, GENERATIONS)
        rest = {k: x for k, x in encoder.fitted.items() if not k.startswith(changed)}
        return Encoder(self.job, rest | self.earlier.encoder.fitted)

    def _encode(self, uri: str, files: Files, base: Manifest, engine: Engine) -> None:
        """Writes these files' shards, and a manifest that adds them to those of `base`."""
        encoder, tally, receipts = Encoder(self.job, shards.load_fitted(self._base)), Tally(), []
        sizes = {source: _sample_size(own) for source, own in files.items()}
        work = functools.partial(encode_piece, encoder, self._as_before(encoder), uri, sizes)
        profiles = {source: Profile() for source in files}
        for receipt in run_pass("encoding", self.job, uri, files, work, engine):
            tally.add(receipt.pop("tally"))
            profiles[source_of(receipt["name"])].add(Profile.from_stored(receipt.pop("profile")))
            receipts.append(receipt)
        receipts.sort(key=lambda receipt: receipt["name"])
        self._check_negatives(receipts)
        bad = base.get("bad_rows", 0) + sum(receipt["bad"] for receipt in receipts)
        rows = base.get("rows_read", 0) + sum(receipt["rows"] for receipt in receipts)
        if bad:
            self._list_bad_rows(uri, receipts, base)
        splits = {name: split | {"in_base": True} for name, split in base.get("splits", {}).items()}
        for name in self._split_names():
            if name not in splits and (name in files or name not in self.files):
                written = [s for r in receipts for s in r["shards"] if s["split"] == name]
                if not any(shard["weight"] for shard in written):
                    self._check_bad_share(uri, bad, rows)
                    raise self._no_weight(name) if written else self._no_rows(name)
                splits[name] = self._split(name, written)
        if base:
            tally.add(base["tally"])
        manifest = {
            "base": self._base.rpartition("/")[2] if base else None,
            "fingerprint": _fingerprint(encoder, splits),
            "training_fingerprint": base.get("fingerprint") or _fingerprint(encoder, splits),
            "task": self.job.all_tasks[0].kind,
            "tasks": {name: task.kind for name, task in self.job.tasks.items()},
            "splits": splits,
            "fields": tally.fields(encoder, {name: s["rows"] for name, s in splits.items()}),
            "tally": tally.stored(),
            "profiles": base.get("profiles", {})
            | {source: own.stored() for source, own in profiles.items() if source != CARRIED},
            "held_out": base.get("held_out") or [n for r in receipts for n in r["held_out"]],
            "bad_rows": bad,
            "rows_read": rows,
            "absent": dict(ChainMap(*(part.get("absent", {}) for part in (base, *receipts)))),
        }
        PREPARED.write(f"{uri}/prepared.json", manifest)
        storage.remove(f"{uri}/work")

    def _split_names(self) -> list[str]:
        names = self.job.data.splits
        if self.earlier:
            names += shards.AS_BEFORE if "valid" in names else [shards.BEFORE]
        return names

    def _split(self, name: str, written: list[Receipt]) -> dict[str, Any]:
        means, deviations = label_moments(self.job, name, [s["labels"] for s in written])
        return {
            "shards": {s["name"]: s["rows"] for s in written},
            "checks": [s["check"] for s in written],
            "rows": sum(s["rows"] for s in written),
            "label_mean": means[0],
            "label_means": means,
            "label_deviations": deviations,
        }

    def _no_rows(self, split: str) -> JobError:
        source = self.files.get(split, self.files["train"])[0].uri
        if split == shards.BEFORE:
            return JobError(f"{source} has no rows")
        cause = "" if split in self.files else ", as data.split has it,"
        return JobError(f"{source} has{cause} no rows for the {split} split")

    def _no_weight(self, split: str) -> JobError:
        return JobError(
            f"data.weight: the column {self.job.data.weight!r} is 0 in every {split} row"
        )

    def _check_negatives(self, receipts: list[Receipt]) -> None:
        used = {(source_of(r["name"]), *pair) for r in receipts for pair in r["negatives"]}
        for objective in self.job.all_tasks:
            label, key = objective.label, objective.key
            if any({(source, label, 0), (source, label, -1)} <= used for source in self.files):
                raise JobError(
                    f"the column {label!r} holds both 0 and -1; say which labels mean what in "
                    f"{key}.positive and {key}.negative"
                )

    def _list_bad_rows(self, uri: str, receipts: list[Receipt], base: Manifest) -> None:
        lists = [bad_rows_file(uri, receipt["name"]) for receipt in receipts if receipt["bad"]]
        lists += [f"{self._base}/bad_rows.jsonl"] if base.get("bad_rows") else []
        with storage.writing(f"{uri}/bad_rows.jsonl") as file:
            for name in lists:
                file.write(storage.read(name))

    def _check_bad_share(self, uri: str, bad: int, rows: int | None) -> None:
        if rows and bad > self.job.data.max_bad_share * rows:
            raise JobError(
                f"{bad:,} of {rows:,} rows are bad, which is more than data.max_bad_share allows; "
                f"see {uri}/bad_rows.jsonl"
            )


def _sample_size(files: Sequence[storage.File]) -> int:
    """Each piece needs to keep only its part of the whole sample."""
    pieces = 1 + sum(file.size for file in files) // PIECE_BYTES
    return max(SAMPLE_SIZE // pieces, 64)


def _fingerprint(encoder: Encoder, splits: Mapping[str, Any]) -> str:
    """Of the encoded rows alone, so that a run recognises them whatever keys a job gains."""
    checks = [
        (name, rows, check)
        for name, split in sorted(splits.items())
        for rows, check in zip(split["shards"].values(), split["checks"], strict=True)
    ]
    if "fingerprints" in encoder.job.legacy:
        return old_fingerprints.of_rows(encoder.fingerprint, checks)
    return fingerprint("rows", 1, {"fitted": array_digests(encoder.fitted), "shards": checks})

"""Turns raw files into an encoder and shards, in a folder named by a hash of files and settings.

The rows of `data.test` get a folder of their own, so new test files don't re-encode the other rows.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.config.keys import description
from ctrdist.config.section import Affects
from ctrdist.errors import JobError
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import CARRIED, TRAINING_SOURCES, is_joined, wanted_columns
from ctrdist.features.vocabulary import GENERATIONS, VOCABULARY_PARTS
from ctrdist.formats.files import PIECE_BYTES, find_files
from ctrdist.prepare import shards
from ctrdist.prepare.catalogue import write_catalogue
from ctrdist.prepare.encoded import JoiningTotals, PassTotals, WrittenShard
from ctrdist.prepare.encoding import encode_piece
from ctrdist.prepare.engine import Engine, in_process
from ctrdist.prepare.fitting import fit_encoder
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.growth import Earlier
from ctrdist.prepare.joining.parts import Shuffle, shuffle_here
from ctrdist.prepare.joining.plan import plan_of, side_key
from ctrdist.prepare.joining.run import Joining
from ctrdist.prepare.labels import label_moments
from ctrdist.prepare.manifest import FieldSummary, PreparedManifest, SplitEntry, StoredTally
from ctrdist.prepare.passes import Files, PieceGroup, raw_groups, run_pass
from ctrdist.prepare.row_sample import SAMPLE_SIZE
from ctrdist.stored import old_fingerprints
from ctrdist.stored.fingerprints import array_digests, fingerprint
from ctrdist.stored.formats import PREPARED
from ctrdist.suggest.reading import check_columns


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
        self.job = job.without_head()
        self.given = encoder
        self.earlier = earlier
        self.files: dict[str, Sequence[storage.File]] = {}
        for split in job.data.splits:
            patterns = getattr(job.data, split)
            if patterns:  # otherwise `data.split` takes its rows from the training files
                self.files[split] = (listed or {}).get(split) or find_files(patterns)
        if earlier and earlier.held_out:
            self.files[CARRIED] = earlier.held_out
        self.side_files = {
            side_key(key): (listed or {}).get(side_key(key)) or find_files(patterns)
            for key, patterns in (job.data.join or {}).items()
        }
        self._base_files = {name: files for name, files in self.files.items() if name != "test"}
        if is_joined(job):  # the test rows' events may be in other rows' histories
            self._base_files = self.files
        is_old_run = "fingerprints" in job.legacy
        self._versions = old_fingerprints.NAMINGS if is_old_run else (PREPARED.version,)
        self.uri = self._folder(self._versions[-1], self.files)
        self._base = self._folder(self._versions[-1], self._base_files)

    def existing(self) -> shards.Prepared | None:
        """The data that an earlier call prepared, or None."""
        for version in self._versions:
            prepared = shards.open_prepared(self._folder(version, self.files))
            if prepared:
                self._check_bad_share(prepared.uri, prepared.bad_rows, prepared.rows_read)
                return prepared
        return None

    def bytes_left(self) -> int:
        """The size of the raw files that are not prepared yet."""
        sources = set(self.files)
        if shards.read_manifest(self._base):
            sources -= set(self._base_files)
        listed = [*(self.files[source] for source in sources), *self.side_files.values()]
        return sum(file.size for files in listed for file in files)

    @property
    def inputs(self) -> Files:
        """The files of the log and of the side tables, by their key in `data`."""
        return {**self.files, **self.side_files}

    def run(self, engine: Engine = in_process, shuffle: Shuffle = shuffle_here) -> shards.Prepared:
        """Writes the base folder, and then that of the test rows, where they are not there yet."""
        while True:
            prepared = self.existing()
            if prepared:
                return prepared
            base = shards.read_manifest(self._base)
            if base:
                test_files = {"test": self.files["test"]}
                self._check_columns(test_files)
                self._encode(self.uri, raw_groups(self.job, test_files), engine, base=base)
            elif is_joined(self.job):
                plan = plan_of(self.job, self.files, self.side_files)
                joining = Joining(plan, PreparedFolder(self.uri), engine, shuffle)
                groups, totals = joining.run(self.files, self.earlier)
                self._fit(groups, engine)
                self._encode(self.uri, groups, engine, joining=totals)
            else:
                self._check_columns(self.files)
                groups = raw_groups(self.job, self._base_files)
                self._fit(groups, engine)
                self._encode(self._base, groups, engine)

    def _folder(self, version: int, files: Files) -> str:
        """Where that version of the format keeps these files' rows."""
        sources: list[Any] = [self.given.fingerprint if self.given else None]
        if self.earlier:
            sources += [self.earlier.encoder.fingerprint, self.earlier.rare]
            sources += [spec.checksums for spec in self.earlier.side_specs]
        if version in old_fingerprints.NAMINGS:
            name = old_fingerprints.folder_name(version, self.job.model_dump(), files, sources)
        else:
            files = {**files, **self.side_files}
            described: dict[str, Any] = {
                "keys": description(self.job, Affects.ENCODING | Affects.VOCABULARY | Affects.ROWS),
                "tasks": list(self.job.tasks),
                "files": {split: list(map(dataclasses.astuple, files[split])) for split in files},
                "sources": sources,
            }
            if self.job.predicts_next_items:
                described["windows"] = True
            name = fingerprint("prepared", version, described)[:16]
        return f"{prepared_dir(self.job)}/{name}"

    def _check_columns(self, files: Files) -> None:
        for source, source_files in files.items():
            if source != CARRIED:  # carried rows lack the columns of added features
                columns = wanted_columns(Encoder(self.job, {}), source)
                check_columns(source_files, self.job.data, columns)

    def _fit(self, groups: Sequence[PieceGroup], engine: Engine) -> None:
        if storage.exists(PreparedFolder(self._base).encoder):
            return
        if self.given:
            shards.save_fitted(self._base, self.given.fitted)
            return
        training = [group for group in groups if group.source in TRAINING_SOURCES]
        fitted = fit_encoder(self.job, self._base, training, engine, self.earlier)
        if fitted is None:
            raise self._no_rows("train")
        shards.save_fitted(self._base, fitted)

    def _as_before(self, encoder: Encoder) -> Encoder | None:
        """The earlier run's encoder, extended to any added features."""
        if not self.earlier:
            return None
        changing = (*VOCABULARY_PARTS, GENERATIONS)
        fixed = {name: x for name, x in encoder.fitted.items() if not name.startswith(changing)}
        return Encoder(self.job, fixed | self.earlier.encoder.fitted)

    def _encode(
        self,
        uri: str,
        groups: Sequence[PieceGroup],
        engine: Engine,
        base: PreparedManifest | None = None,
        joining: JoiningTotals | None = None,
    ) -> None:
        """Writes these pieces' shards, and a manifest that adds them to those of `base`."""
        files = {"test": self.files["test"]} if base else self._base_files
        folder = PreparedFolder(uri)
        encoder = Encoder(self.job, shards.load_fitted(self._base))
        sample_sizes = {source: _sample_size(groups, source) for source in files}
        earlier_encoder = self._as_before(encoder)
        work = functools.partial(encode_piece, encoder, earlier_encoder, folder, sample_sizes)
        rows = PassTotals(files, run_pass("encoding", uri, groups, work, engine))
        self._check_negatives(rows)
        if self.job.retrieval:
            write_catalogue(folder, encoder)
            if earlier_encoder:
                write_catalogue(folder, earlier_encoder, as_before=True)
        if joining:
            rows.add_joining(joining)
        if base:
            rows.add_base(base)
        if rows.bad_rows:
            self._list_bad_rows(folder, rows, base)
        splits = self._splits(uri, files, rows, base)
        fields = rows.tally.fields(encoder, {name: split.rows for name, split in splits.items()})
        rows_fingerprint = _fingerprint(encoder, splits)
        PreparedManifest(
            base=PreparedFolder(self._base).name if base else None,
            fingerprint=rows_fingerprint,
            training_fingerprint=base.fingerprint if base else rows_fingerprint,
            task=self.job.all_tasks[0].kind,
            tasks={name: task.kind for name, task in self.job.tasks.items()},
            splits=splits,
            fields=cast(dict[str, FieldSummary], fields),
            tally=StoredTally(**rows.tally.stored()),
            profiles=rows.profiles,
            held_out=rows.held_out,
            bad_rows=rows.bad_rows,
            rows_read=rows.rows_read,
            absent=rows.absent,
            unmatched=rows.unmatched,
        ).write(folder.manifest)
        storage.remove(folder.work)

    def _splits(
        self, uri: str, files: Files, rows: PassTotals, base: PreparedManifest | None
    ) -> dict[str, SplitEntry]:
        """Refuses a split that has no rows, or none with any weight."""
        splits = {}
        if base:
            for name, entry in base.splits.items():
                splits[name] = entry.model_copy(update={"in_base": True})
        for name in self._split_names():
            comes_later = name in self.files and name not in files
            if name in splits or comes_later:
                continue
            written = rows.shards_of(name)
            if not any(shard.weight for shard in written):
                self._check_bad_share(uri, rows.bad_rows, rows.rows_read)
                if written:
                    raise self._no_weight(name)
                raise self._no_rows(name)
            splits[name] = self._split(name, written)
        return splits

    def _split_names(self) -> list[str]:
        names = list(self.job.data.splits)
        if self.earlier:
            names.append(shards.BEFORE)
            if "valid" in names:
                names.append(shards.BEFORE_VALID)
        return names

    def _split(self, name: str, written: Sequence[WrittenShard]) -> SplitEntry:
        moments = label_moments(self.job, name, [shard.labels for shard in written])
        return SplitEntry(
            shards={shard.name: shard.groups or shard.rows for shard in written},
            checks=[shard.check for shard in written],
            rows=sum(shard.rows for shard in written),
            label_mean=moments.means[0],
            label_means=moments.means,
            label_deviations=moments.deviations,
        )

    def _no_rows(self, split: str) -> JobError:
        source = self.files.get(split, self.files["train"])[0].uri
        if split == shards.BEFORE:
            return JobError(f"{source} has no rows")
        if self.job.data.split.last_of:
            return JobError(
                f"data.split: `last_of` leaves {source} no rows for the {split} split; it counts "
                "each key's events, or with data.group its groups"
            )
        cause = "" if split in self.files else ", as data.split has it,"
        return JobError(f"{source} has{cause} no rows for the {split} split")

    def _no_weight(self, split: str) -> JobError:
        return JobError(
            f"data.weight: the column {self.job.data.weight!r} is 0 in every {split} row"
        )

    def _check_negatives(self, rows: PassTotals) -> None:
        for task in self.job.all_tasks:
            if any(rows.negatives_in(source, task.label) >= {0, -1} for source in self.files):
                raise JobError(
                    f"the column {task.label!r} holds both 0 and -1; say which labels mean what in "
                    f"{task.key}.positive and {task.key}.negative"
                )

    def _list_bad_rows(
        self, folder: PreparedFolder, rows: PassTotals, base: PreparedManifest | None
    ) -> None:
        parts = [folder.bad_rows_of(name) for name in rows.bad_lists]
        if base and base.bad_rows:
            parts.append(PreparedFolder(self._base).bad_rows)
        with storage.writing(folder.bad_rows) as file:
            for part in parts:
                file.write(storage.read(part))

    def _check_bad_share(self, uri: str, bad: int, rows: int | None) -> None:
        if rows and bad > self.job.data.max_bad_share * rows:
            raise JobError(
                f"{bad:,} of {rows:,} rows are bad, which is more than data.max_bad_share allows; "
                f"see {PreparedFolder(uri).bad_rows}"
            )


def _sample_size(groups: Sequence[PieceGroup], source: str) -> int:
    """Each piece needs to keep only its part of the whole sample."""
    pieces = 1 + sum(group.size for group in groups if group.source == source) // PIECE_BYTES
    return max(SAMPLE_SIZE // pieces, 64)


def _fingerprint(encoder: Encoder, splits: Mapping[str, SplitEntry]) -> str:
    """Of the encoded rows alone, so that a run recognises them whatever keys a job gains."""
    checks = [
        (name, rows, check)
        for name, split in sorted(splits.items())
        for rows, check in zip(split.shards.values(), split.checks, strict=True)
    ]
    if "fingerprints" in encoder.job.legacy:
        return old_fingerprints.of_rows(encoder.fingerprint, checks)
    return fingerprint("rows", 1, {"fitted": array_digests(encoder.fitted), "shards": checks})

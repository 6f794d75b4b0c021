"""Raw files become an encoder and shards, in two passes over pieces that each leave a receipt.

A pass that is started again takes a piece with a receipt as done.
"""

import dataclasses
import functools
import hashlib
import json
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.data import counting, shards
from ctrdist.data.cells import Keys
from ctrdist.data.encoder import Encoder
from ctrdist.data.engine import Engine, in_process
from ctrdist.data.examples import Examples, read_examples, split_rows, wanted_columns
from ctrdist.data.files import PIECE_BYTES, Piece, Span, find_files, group_files, pieces
from ctrdist.data.summary import Tally
from ctrdist.errors import JobError

Receipt = dict[str, Any]
_ADVICE = " (data.max_bad_share lets a job set bad rows aside)"


class Preparation:
    def __init__(self, job: Job, encoder: Encoder | None = None) -> None:
        """Finds the files. Given an encoder, as a warm start is, it fits none."""
        self.job, self.given = job, encoder
        named = {name: getattr(job.data, name) for name in job.data.splits}
        self.files = {name: find_files(patterns) for name, patterns in named.items() if patterns}
        self.bytes = sum(file.size for files in self.files.values() for file in files)
        settings = [
            shards.VERSION,
            job.model_dump(
                include={"task", "data", "features"},
                exclude={"data": {"prepared_dir"}},
                exclude_defaults=True,
            ),
            self.files,
            encoder and encoder.fingerprint,
        ]
        key = hashlib.sha256(repr(settings).encode()).hexdigest()[:16]
        self.uri = f"{job.data.prepared_dir or job.run_dir + '/prepared'}/{key}"

    def run(self, engine: Engine = in_process) -> shards.Prepared:
        while not (prepared := shards.open_prepared(self.uri)):
            if not storage.exists(f"{self.uri}/encoder.safetensors"):
                shards.save_fitted(self.uri, self.given.fitted if self.given else self._fit(engine))
            self._encode(engine)
            storage.remove(f"{self.uri}/work")
        return prepared

    def _fit(self, engine: Engine) -> dict[str, np.ndarray]:
        fields = Encoder(self.job, {}).fields
        min_counts = {str(f.table): f.feature.min_count for f in fields if f.counted}
        sampled = [
            f for f in fields if isinstance(f.feature.buckets, int) or f.feature.scale == "standard"
        ]
        if not min_counts and not sampled:
            return {}
        stride = 1 + sum(file.size for file in self.files["train"]) // PIECE_BYTES
        work = functools.partial(_count, list(min_counts), [f.name for f in sampled], stride)
        receipts = list(self._pass("counting", ["train"], work, engine))
        if not receipts:
            raise self._no_rows("train")
        fitted = {}
        if min_counts:
            files = [counting.Counts(f"{self.uri}/{r['counts']}", r["entries"]) for r in receipts]
            found = counting.vocabularies(files, min_counts, f"{self.uri}/work/merging", engine)
            fitted = {f"vocabulary/{table}": keys for table, keys in found.items()}
        for field in sampled:
            sample = np.sort([x for r in receipts for x in r["samples"][field.name]] or [0.0])
            if isinstance(count := field.feature.buckets, int):
                bounds = sample[np.arange(1, count) * len(sample) // count]
                tied = bounds[1:][bounds[1:] == bounds[:-1]]  # these get a bucket to themselves
                fitted[f"bounds/{field.name}"] = np.union1d(bounds, np.nextafter(tied, np.inf))
            else:
                fitted[f"moments/{field.name}"] = np.array([sample.mean(), sample.std() or 1])
        return fitted

    def _encode(self, engine: Engine) -> None:
        data, tally, written, bad, negatives = self.job.data, Tally(), [], {}, set()
        for receipt in self._pass("encoding", list(self.files), _encode, engine):
            tally.add(receipt["tally"])
            written += receipt["shards"]
            negatives |= {(receipt["name"].partition("-")[0], n) for n in receipt["negatives"]}
            bad[receipt["name"]] = receipt["bad"], receipt["rows"]
        if len(negatives) > len(dict(negatives)):  # within the files of one split
            raise JobError(
                f"the column {data.label!r} holds both 0 and -1; say which labels mean what in "
                "data.positive and data.negative"
            )
        bad_rows = self._list_bad_rows(bad)
        written.sort(key=lambda shard: shard["name"])
        splits = {
            name: self._split(name, [s for s in written if s["split"] == name])
            for name in data.splits
        }
        encoder = Encoder(self.job, shards.load_fitted(self.uri))
        content = repr(
            [encoder.fingerprint, [(s["split"], s["rows"], s["check"]) for s in written]]
        )
        manifest = {
            "version": shards.VERSION,
            "fingerprint": hashlib.sha256(content.encode()).hexdigest(),
            "task": self.job.task,
            "splits": splits,
            "fields": tally.fields(
                encoder, {name: split["rows"] for name, split in splits.items()}
            ),
            "bad_rows": bad_rows,
        }
        storage.write_json(f"{self.uri}/prepared.json", manifest)

    def _split(self, name: str, written: list[Receipt]) -> dict[str, Any]:
        rows, weight, labels = (
            sum(s[key] for s in written) for key in ("rows", "weight", "labels")
        )
        if not weight:
            raise self._no_rows(name)
        if name == "train" and self.job.data.positive and not labels:
            raise JobError(
                f"data.positive: no training row has the label {self.job.data.positive[0]!r}"
            )
        return {
            "shards": {s["name"]: s["rows"] for s in written},
            "rows": rows,
            "label_mean": labels / weight,
        }

    def _no_rows(self, split: str) -> JobError:
        source = self.files.get(split, self.files["train"])[0].uri
        cause = "" if split in self.files else ", as data.split has it,"
        return JobError(f"{source} has{cause} no rows for the {split} split")

    def _list_bad_rows(self, by_piece: Mapping[str, tuple[int, int]]) -> int:
        bad, rows = (sum(counts[i] for counts in by_piece.values()) for i in (0, 1))
        if bad:
            with storage.writing(f"{self.uri}/bad_rows.jsonl") as file:
                for name in sorted(name for name, counts in by_piece.items() if counts[0]):
                    file.write(storage.read(f"{self.uri}/work/bad/{name}.jsonl"))
        if bad > self.job.data.max_bad_share * rows:
            raise JobError(
                f"{bad:,} of {rows:,} rows are bad, which is more than data.max_bad_share allows; "
                f"see {self.uri}/bad_rows.jsonl"
            )
        return bad

    def _pass(
        self,
        name: str,
        sources: list[str],
        work: Callable[[Job, str, Piece], Receipt],
        engine: Engine,
    ) -> Iterator[Receipt]:
        groups = [
            (f"{source}-{number:06}", spans)
            for source in sources
            for number, spans in enumerate(group_files(self.files[source]))
        ]
        expand = functools.partial(_pieces_left, self.job, f"{self.uri}/work/{name}")
        once = functools.partial(_once, work, self.job, self.uri, f"{self.uri}/work/{name}")
        total = sum(file.size for source in sources for file in self.files[source])
        with tqdm(desc=name, total=total, unit="B", unit_scale=True, delay=2, mininterval=1) as bar:
            for receipt in engine(groups, expand, once):
                bar.update(receipt["file_bytes"])
                yield receipt


def _pieces_left(job: Job, receipts: str, group: tuple[str, list[Span]]) -> Iterator[Piece]:
    wanted = wanted_columns(Encoder(job, {}), group[0].partition("-")[0])
    for piece in pieces(*group, job.data, wanted):
        done = storage.exists(f"{receipts}/{piece.name}.json")
        yield dataclasses.replace(piece, chunks=()) if done else piece


def _once(
    work: Callable[[Job, str, Piece], Receipt], job: Job, uri: str, receipts: str, piece: Piece
) -> Receipt:
    if not piece.chunks:
        return dict(storage.read_json(f"{receipts}/{piece.name}.json"))
    receipt = work(job, uri, piece) | {"name": piece.name, "file_bytes": piece.file_bytes}
    storage.write_json(f"{receipts}/{piece.name}.json", receipt)
    return receipt


def _examples(piece: Piece, encoder: Encoder) -> Iterator[tuple[Examples, dict[str, np.ndarray]]]:
    source = piece.name.partition("-")[0]
    for chunk in piece.chunks:
        examples = read_examples(chunk, encoder, wanted_columns(encoder, source))
        masks = split_rows(examples, encoder.job, source)
        if not encoder.job.data.max_bad_share:
            examples.raw.refuse_bad_rows(_ADVICE)
        yield examples, masks


def _count(
    tables: list[str], sampled: list[str], stride: int, job: Job, uri: str, piece: Piece
) -> Receipt:
    encoder = Encoder(job, {})
    keys: dict[str, list[np.ndarray]] = {table: [] for table in tables}
    samples: dict[str, list[float]] = {name: [] for name in sampled}
    for examples, masks in _examples(piece, encoder):
        for field in encoder.fields:
            held = examples.values.get(field.name)
            if isinstance(held, Keys) and field.counted:
                keys[str(field.table)].append(held.keys[held.of(masks["train"])])
            elif isinstance(held, np.ndarray) and field.name in samples:
                samples[field.name] += held[masks["train"] & ~np.isnan(held)][::stride].tolist()
    name = f"work/counts/{piece.name}.parquet"
    entries = keys and counting.write_counts(
        f"{uri}/{name}", [np.concatenate(k) for k in keys.values()]
    )
    return {"counts": name, "entries": entries, "samples": samples}


def _encode(job: Job, uri: str, piece: Piece) -> Receipt:
    encoder, tally = Encoder(job, shards.load_fitted(uri)), Tally()
    tables: dict[str, list[pa.Table]] = {}
    bad, negatives, good = [], set(), 0
    for examples, masks in _examples(piece, encoder):
        ids = encoder.ids(examples.values)
        table = encoder.table(examples.values, ids, len(examples.labels))
        table = table.append_column("label", [examples.labels])
        if examples.weights is not None:
            table = table.append_column("weight", [examples.weights])
        for split, chosen in masks.items():
            tables.setdefault(split, []).append(table if chosen.all() else table.filter(chosen))
            tally.add_rows(split, encoder, examples, ids, chosen)
        bad += sorted(examples.raw.bad, key=lambda row: row.line)
        negatives |= set(examples.negatives)
        good += int(examples.raw.good.sum())
    if bad:
        keys = ("file", "line", "column", "value", "problem")
        lines = (json.dumps({key: getattr(row, key) for key in keys}) + "\n" for row in bad)
        storage.write(f"{uri}/work/bad/{piece.name}.jsonl", "".join(lines).encode())
    written = [
        _write(uri, split, piece.name, table)
        for split, parts in tables.items()
        if len(table := pa.concat_tables(parts))
    ]
    counts = {"bad": len(bad), "rows": good + len(bad), "negatives": sorted(negatives)}
    return {"shards": written, "tally": tally.stored(), **counts}


def _write(uri: str, split: str, piece: str, table: pa.Table) -> Receipt:
    name = f"{split}/{piece.partition('-')[2]}.parquet"
    shards.write_shard(f"{uri}/{name}", table)
    labels = table["label"].to_numpy()
    weights = table["weight"].to_numpy() if "weight" in table.column_names else np.ones(len(table))
    sums = [
        sum(
            int(np.asarray(getattr(part, "values", part)).view(np.uint32).sum())
            for part in column.chunks
        )
        for column in table.columns
    ]
    return {
        "split": split,
        "name": name,
        "rows": len(table),
        "weight": float(weights.sum(dtype=float)),
        "labels": float((labels * weights).sum(dtype=float)),
        "check": zlib.crc32(labels.tobytes() + repr(sums).encode()),
    }

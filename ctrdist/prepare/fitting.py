"""The first pass, over the training rows: vocabularies, buckets, moments and vectors' lengths."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from ctrdist.config.features import Feature, Field
from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.features.cells import Keys
from ctrdist.features.encoder import Encoder
from ctrdist.features.vectors import Vectors
from ctrdist.features.vocabulary import GENERATIONS, VOCABULARY_PARTS, Vocabulary
from ctrdist.formats.files import PIECE_BYTES, Piece
from ctrdist.prepare import counting, growth
from ctrdist.prepare.engine import Engine
from ctrdist.prepare.growth import Earlier
from ctrdist.prepare.hiding import hiding_chances
from ctrdist.prepare.passes import Files, Receipt, examples_in, run_pass, source_of

_CHANGING = (*VOCABULARY_PARTS, GENERATIONS, "history/")


def fit_encoder(
    job: Job, uri: str, files: Files, engine: Engine, earlier: Earlier | None
) -> dict[str, np.ndarray] | None:
    """Returns an `Encoder`'s fitted state, or None if fitting is needed but there are no rows.

    An update changes the vocabularies, and fits the rest only for the features that it adds.
    """
    encoder = Encoder(job, earlier.encoder.fitted if earlier else {}, counting=True)
    update = earlier.next_update if earlier else 0
    fitted = {k: x for k, x in encoder.fitted.items() if not k.startswith(_CHANGING)}
    known = {name.partition("/")[2] for name in fitted}
    fields = [field for field in encoder.fields if field.name not in known]
    counted = {str(f.table): f.feature for f in encoder.fields if f.counted and not f.target}
    sampled = [
        f for f in fields if isinstance(f.feature.buckets, int) or f.feature.scale == "standard"
    ]
    unsized = [f for f in fields if f.feature.kind == "vector" and not f.feature.length]
    fitted |= {"history/update": np.array([update])} if earlier else {}
    if not (counted or sampled or unsized):
        return fitted
    stride = 1 + sum(file.size for own in files.values() for file in own) // PIECE_BYTES
    names = [field.name for field in sampled]
    work = functools.partial(_count, encoder, uri, list(counted), names, stride, update)
    if not (receipts := list(run_pass("counting", job, uri, files, work, engine))):
        return None
    if counted:
        fitted |= _vocabularies(job, counted, receipts, uri, engine, earlier)
    if earlier:
        fitted |= growth.generations(encoder, fitted)
    for field in sampled:
        # Adding 0 turns −0 into 0. Which of the two a sort puts first depends on the CPU.
        sample = np.sort([x for r in receipts for x in r["samples"][field.name]] or [0.0]) + 0.0
        if isinstance(count := field.feature.buckets, int):
            bounds = sample[np.arange(1, count) * len(sample) // count]
            tied = bounds[1:][bounds[1:] == bounds[:-1]]  # a repeated boundary gets its own bucket
            fitted[f"bounds/{field.name}"] = np.union1d(bounds, np.nextafter(tied, np.inf))
        else:
            fitted[f"moments/{field.name}"] = np.array([sample.mean(), sample.std() or 1])
    for field in unsized:
        fitted[f"length/{field.name}"] = np.array([_usual_length(field, receipts)])
    return fitted


def _vocabularies(
    job: Job,
    features: Mapping[str, Feature],
    receipts: Sequence[Receipt],
    uri: str,
    engine: Engine,
    earlier: Earlier | None,
) -> dict[str, np.ndarray]:
    counts = [counting.Counts(f"{uri}/{r['counts']}", r["entries"]) for r in receipts]
    if earlier:
        fitted, counted = growth.grown(earlier, features, counts, uri, engine)
    else:
        admissions = {table: counting.Admission(own.min_count) for table, own in features.items()}
        counted = counting.vocabularies(counts, admissions, uri, engine)
        fitted = {f"vocabulary/{table}": own for table, own in counted.keys.items()}
    if any(own.min_count > 1 for own in features.values()):
        growth.save_rare(uri, counted.rare)
    for table, feature in features.items():
        if feature.train_only or "untrained_unseen" in job.legacy:
            continue
        ids = sum(receipt["ids"][table] for receipt in receipts)
        known = len(Vocabulary.of(earlier.encoder.fitted, table).keys) if earlier else 0
        admitted = int(counted.counts[table].sum()) - known * feature.min_count
        unseen = max(ids - admitted, 0) if feature.min_count > 1 else 0
        is_single = counted.counts[table] == 1
        if earlier:  # a known key that the new rows lack has that count too
            is_single &= counted.seen[table] == earlier.next_update
        fitted |= hiding_chances(table, Vocabulary.of(fitted, table), is_single, ids, unseen)
    return fitted


def _usual_length(vector: Field, receipts: Sequence[Receipt]) -> int:
    rows = sum((Counter(dict(r["lengths"].get(vector.name, ()))) for r in receipts), Counter[int]())
    if not (lengths := rows.keys() - {0}):
        raise JobError(f"no training row has a vector in the column {vector.column!r}")
    return max(lengths, key=lambda length: (rows[length], length))


def _count(
    encoder: Encoder,
    uri: str,
    tables: list[str],
    sampled: list[str],
    stride: int,
    update: int,
    piece: Piece,
) -> Receipt:
    keys = {table: counting.KeyCounts() for table in tables}
    samples: dict[str, list[float]] = {name: [] for name in sampled}
    lengths: dict[str, Counter[int]] = defaultdict(Counter)
    for chunk in piece.chunks:
        numbers: dict[str, list[np.ndarray]] = {name: [] for name in sampled}
        for examples, masks in examples_in(chunk, source_of(piece.name), encoder):
            for field in encoder.fields:
                held = examples.values.get(field.name)
                if isinstance(held, Keys) and field.counted:
                    own = encoder.vocabulary_keys(field, held)
                    keys[str(field.table)].add(own[held.of(masks["train"])])
                elif isinstance(held, np.ndarray) and field.name in numbers:
                    numbers[field.name].append(held[masks["train"] & ~np.isnan(held)])
                elif isinstance(held, Vectors):
                    lengths[field.name].update(held.lengths[masks["train"]].tolist())
        for name, parts in numbers.items():
            samples[name] += np.concatenate(parts)[::stride].tolist()
    name = f"work/counts/{piece.name}.parquet"
    entries = keys and counting.write_counts(f"{uri}/{name}", keys.values(), update)
    listed = {vector: list(rows.items()) for vector, rows in lengths.items()}
    ids = {table: counts.total for table, counts in keys.items()}
    return {"counts": name, "entries": entries, "ids": ids, "samples": samples, "lengths": listed}

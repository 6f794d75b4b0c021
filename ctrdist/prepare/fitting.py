"""The first pass, over the training rows: the vocabularies, and what each kind learns besides."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ctrdist.config.job import Job
from ctrdist.features.encoder import Encoder
from ctrdist.features.field_encoder import Fitter
from ctrdist.features.keyed import KeyedFeature
from ctrdist.features.vocabulary import GENERATIONS, VOCABULARY_PARTS, Vocabulary
from ctrdist.formats.files import PIECE_BYTES, Piece
from ctrdist.prepare import counting, growth
from ctrdist.prepare.engine import Engine
from ctrdist.prepare.growth import Earlier
from ctrdist.prepare.hiding import hiding_chances
from ctrdist.prepare.passes import PieceGroup, Receipt, examples_in, run_pass, source_of

_CHANGING = (*VOCABULARY_PARTS, GENERATIONS, "history/")
"""The parts of the fitted state that each update makes anew."""


class _Plan(NamedTuple):
    """What is learned from each piece."""

    tables: list[str]
    """Those whose keys are counted."""
    fitters: dict[str, Fitter]
    """By field."""
    stride: int
    update: int


def fit_encoder(
    job: Job, uri: str, groups: Sequence[PieceGroup], engine: Engine, earlier: Earlier | None
) -> dict[str, np.ndarray] | None:
    """Returns an `Encoder`'s fitted state, or None if fitting is needed but there are no rows.

    An update changes the vocabularies, and fits the rest only for the features that it adds.
    """
    encoder = Encoder(job, earlier.encoder.fitted if earlier else {}, counting=True)
    update = earlier.next_update if earlier else 0
    fitted = {name: x for name, x in encoder.fitted.items() if not name.startswith(_CHANGING)}
    if earlier:
        fitted["history/update"] = np.array([update])
    counted = {
        str(field.table): cast(KeyedFeature, field.feature)
        for field in encoder.fields
        if field.counted and not field.target
    }
    offered = {name: field_encoder.fitter() for name, field_encoder in encoder.by_field.items()}
    fitters = {name: fitter for name, fitter in offered.items() if fitter}
    if not (counted or fitters):
        return fitted
    total_bytes = sum(group.size for group in groups)
    plan = _Plan(list(counted), fitters, stride=1 + total_bytes // PIECE_BYTES, update=update)
    work = functools.partial(_count, encoder, uri, plan)
    receipts = list(run_pass("counting", uri, groups, work, engine))
    if not receipts:
        return None
    if counted:
        fitted |= _vocabularies(job, counted, receipts, uri, engine, earlier)
    if earlier:
        fitted |= growth.generations(encoder, fitted)
    for name, fitter in fitters.items():
        fitted |= fitter.fitted([x for receipt in receipts for x in receipt["samples"][name]])
    return fitted


def _vocabularies(
    job: Job,
    features: Mapping[str, KeyedFeature],
    receipts: Sequence[Receipt],
    uri: str,
    engine: Engine,
    earlier: Earlier | None,
) -> dict[str, np.ndarray]:
    """`features` has each table's settings."""
    counts = [counting.Counts(f"{uri}/{r['counts']}", r["entries"]) for r in receipts]
    if earlier:
        fitted, counted = growth.grown(earlier, features, counts, uri, engine)
    else:
        admissions = {table: counting.Admission(f.min_count) for table, f in features.items()}
        counted = counting.vocabularies(counts, admissions, uri, engine)
        fitted = {f"vocabulary/{table}": keys for table, keys in counted.keys.items()}
    if any(feature.min_count > 1 for feature in features.values()):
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


def _count(encoder: Encoder, uri: str, plan: _Plan, piece: Piece) -> Receipt:
    counts = {table: counting.KeyCounts() for table in plan.tables}
    summaries: dict[str, list[Any]] = {name: [] for name in plan.fitters}
    counted_fields = [field for field in encoder.fields if field.counted]
    for chunk in piece.chunks:
        observed: dict[str, list[np.ndarray]] = {name: [] for name in plan.fitters}
        for examples, masks in examples_in(chunk, source_of(piece.name), encoder):
            for field in counted_fields:
                parsed = examples.values[field.name]
                keys = encoder.by_field[field.name].keys(parsed)
                counts[str(field.table)].add(keys[parsed.by_id(masks["train"])])
            for name, fitter in plan.fitters.items():
                observed[name].append(fitter.observed(examples.values[name], masks["train"]))
        for name, fitter in plan.fitters.items():
            summaries[name] += fitter.summary(np.concatenate(observed[name]), plan.stride)
    file = f"work/counts/{piece.name}.parquet"
    entries = counting.write_counts(f"{uri}/{file}", counts.values(), plan.update) if counts else 0
    ids = {table: table_counts.total for table, table_counts in counts.items()}
    return {"counts": file, "entries": entries, "ids": ids, "samples": summaries}

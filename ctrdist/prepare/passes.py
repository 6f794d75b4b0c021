"""A resumable pass over the raw files, piece by piece.

Each finished piece leaves a *receipt*: a JSON file with its result. A restarted pass skips the
pieces that have one.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ctrdist import storage
from ctrdist.base.console import progress_bar
from ctrdist.config.job import Job
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import wanted_columns
from ctrdist.formats.files import Chunk, Piece, Span, group_files
from ctrdist.formats.parse import parse
from ctrdist.prepare.draws import Draws, row_draws
from ctrdist.prepare.engine import Engine
from ctrdist.prepare.examples import Examples, read_examples
from ctrdist.prepare.splitting import split_rows
from ctrdist.suggest.reading import pieces

Receipt = dict[str, Any]
Files = Mapping[str, Sequence[storage.File]]
"""The raw files, by their source: the key of `data` that names them, or `CARRIED`."""
SLICE_BYTES = 2**19
"""How much of a bag's column is encoded at once. Each id takes about 90 bytes meanwhile."""
_LISTS = ("multi", "sequence", "vector")
_ADVICE = " (data.max_bad_share lets a job set bad rows aside)"


def run_pass(
    name: str, job: Job, uri: str, files: Files, work: Callable[[Piece], Receipt], engine: Engine
) -> Iterator[Receipt]:
    """Runs `work` on each piece. Yields the receipts, kept in `uri/work/name`, in any order."""
    groups = [
        (f"{source}-{number:06}", spans)
        for source, found in files.items()
        for number, spans in enumerate(group_files(found))
    ]
    expand = functools.partial(_pieces_left, job, f"{uri}/work/{name}")
    once = functools.partial(_work_unless_done, work, f"{uri}/work/{name}")
    total = sum(file.size for found in files.values() for file in found)
    with progress_bar(desc=name, total=total, unit="B", unit_scale=True, delay=2) as bar:
        for receipt in engine(groups, expand, once):
            bar.update(receipt["file_bytes"])
            yield receipt


def source_of(name: str) -> str:
    """The source of the piece or file group of this name. See `Files`."""
    return name.partition("-")[0]


def examples_in(
    chunk: Chunk, source: str, encoder: Encoder
) -> Iterator[tuple[Examples, dict[str, np.ndarray]]]:
    """A chunk's rows, and a mask for each split that they fall in. Long bags come in slices."""
    job = encoder.job
    raw = parse(chunk, wanted_columns(encoder, source), job.data.label)
    draws = row_draws(raw, job)
    bags = {field.column for field in encoder.fields if field.feature.kind in _LISTS}
    size = sum(raw.columns[column].nbytes for column in bags & raw.columns.keys())
    for rows, part in raw.slices(1 + size // (SLICE_BYTES * max(len(bags), 1))):
        examples = read_examples(part, encoder)
        masks = split_rows(examples, job, source, Draws(draws.split[rows], draws.sampling[rows]))
        if not job.data.max_bad_share:
            part.refuse_bad_rows(_ADVICE)
        yield examples, masks


def _pieces_left(job: Job, receipts: str, group: tuple[str, list[Span]]) -> Iterator[Piece]:
    """Yields a group's pieces, finished ones without chunks. If all are finished, reads no file."""
    name, spans = group
    done = [file for file in storage.children(f"{receipts}/{name}") if file.startswith(name)]
    if (
        done == [f"{name}-{number:06}" for number in range(len(done) or 1)]
        and (storage.read_json(_receipt_uri(receipts, done[-1]))["last"])
    ):
        yield from (Piece(piece, (), 0) for piece in done)
        return
    for piece in pieces(name, spans, job.data, wanted_columns(Encoder(job, {}), source_of(name))):
        yield dataclasses.replace(piece, chunks=()) if piece.name in done else piece


def _work_unless_done(work: Callable[[Piece], Receipt], receipts: str, piece: Piece) -> Receipt:
    if not piece.chunks:
        return dict(storage.read_json(_receipt_uri(receipts, piece.name)))
    receipt = work(piece) | {"name": piece.name, "file_bytes": piece.file_bytes, "last": piece.last}
    storage.write_json(_receipt_uri(receipts, piece.name), receipt)
    return receipt


def _receipt_uri(receipts: str, piece: str) -> str:
    return f"{receipts}/{piece.rpartition('-')[0]}/{piece}"

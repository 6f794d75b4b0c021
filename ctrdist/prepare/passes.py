"""A resumable pass over the raw files, piece by piece.

Each finished piece leaves a *receipt*: a JSON file with its result. A restarted pass skips the
pieces that have one.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from pydantic import BaseModel

from ctrdist import storage
from ctrdist.base.console import progress_bar
from ctrdist.config.data import Data
from ctrdist.config.job import Job
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import wanted_columns
from ctrdist.formats.files import Chunk, Piece, Span, group_files
from ctrdist.formats.parse import parse
from ctrdist.prepare.draws import Draws, row_draws
from ctrdist.prepare.engine import Engine
from ctrdist.prepare.examples import Examples, read_examples
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.splitting import split_rows
from ctrdist.suggest.reading import pieces

Receipt = dict[str, Any]
"""JSON. Each pass has its own keys, to which `run_pass` adds those of `FinishedPiece`."""
Files = Mapping[str, Sequence[storage.File]]
"""The raw files, by their source: the key of `data` that names them, or `CARRIED`."""
SLICE_BYTES = 2**19
"""How much of a bag's column is encoded at once. Each id takes about 90 bytes meanwhile."""
BAD_ROW_ADVICE = " (data.max_bad_share lets a job set bad rows aside)"


class PieceName(NamedTuple):
    """As text, it is `SOURCE-GROUP-NUMBER`, such as `train-000001-000002`."""

    source: str
    """See `Files`."""
    group: int
    """The number of its group of files, within the source."""
    number: int
    """Its place within the group."""

    @classmethod
    def parse(cls, text: str) -> Self:
        source, group, number = text.split("-")
        return cls(source, int(group), int(number))

    @property
    def place(self) -> str:
        """The text without the source."""
        return f"{self.group:06}-{self.number:06}"

    def __str__(self) -> str:
        return f"{self.source}-{self.place}"


class FinishedPiece(BaseModel):
    """What every receipt says of its piece."""

    name: str
    file_bytes: int
    last: bool
    """Whether it is the last piece of its group."""


class PieceGroup(Protocol):
    """Consecutive pieces, which one task reads from start to end."""

    @property
    def source(self) -> str: ...

    @property
    def number(self) -> int: ...

    @property
    def size(self) -> int:
        """In bytes."""

    def pieces(self, name: str) -> Iterator[Piece]: ...


class FileGroup(NamedTuple):
    """A `PieceGroup` of consecutive files, or of a part of a large one."""

    source: str
    number: int
    spans: list[Span]
    data: Data
    columns: list[str]

    @property
    def size(self) -> int:
        return sum(span.file.size for span in self.spans if span.part == 0)

    def pieces(self, name: str) -> Iterator[Piece]:
        return pieces(name, self.spans, self.data, self.columns)


def file_groups(
    source: str, files: Sequence[storage.File], data: Data, columns: list[str]
) -> list[PieceGroup]:
    numbered = enumerate(group_files(files))
    return [FileGroup(source, number, spans, data, columns) for number, spans in numbered]


def raw_groups(job: Job, files: Files) -> list[PieceGroup]:
    encoder = Encoder(job, {})
    return [
        group
        for source in files
        for group in file_groups(source, files[source], job.data, wanted_columns(encoder, source))
    ]


def run_pass(
    name: str,
    uri: str,
    groups: Sequence[PieceGroup],
    work: Callable[[Piece], Receipt],
    engine: Engine,
) -> Iterator[Receipt]:
    """Runs `work` on each piece. Yields the receipts, which it keeps under `uri`, in any order."""
    receipts = PreparedFolder(uri).receipts(name)
    expand = functools.partial(_pieces_left, receipts)
    work_once = functools.partial(_work_unless_done, work, receipts)
    total = sum(group.size for group in groups)
    with progress_bar(desc=name, total=total, unit="B", unit_scale=True, delay=2) as bar:
        for receipt in engine(groups, expand, work_once):
            bar.update(FinishedPiece.model_validate(receipt).file_bytes)
            yield receipt


def source_of(piece: str) -> str:
    """The source of the piece of this name. See `Files`."""
    return PieceName.parse(piece).source


def examples_in(
    chunk: Chunk, source: str, encoder: Encoder
) -> Iterator[tuple[Examples, dict[str, np.ndarray]]]:
    """A chunk's rows, and a mask for each split that they fall in. Long bags come in slices."""
    job = encoder.job
    raw = parse(chunk, wanted_columns(encoder, source), job.data.label)
    draws = row_draws(raw, job)
    list_columns = {field.column for field in encoder.fields if field.feature.holds_lists}
    list_bytes = sum(raw.columns[column].nbytes for column in list_columns & raw.columns.keys())
    slice_count = 1 + list_bytes // (SLICE_BYTES * max(len(list_columns), 1))
    for rows, part in raw.slices(slice_count):
        examples = read_examples(part, encoder)
        masks = split_rows(examples, job, source, Draws(draws.split[rows], draws.sampling[rows]))
        if not job.data.max_bad_share:
            part.refuse_bad_rows(BAD_ROW_ADVICE)
        yield examples, masks


def _pieces_left(receipts: str, group: PieceGroup) -> Iterator[Piece]:
    """Yields a group's pieces, finished ones without chunks. If all are finished, reads no file."""
    name = _group_name(group.source, group.number)
    finished = [file for file in storage.children(f"{receipts}/{name}") if file.startswith(name)]
    if _is_whole_group(receipts, group, finished):
        yield from (Piece(piece, (), 0) for piece in finished)
        return
    for piece in group.pieces(name):
        yield dataclasses.replace(piece, chunks=()) if piece.name in finished else piece


def _is_whole_group(receipts: str, group: PieceGroup, finished: list[str]) -> bool:
    in_order = [str(PieceName(group.source, group.number, n)) for n in range(len(finished))]
    if not finished or finished != in_order:
        return False
    newest = storage.read_json(_receipt_uri(receipts, finished[-1]))
    return FinishedPiece.model_validate(newest).last


def _work_unless_done(work: Callable[[Piece], Receipt], receipts: str, piece: Piece) -> Receipt:
    uri = _receipt_uri(receipts, piece.name)
    if not piece.chunks:
        return dict(storage.read_json(uri))
    finished = FinishedPiece(name=piece.name, file_bytes=piece.file_bytes, last=piece.last)
    receipt = work(piece) | finished.model_dump()
    # With an indent, as `write_json` has, Python's slow encoder would write the histograms.
    storage.write(uri, json.dumps(receipt, allow_nan=False).encode())
    return receipt


def _group_name(source: str, number: int) -> str:
    return f"{source}-{number:06}"


def _receipt_uri(receipts: str, piece: str) -> str:
    name = PieceName.parse(piece)
    return f"{receipts}/{_group_name(name.source, name.group)}/{piece}"

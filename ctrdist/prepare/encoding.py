"""The second pass: encodes each piece of the raw files, and writes one shard per split."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from ctrdist import storage
from ctrdist.base.compiled import compiled
from ctrdist.features.encoder import Encoder
from ctrdist.features.events import seen_keys, with_event_columns
from ctrdist.features.parsed import Numbers
from ctrdist.features.sources import CARRIED, wanted_columns
from ctrdist.formats.files import Piece
from ctrdist.formats.parse import absent_columns
from ctrdist.formats.raw import BadRow
from ctrdist.prepare import held_out, shards
from ctrdist.prepare.encoded import EncodedPiece, PieceStatistics, WrittenShard, receipt_of
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.folder import PreparedFolder
from ctrdist.prepare.grouped import folded
from ctrdist.prepare.hiding import with_hidden_ids
from ctrdist.prepare.labels import label_sums
from ctrdist.prepare.manifest import StoredTally
from ctrdist.prepare.passes import PieceName, Receipt, examples_in, source_of
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.row_notes import notes_of
from ctrdist.prepare.shards import BEFORE, BEFORE_VALID
from ctrdist.prepare.splitting import chance_to_stay
from ctrdist.prepare.tally import Tally

_Masks = Mapping[str, np.ndarray]
"""For each split, which rows are in it."""


class _EncodedExamples(NamedTuple):
    ids: dict[str, np.ndarray]
    """As the encoder gives them, before any is hidden."""
    table: pa.Table
    """The rows to store."""


def encode_piece(
    encoder: Encoder,
    earlier: Encoder | None,
    folder: PreparedFolder,
    sample_sizes: Mapping[str, int],
    piece: Piece,
) -> Receipt:
    """Writes the piece's shards, held-out rows and bad rows. Returns its receipt.

    In an update, `earlier` encodes the splits `AS_BEFORE`. `sample_sizes` has the size of a piece's
    `RowSample`, by source.
    """
    source = PieceName.parse(piece.name).source
    writer = _PieceWriter(piece, encoder, earlier, sample_sizes[source])
    for chunk in piece.chunks:
        for examples, masks in examples_in(chunk, source, encoder):
            writer.add(examples, masks)
    return writer.write(folder)


class _PieceWriter:
    """Gathers a piece's rows, and what is counted of them."""

    def __init__(
        self, piece: Piece, encoder: Encoder, earlier: Encoder | None, sample_size: int
    ) -> None:
        self._piece = piece
        self._name = PieceName.parse(piece.name)
        self._encoder = encoder
        self._earlier = earlier
        self._sample_size = sample_size
        self._columns = wanted_columns(encoder, self._name.source)
        self._tables: dict[str, list[pa.Table]] = defaultdict(list)
        """By split."""
        self._checksums: dict[str, Counter[str]] = defaultdict(Counter)
        """By split and column."""
        self._groups: dict[str, list[np.ndarray]] = defaultdict(list)
        """By split: the number of each row's group."""
        self._held_out: dict[str, list[pa.Table]] = defaultdict(list)
        self._bad_rows: list[BadRow] = []
        self._good_rows = 0
        self._negatives: set[tuple[str, int]] = set()
        self._tally = Tally()
        self._profile = Profile()

    def add(self, examples: Examples, masks: _Masks) -> None:
        is_held_out = np.zeros_like(examples.raw.good)
        for split, chosen in masks.items():
            if self._name.source == "train" and split != "train" and chosen.any():
                is_held_out |= chosen
                rows = held_out.chosen_rows(examples.raw, self._columns, chosen)
                self._held_out[split].append(rows)
        if self._name.source != CARRIED:
            self._profile.add_rows(self._encoder, examples, is_held_out, self._sample_size)
        self._add_to_splits(examples, _encoded(self._encoder, examples, masks.get("train")), masks)
        if self._earlier:
            masks_as_before = self._masks_as_before(examples, masks)
            if masks_as_before:
                self._add_to_splits(examples, _encoded(self._earlier, examples), masks_as_before)
        self._bad_rows += sorted(examples.raw.bad, key=lambda row: row.line)
        self._good_rows += int(examples.raw.good.sum())
        self._negatives.update(examples.negatives)

    def write(self, folder: PreparedFolder) -> Receipt:
        write_bad_rows(folder, self._piece.name, self._bad_rows)
        written = []
        for split, parts in self._tables.items():
            table = pa.concat_tables(parts)
            if len(table):
                written.append(self._write_shard(folder, split, table))
        piece = EncodedPiece(
            name=self._piece.name,
            shards=written,
            held_out=held_out.write_rows(folder, self._piece.name, self._held_out),
            absent=absent_in(self._piece, self._columns),
            bad=len(self._bad_rows),
            rows=self._good_rows + len(self._bad_rows),
            negatives=sorted(self._negatives),
        )
        tally = StoredTally(**self._tally.stored())
        return receipt_of(piece, PieceStatistics(tally=tally, profile=self._profile))

    def _masks_as_before(self, examples: Examples, masks: _Masks) -> _Masks:
        """The rows that the earlier model scores."""
        as_before = {}
        if self._name.source == "train":
            as_before[BEFORE] = examples.raw.good
        if "valid" in masks:
            as_before[BEFORE_VALID] = masks["valid"]
        return as_before

    def _add_to_splits(self, examples: Examples, encoded: _EncodedExamples, masks: _Masks) -> None:
        # A logarithm's last bit may depend on the CPU, so the checksum uses the unscaled number.
        unscaled = {
            column: np.asarray(cast(Numbers, examples.values[field]).numbers, np.float32)
            for column, field in self._encoder.logarithms.items()
        }
        notes = notes_of(examples.raw)
        for split, chosen in masks.items():
            table = encoded.table if chosen.all() else encoded.table.filter(chosen)
            self._tables[split].append(table)
            if notes and self._encoder.layout.is_grouped:
                self._groups[split].append(notes.groups[chosen])
            for column in table.column_names:
                if column in unscaled:
                    checksum = _checksum_of_numbers(unscaled[column], chosen)
                else:
                    checksum = _checksum_of_column(table[column])
                self._checksums[split][column] += checksum
            self._tally.add_rows(split, self._encoder, examples, encoded.ids, chosen)

    def _write_shard(self, folder: PreparedFolder, split: str, table: pa.Table) -> WrittenShard:
        # Carried rows share the split `train` with new rows, whose pieces have the same places.
        stem = str(self._name) if self._name.source == CARRIED else self._name.place
        name = f"{split}/{stem}.parquet"
        checksums = [self._checksums[split][column] for column in table.column_names]
        records = table
        if self._encoder.layout.is_grouped:
            _, sizes = np.unique(np.concatenate(self._groups[split]), return_counts=True)
            records = folded(table, sizes, self._encoder.layout)
            checksums.append(zlib.crc32(sizes.tobytes()))
        shards.write_shard(f"{folder.uri}/{name}", records)
        labels = [table[column].to_numpy() for column in self._encoder.layout.labels]
        has_weights = "weight" in table.column_names
        weights = table["weight"].to_numpy() if has_weights else np.ones(len(table))
        return WrittenShard(
            split=split,
            name=name,
            rows=len(table),
            groups=len(records) if self._encoder.layout.is_grouped else None,
            weight=float(weights.sum(dtype=float)),
            labels=label_sums(self._encoder.job, labels, weights),
            check=zlib.crc32(np.stack(labels).tobytes() + repr(checksums).encode()),
        )


def _encoded(
    encoder: Encoder, examples: Examples, is_training: np.ndarray | None = None
) -> _EncodedExamples:
    ids = encoder.ids(examples.values)
    stored_ids = ids
    if is_training is not None:
        stored_ids = with_hidden_ids(encoder, examples, ids, is_training)
    table = encoder.table(examples.values, stored_ids, len(examples.raw.lines))
    keep_negatives = encoder.job.data.keep_negatives
    for name, labels in examples.label_columns(encoder).items():
        if is_training is not None and keep_negatives < 1:
            among_kept = (labels / chance_to_stay(labels, keep_negatives)).astype(np.float32)
            labels = np.where(is_training, among_kept, labels)
        table = table.append_column(name, [labels])
    if examples.weights is not None:
        table = table.append_column("weight", [examples.weights])
    if encoder.job.retrieval:
        seen = seen_keys(examples.raw, encoder.job)
        table = with_event_columns(table, examples.raw, encoder.job, seen)
    return _EncodedExamples(ids, table)


def absent_in(piece: Piece, columns: Sequence[str]) -> dict[str, str]:
    """For each column that some of its files lack, the first of those."""
    if source_of(piece.name) == CARRIED:  # carried rows lack the columns of added features
        return {}
    chunks = reversed(piece.chunks)
    return {column: chunk.uri for chunk in chunks for column in absent_columns(chunk, columns)}


def write_bad_rows(folder: PreparedFolder, name: str, rows: Sequence[BadRow]) -> None:
    if rows:
        storage.write(folder.bad_rows_of(name), "".join(map(_bad_row_line, rows)).encode())


def _bad_row_line(row: BadRow) -> str:
    keys = ("file", "line", "column", "value", "problem")
    return json.dumps({key: getattr(row, key) for key in keys}) + "\n"


def _checksum_of_column(column: pa.ChunkedArray) -> int:
    """The sum of the bit patterns of its 32-bit values, or of those in its lists."""
    total = 0
    for chunk in column.chunks:
        values = chunk.values if pa.types.is_nested(chunk.type) else chunk
        total += _sum(np.asarray(values).view(np.uint32))
    return total


def _checksum_of_numbers(numbers: np.ndarray, chosen: np.ndarray) -> int:
    """The sum of the bit patterns of the chosen float32 numbers that are not missing."""
    is_counted = chosen & ~np.isnan(numbers)
    # A product has no branch to mispredict, as `np.where` and indexing by a mask have.
    return int(_sum(numbers.view(np.uint32) * is_counted))


@compiled(nogil=True)
def _sum(bits: np.ndarray) -> int:
    """NumPy would first copy them to a wider type, in small blocks."""
    total = 0
    for i in range(len(bits)):
        total += bits[i]
    return total

"""The second pass: encodes each piece of the raw files, and writes one shard per split."""

import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ctrdist import storage
from ctrdist.features.encoder import Encoder
from ctrdist.features.sources import CARRIED, wanted_columns
from ctrdist.formats.files import Piece
from ctrdist.formats.parse import absent_columns
from ctrdist.prepare import held_out, shards
from ctrdist.prepare.examples import Examples
from ctrdist.prepare.hiding import with_hidden_ids
from ctrdist.prepare.labels import label_sums
from ctrdist.prepare.passes import Receipt, examples_in, source_of
from ctrdist.prepare.profile import Profile
from ctrdist.prepare.shards import BEFORE, BEFORE_VALID
from ctrdist.prepare.splitting import chance_to_stay
from ctrdist.prepare.tally import Tally


def encode_piece(
    encoder: Encoder, earlier: Encoder | None, uri: str, sizes: Mapping[str, int], piece: Piece
) -> Receipt:
    """Writes the piece's shards, held-out rows and bad rows under `uri`. Returns its receipt.

    In an update, `earlier` encodes the splits `AS_BEFORE`. `sizes` has that of a piece's
    `RowSample`, by source.
    """
    tally, profile, bad, negatives, good = Tally(), Profile(), [], set(), 0
    tables: dict[str, list[pa.Table]] = defaultdict(list)
    sums: dict[str, Counter[str]] = defaultdict(Counter)
    source, held_rows = source_of(piece.name), list[pa.Table]()
    columns = wanted_columns(encoder, source)
    absent = {
        column: chunk.uri
        for chunk in piece.chunks[::-1]
        for column in absent_columns(chunk, columns)
        if source != CARRIED
    }
    for examples, masks in (e for c in piece.chunks for e in examples_in(c, source, encoder)):
        none = np.zeros_like(examples.raw.good)
        held = masks.get("valid", none) | masks.get("test", none) if source == "train" else none
        if held.any():
            held_rows.append(held_out.chosen_rows(examples.raw, columns, held))
        if source != CARRIED:
            profile.add_rows(encoder, examples, held, sizes[source])
        encoded = dict.fromkeys(masks, _encoded(encoder, examples, masks.get("train")))
        if earlier and (again := _as_before(source, examples, masks)):
            encoded |= dict.fromkeys(again, _encoded(earlier, examples))
            masks |= again
        # A logarithm's last bit may depend on the CPU, so the checksum uses the unscaled number.
        as_read = {
            column: np.asarray(examples.values[field], np.float32)
            for column, field in encoder.logarithms.items()
        }
        for split, chosen in masks.items():
            ids, table = encoded[split]
            tables[split].append(own := table if chosen.all() else table.filter(chosen))
            sums[split].update(
                {c: _bit_sum(own[c].chunks) for c in own.column_names if c not in as_read}
            )
            sums[split].update(
                {c: _bit_sum([x.view(np.uint32) * (chosen & (x == x))]) for c, x in as_read.items()}
            )
            tally.add_rows(split, encoder, examples, ids, chosen)
        bad += sorted(examples.raw.bad, key=lambda row: row.line)
        negatives |= set(examples.negatives)
        good += int(examples.raw.good.sum())
    if bad:
        keys = ("file", "line", "column", "value", "problem")
        lines = (json.dumps({key: getattr(row, key) for key in keys}) + "\n" for row in bad)
        storage.write(bad_rows_file(uri, piece.name), "".join(lines).encode())
    written = [
        _write_shard(uri, split, piece.name, table, sums[split], encoder)
        for split, parts in tables.items()
        if len(table := pa.concat_tables(parts))
    ]
    return {
        "shards": written,
        "held_out": held_out.write_rows(uri, piece.name, held_rows),
        "tally": tally.stored(),
        "profile": profile.stored(),
        "absent": absent,
        "bad": len(bad),
        "rows": good + len(bad),
        "negatives": sorted(negatives),
    }


def _as_before(
    source: str, examples: Examples, masks: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The masks of the rows that the earlier model scores."""
    again = {BEFORE: examples.raw.good} if source == "train" else {}
    return again | ({BEFORE_VALID: masks["valid"]} if "valid" in masks else {})


def _encoded(
    encoder: Encoder, examples: Examples, training: np.ndarray | None = None
) -> tuple[dict[str, np.ndarray], pa.Table]:
    """The ids as the encoder gives them, and the rows to store. `training` is a mask."""
    ids, keep = encoder.ids(examples.values), encoder.job.data.keep_negatives
    stored = ids if training is None else with_hidden_ids(encoder, examples, ids, training)
    table = encoder.table(examples.values, stored, len(examples.raw.lines))
    for name, labels in examples.label_columns(encoder).items():
        if training is not None and keep < 1:
            sampled = (labels / chance_to_stay(labels, keep)).astype(np.float32)
            labels = np.where(training, sampled, labels)
        table = table.append_column(name, [labels])
    if examples.weights is not None:
        table = table.append_column("weight", [examples.weights])
    return ids, table


def bad_rows_file(uri: str, piece: str) -> str:
    return f"{uri}/work/bad/{piece}.jsonl"


def _bit_sum(parts: list[pa.Array | np.ndarray]) -> int:
    """A checksum: the sum of the bit patterns of 32-bit values, or of lists of them."""
    return sum(int(np.asarray(getattr(p, "values", p)).view(np.uint32).sum()) for p in parts)


def _write_shard(
    uri: str, split: str, piece: str, table: pa.Table, sums: Counter[str], encoder: Encoder
) -> Receipt:
    source, _, number = piece.partition("-")
    name = f"{split}/{piece if source == CARRIED else number}.parquet"
    shards.write_shard(f"{uri}/{name}", table)
    labels = [table[column].to_numpy() for column in encoder.layout.labels]
    weights = table["weight"].to_numpy() if "weight" in table.column_names else np.ones(len(table))
    return {
        "split": split,
        "name": name,
        "rows": len(table),
        "weight": float(weights.sum(dtype=float)),
        "labels": label_sums(encoder.job, labels, weights),
        "check": zlib.crc32(
            np.stack(labels).tobytes() + repr([sums[c] for c in table.column_names]).encode()
        ),
    }

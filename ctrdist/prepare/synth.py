"""Synthetic rows in Criteo's format, with similarly skewed ids and labels from a known model."""

import numpy as np
import pyarrow as pa
from pyarrow import csv

from ctrdist import storage
from ctrdist.errors import JobError

CARDINALITIES = (
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27, 14992,
    5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
)  # fmt: skip
"""The number of distinct values in each categorical column of Criteo's Kaggle set."""
FILE_ROWS = 1_000_000
_BLOCK_ROWS = 100_000
_HEX = np.frombuffer("".join(f"{byte:02x}" for byte in range(256)).encode(), np.uint16)


def write_rows(folder: str, rows: int, seed: int) -> list[str]:
    """All seeds draw from the same model, so one seed's rows can be a test set for another's."""
    if rows < 1 or seed < 0:
        raise JobError("--rows must be 1 or more, and --seed 0 or more")
    if storage.find(folder):
        raise JobError(f"{folder} is not empty; name a new folder")
    files: list[str] = []
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    for first in range(0, rows, FILE_ROWS):
        files.append(f"{folder}/part-{len(files):05}.tsv")
        with storage.writing(files[-1], durable=False) as file:
            for start in range(first, min(rows, first + FILE_ROWS), _BLOCK_ROWS):
                random = np.random.default_rng([seed, start])
                csv.write_csv(_block(random, min(_BLOCK_ROWS, rows - start)), file, options)
    return files


def _block(random: np.random.Generator, rows: int) -> pa.Table:
    """The logit has a term for each id and count, and products of pairs of fields."""
    columns, logit, previous = {}, np.full(rows, -1.5), np.zeros(rows)
    for i in range(13):
        z, missing = random.standard_normal(rows), random.random(rows) < 0.05 * (i % 5)
        columns[f"I{i + 1}"] = pa.array(
            np.exp(1.5 * z + i % 4).astype(np.int64) - (i == 1), mask=missing
        )
        logit += np.where(missing, 0, 0.2 * (i % 3 - 1) * z)
    for i, size in enumerate(CARDINALITIES):
        ranks = (size ** random.random(rows)).astype(np.uint32)
        codes = (ranks + np.uint32(i << 24)) * np.uint32(0x9E3779B1)
        codes = (codes ^ (codes >> 15)) * np.uint32(0x85EBCA6B)
        missing = random.random(rows) < 0.2 * (i % 7 == 2)
        effect = np.where(missing, 0, codes / 2**31 - 1)
        logit += 0.4 * effect + (0.8 * effect * previous if i % 4 == 1 else 0)
        texts = _HEX[codes.view(np.uint8)].view("S8")
        columns[f"C{i + 1}"], previous = pa.array(texts, mask=missing).cast(pa.string()), effect
    labels = random.random(rows) < 1 / (1 + np.exp(-logit))
    return pa.table({"label": labels.astype(np.int8), **columns})

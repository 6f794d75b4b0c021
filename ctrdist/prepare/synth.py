"""Synthetic rows in Criteo's format, with similarly skewed ids and labels from a known model."""

from typing import NamedTuple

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
_COUNT_COLUMNS = 13
_HEX = np.frombuffer("".join(f"{byte:02x}" for byte in range(256)).encode(), np.uint16)
"""The two hex digits of each byte."""


class _SyntheticColumn(NamedTuple):
    values: pa.Array
    effect: np.ndarray
    """[rows]: what each value contributes to the logit."""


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
    columns = {}
    logit = np.full(rows, -1.5)
    for i in range(_COUNT_COLUMNS):
        counts, effect = _count_column(random, rows, i)
        columns[f"I{i + 1}"] = counts
        logit += effect
    previous_effect = np.zeros(rows)
    for i in range(len(CARDINALITIES)):
        ids, effect = _id_column(random, rows, i)
        columns[f"C{i + 1}"] = ids
        interaction = 0.8 * effect * previous_effect if i % 4 == 1 else 0
        logit += 0.4 * effect + interaction
        previous_effect = effect
    labels = random.random(rows) < 1 / (1 + np.exp(-logit))
    return pa.table({"label": labels.astype(np.int8), **columns})


def _count_column(random: np.random.Generator, rows: int, number: int) -> _SyntheticColumn:
    """Log-normal counts. The columns differ in their scale, their effect and their gaps."""
    normal = random.standard_normal(rows)
    missing = random.random(rows) < 0.05 * (number % 5)
    counts = np.exp(1.5 * normal + number % 4).astype(np.int64)
    if number == 1:  # Criteo's I2 has negative values
        counts -= 1
    effect = np.where(missing, 0, 0.2 * (number % 3 - 1) * normal)
    return _SyntheticColumn(pa.array(counts, mask=missing), effect)


def _id_column(random: np.random.Generator, rows: int, number: int) -> _SyntheticColumn:
    """Log-uniform ranks, hashed to eight hex digits. The hash is also the id's effect."""
    ranks = (CARDINALITIES[number] ** random.random(rows)).astype(np.uint32)
    hashes = (ranks + np.uint32(number << 24)) * np.uint32(0x9E3779B1)
    hashes = (hashes ^ (hashes >> 15)) * np.uint32(0x85EBCA6B)
    missing_share = 0.2 if number % 7 == 2 else 0
    missing = random.random(rows) < missing_share
    texts = _HEX[hashes.view(np.uint8)].view("S8")
    effect = np.where(missing, 0, hashes / 2**31 - 1)
    return _SyntheticColumn(pa.array(texts, mask=missing).cast(pa.string()), effect)

"""A row's random numbers, which follow only from the seed, its file's number and its own.

What must be the same in a group follows from the group's id instead.
"""

import zlib
from typing import NamedTuple

import numpy as np

from ctrdist.config.job import Job
from ctrdist.features import cells
from ctrdist.features.hashing import crossed_keys
from ctrdist.formats.parse import Raw
from ctrdist.prepare.row_notes import notes_of

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15).astype(np.int64)
"""SplitMix64's increment."""


class Draws(NamedTuple):
    """Two numbers for each row, uniform from 0 to 1."""

    split: np.ndarray
    sampling: np.ndarray
    """For the down-sampling of negatives."""


def row_draws(raw: Raw, job: Job) -> Draws:
    split = job.data.split
    if "chunk_draws" in job.legacy:
        rng = np.random.default_rng([split.seed, *raw.chunk.place])
        first, second = rng.random((2, len(raw.lines)))
        return Draws(split=first, sampling=first if split.column else second)
    keys = row_keys(raw, split.seed)
    together = group_keys(raw, job)
    return Draws(split=uniform(together, "holding out"), sampling=uniform(keys, "sampling"))


def row_keys(raw: Raw, seed: int) -> np.ndarray:
    """[rows]: the states of a SplitMix64 generator that each file has to itself."""
    notes = notes_of(raw)
    if notes:
        return notes.keys
    (start,) = np.random.SeedSequence([seed, raw.chunk.file_number]).generate_state(1, np.uint64)
    numbers = raw.lines.astype(np.int64) - raw.chunk.dialect.skip  # the same with a header or none
    return numbers * _GOLDEN_GAMMA + start.astype(np.int64)


def group_keys(raw: Raw, job: Job) -> np.ndarray:
    """Like `row_keys`, but the same for the rows of a group. A row without one is its own."""
    keys = row_keys(raw, job.data.split.seed)
    if not job.data.group:
        return keys
    groups = cells.keys(cells.cells(raw, job.data.group), job.data.missing, respelled=True).keys
    seeds = np.full(len(keys), job.data.split.seed % 2**31, np.int32)
    return np.where(groups == 0, keys, crossed_keys(groups, seeds))


def uniform(keys: np.ndarray, purpose: str, offsets: np.ndarray | int = 0) -> np.ndarray:
    """A number from 0 to 1 for each key. Another purpose or offset gives an independent one."""
    salts = np.full(len(keys), zlib.crc32(purpose.encode()) >> 2, np.int32)
    salts += offsets
    return crossed_keys(keys, salts) * 2.0**-64 + 0.5

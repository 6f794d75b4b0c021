"""Finds the zeros or −1s that fill a list up to a fixed length, where no marker names them.

Either may also be a real id. Then only a run of them at an end of the list counts as padding.
"""

import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from ctrdist.config.features import Field
from ctrdist.config.markers import PADDING_IDS
from ctrdist.features.field_encoder import EncoderState
from ctrdist.features.hashing import text_keys
from ctrdist.features.vocabulary import UNSEEN, Vocabulary

Padding = Mapping[int, int]
"""For each id that may pad a list, the shortest run of it that counts as padding."""

RUN_OF_A_REAL_ID = 3


def padding_of(field: Field, state: EncoderState, while_counting: int) -> Padding:
    """`while_counting` is the shortest run for as long as the vocabulary is not made."""
    if not field.counted:
        return dict.fromkeys(PADDING_IDS, RUN_OF_A_REAL_ID)
    if state.counting:
        return dict.fromkeys(PADDING_IDS, while_counting)
    vocabulary = Vocabulary.of(state.fitted, str(field.table))
    rows = vocabulary.ids(np.array([_key_of(pad) for pad in PADDING_IDS]))
    return {
        pad: 1 if row == UNSEEN else RUN_OF_A_REAL_ID
        for pad, row in zip(PADDING_IDS, rows, strict=True)
    }


def unpadded(
    chosen: np.ndarray, keys: np.ndarray, rows: np.ndarray, padding: Padding
) -> np.ndarray:
    """`chosen` are rising places in `keys` and `rows`. Returns those that hold no padding."""
    for pad, shortest_run in padding.items():
        is_pad = keys == _key_of(pad)
        if not is_pad.any():
            continue
        places = np.flatnonzero(is_pad[chosen])
        chosen_rows = rows[chosen]
        # A run begins at a pad that doesn't follow another in its row.
        begins = (np.diff(places, prepend=-2) > 1) | (np.diff(chosen_rows[places], prepend=-1) > 0)
        firsts = places[begins]
        lengths = np.diff(np.flatnonzero(begins), append=len(places))
        bordered = np.concatenate([[-1], chosen_rows, [-1]])
        row_before = bordered[firsts]
        row = bordered[firsts + 1]
        row_after = bordered[firsts + 1 + lengths]
        is_padding = ((row_before != row) | (row_after != row)) & (lengths >= shortest_run)
        chosen = np.delete(chosen, places[np.repeat(is_padding, lengths)])
    return chosen


@functools.cache
def _key_of(pad: int) -> int:
    return int(text_keys(pa.array([str(pad)]))[0])

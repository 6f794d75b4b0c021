"""Gives a few ids of the training rows the unseen id, so that its row is trained.

New ids are most like those that came only once, so these are hidden most often, as in word dropout
(Kiperwasser and Goldberg, 2016). An encoder's `history/hidden/TABLE` has each row's chance.
"""

from collections.abc import Mapping

import numpy as np

from ctrdist.features.bags import places_in_row
from ctrdist.features.encoder import Encoder
from ctrdist.features.vocabulary import UNSEEN, Vocabulary
from ctrdist.prepare.draws import group_keys, uniform
from ctrdist.prepare.examples import Examples

HIDDEN = "history/hidden/"
_CHANCE_OF_A_SINGLE_ID = 0.2
_ENOUGH_EXAMPLES = 256
_LARGEST_COMMON_CHANCE = 0.01


def hiding_chances(
    table: str, vocabulary: Vocabulary, is_single: np.ndarray, ids: int, unseen: int
) -> dict[str, np.ndarray]:
    """The fitted state, if the table needs any. `is_single` marks the keys that came only once.

    The training rows hold `ids` ids of the table, of which about `unseen` are out of vocabulary.
    """
    lacking = _ENOUGH_EXAMPLES - unseen - _CHANCE_OF_A_SINGLE_ID * is_single.sum()
    if not ids or (lacking <= 0 and not is_single.any()):
        return {}
    common = min(max(lacking, 0) / ids, _LARGEST_COMMON_CHANCE)
    chances = np.zeros(vocabulary.size, np.float16)
    chances[vocabulary.key_rows] = np.where(is_single, _CHANCE_OF_A_SINGLE_ID, common)
    return {HIDDEN + table: chances}


def with_hidden_ids(
    encoder: Encoder, examples: Examples, ids: Mapping[str, np.ndarray], training: np.ndarray
) -> dict[str, np.ndarray]:
    """Each field's `ids`, of which some in the `training` rows are now unseen."""
    keys = group_keys(examples.raw, encoder.job)  # so that a group still shares what it did
    hidden = dict(ids)
    for field in encoder.fields:
        chances = encoder.fitted.get(f"{HIDDEN}{field.table}")
        if any(hidden[part.name] is not ids[part.name] for part in field.crosses):
            hidden[field.name] = encoder.crossed_ids(field, hidden)
        elif chances is not None:
            parsed = examples.values[field.name]
            offsets = 0 if parsed.rows is None else places_in_row(parsed.rows)
            draws = uniform(parsed.by_id(keys), field.name, offsets)
            # No chance is higher than this, so most ids need no look at the table of chances.
            places = np.flatnonzero(draws < _CHANCE_OF_A_SINGLE_ID)
            places = places[draws[places] < chances[ids[field.name][places]]]
            hidden[field.name] = ids[field.name].copy()
            hidden[field.name][places[parsed.by_id(training)[places]]] = UNSEEN
    return hidden

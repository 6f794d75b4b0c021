"""The files beside `model.onnx` that say how raw rows become its inputs. See docs/onnx.md."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ctrdist import storage
from ctrdist.config.features import Field
from ctrdist.features.encoder import Encoder
from ctrdist.features.hashing import crossed_keys, hashed_ids, text_keys
from ctrdist.features.layout import Layout
from ctrdist.features.vocabulary import Vocabulary

VERSION = 3
_TEXTS = "a", "7", " 7 ", "7.0", "-7.00", "07", "7.50", "True", "68fd1e64", "café", "点击", ""


class BagInputs(NamedTuple):
    ids: str
    values: str


class InputNames:
    """Which of the ONNX model's inputs each lookup and vector goes to."""

    def __init__(self, layout: Layout) -> None:
        self.single = [i for i, lookup in layout.served.items() if not lookup.is_bag]
        """The lookups that are the columns of `ids` and `values`."""
        self.bags = {
            i: BagInputs(f"ids{i}", f"values{i}")
            for i, lookup in layout.served.items()
            if lookup.is_bag
        }
        self.vectors = {field: f"vector{k}" for k, field in enumerate(layout.vectors)}


def write_encoding(encoder: Encoder, folder: str) -> None:
    inputs = InputNames(encoder.layout)
    generations = encoder.generations
    vocabularies: dict[str | None, str] = {}
    entries = []
    for number, field in enumerate(encoder.served_fields):
        field_encoder = encoder.by_field[field.name]
        entry: dict[str, Any] = {"name": field.name, "kind": field.feature.kind}
        if not field.crosses:
            entry["column"] = field.column or None
            entry["added"] = field.feature.added
            entry["missing"] = field_encoder.markers
        entry |= _input_of(field, encoder.layout, inputs)
        if field.has_rank:
            entry["rank_position"] = encoder.layout.numbers.index(field.name)
        if field.hash_size:
            entry["hash_size"] = field.hash_size
        if field.counted:
            if field.table not in vocabularies:
                vocabularies[field.table] = f"vocabulary-{len(vocabularies):03}"
                _save_vocabulary(f"{folder}/{vocabularies[field.table]}", encoder.vocabulary(field))
            entry["vocabulary"] = vocabularies[field.table]
        if field.name in generations and not field.feature.holds_lists:
            entry["generations"] = f"generations-{number:03}.npy"
            _save(f"{folder}/{entry['generations']}", generations[field.name])
        entries.append(entry | field_encoder.recipe())
    description = {
        "version": VERSION,
        "fields": entries,
        "outputs": encoder.job.score_names,
        "test_vectors": _test_vectors(),
    }
    storage.write_json(f"{folder}/encoding.json", description)


def _input_of(field: Field, layout: Layout, inputs: InputNames) -> dict[str, str | int]:
    if field.is_vector:
        return {"input": inputs.vectors[field.name]}
    if field.is_number:
        return {"input": "numbers", "position": layout.numbers.index(field.name)}
    first = layout.field_lookups[field.name][0]
    if first in inputs.bags:
        return {"input": inputs.bags[first].ids}
    return {"input": "ids", "position": inputs.single.index(first)}


def _save_vocabulary(stem: str, vocabulary: Vocabulary) -> None:
    _save(f"{stem}.keys.npy", vocabulary.keys)
    _save(f"{stem}.ids.npy", vocabulary.ids(vocabulary.keys))


def _save(uri: str, array: np.ndarray) -> None:
    with storage.writing(uri) as file:
        np.save(file, array)


def _test_vectors() -> dict[str, Any]:
    """Keys are strings, as JSON readers may round a 64-bit number."""
    keys = text_keys(pa.array(_TEXTS))
    size = 1_000_003
    parts = [5, 0, 12]
    crossed = np.zeros(1, np.int64)
    for part in parts:
        crossed = crossed_keys(crossed, np.array([part], np.int32))
    each = zip(_TEXTS, keys.tolist(), hashed_ids(keys, size).tolist(), strict=True)
    return {
        "hash_size": size,
        "texts": [{"text": text, "key": str(key), "id": row} for text, key, row in each],
        "cross": {"ids": parts, "key": str(crossed[0]), "id": int(hashed_ids(crossed, size)[0])},
    }

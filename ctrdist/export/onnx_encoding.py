"""The files beside `model.onnx` that say how raw rows become its inputs. See docs/onnx.md."""

from typing import Any

import numpy as np
import pyarrow as pa

from ctrdist import storage
from ctrdist.config.features import Field
from ctrdist.features.encoder import Encoder
from ctrdist.features.hashing import crossed_keys, hashed_ids, text_keys

VERSION = 2
_TEXTS = "a", "7", " 7 ", "7.0", "-7.00", "07", "7.50", "True", "68fd1e64", "café", "点击", ""
_LIST_KEYS = (
    "separator",
    "value_separator",
    "values",
    "pooling",
    "max_length",
    "id_range",
    "sort_ids",
)


def write_encoding(encoder: Encoder, folder: str) -> None:
    fields = [field for field in encoder.fields if not field.feature.train_only]
    files: dict[str | None, str] = {}
    for field in fields:
        if field.counted and field.table not in files:
            files[field.table] = name = f"vocabulary-{len(files):03}"
            vocabulary = encoder.vocabulary(field)
            _save(f"{folder}/{name}.keys.npy", vocabulary.keys)
            _save(f"{folder}/{name}.ids.npy", vocabulary.ids(vocabulary.keys))
    described = [_described(encoder, field, files) for field in fields]
    for number, (field, entry) in enumerate(zip(fields, described, strict=True)):
        if field.name in encoder.generations and field.feature.kind == "categorical":
            entry["generations"] = name = f"generations-{number:03}.npy"
            _save(f"{folder}/{name}", encoder.generations[field.name])
    description = {
        "version": VERSION,
        "fields": described,
        "outputs": encoder.job.score_names,
        "test_vectors": _test_vectors(),
    }
    storage.write_json(f"{folder}/encoding.json", description)


def _save(uri: str, array: np.ndarray) -> None:
    with storage.writing(uri) as file:
        np.save(file, array)


def _described(encoder: Encoder, field: Field, files: dict[str | None, str]) -> dict[str, Any]:
    feature, layout = field.feature, encoder.layout
    found: dict[str, Any] = {"name": field.name, "kind": feature.kind}
    if feature.kind == "cross":
        found["crosses"] = feature.columns
    else:
        found["column"] = None if feature.dropped else field.column
        found["missing"] = encoder.markers[field.name]
    if field.name in encoder.padding:
        found["padding"] = {str(pad): run for pad, run in encoder.padding[field.name].items()}
    own = [i for i, lookup in layout.served.items() if lookup.field == field.name]
    single = [i for i, lookup in layout.served.items() if not lookup.is_bag]
    if field.is_number:
        mean, deviation = map(float, encoder.fitted.get(f"moments/{field.name}", (0, 1)))
        found |= {"input": "numbers", "position": layout.numbers.index(field.name)}
        return found | {"log": feature.scale == "log", "mean": mean, "deviation": deviation}
    if feature.kind == "vector":
        found["input"] = f"vector{list(layout.vectors).index(field.name)}"
        return found | {"length": layout.vectors[field.name], "separator": feature.separator}
    found |= (
        {"input": "ids", "position": single.index(own[0])}
        if own[0] in single
        else {"input": f"ids{own[0]}"}
    )
    if feature.kind == "numeric":
        return found | {"bounds": encoder.bounds(field).tolist()}
    found |= {"vocabulary": files[field.table]} if field.counted else {"hash_size": field.hash_size}
    if feature.kind == "sequence":
        (history,) = (history for history in layout.histories if own[0] in history.lookups)
        found |= {
            "separator": feature.separator,
            "max_length": history.max_length,
            "beside": feature.beside,
        }
    if feature.kind == "multi":
        found |= {key: getattr(feature, key) for key in _LIST_KEYS}
        if feature.dropped:
            found["values"] = None
    return found


def _test_vectors() -> dict[str, Any]:
    """Keys are strings, as JSON readers may round a 64-bit number."""
    keys, size = text_keys(pa.array(_TEXTS)), 1_000_003
    crossed = np.zeros(1, np.int64)
    for part in (parts := [5, 0, 12]):
        crossed = crossed_keys(crossed, np.array([part], np.int32))
    each = zip(_TEXTS, keys.tolist(), hashed_ids(keys, size).tolist(), strict=True)
    return {
        "hash_size": size,
        "texts": [{"text": text, "key": str(key), "id": row} for text, key, row in each],
        "cross": {"ids": parts, "key": str(crossed[0]), "id": int(hashed_ids(crossed, size)[0])},
    }

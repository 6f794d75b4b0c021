"""Spark ML stores a vector as a struct, which is dense in some rows and sparse in others."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctrdist.config.features import MAX_IDS

TYPE = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)
_FIELDS = frozenset(TYPE.names)
_SPARSE = 0


def is_spark_vector(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and set(kind.names) == _FIELDS


def is_dict_of_one(value: object) -> bool:
    """pandas and JSON hold the struct as a dict."""
    return isinstance(value, dict) and value.keys() == _FIELDS


def as_float_lists(structs: pa.Array) -> pa.Array:
    """Each vector in full. If any is invalid, or too long to be a feature, they stay structs, which
    no feature reads."""
    try:
        kinds, sizes, indices, values = (
            pc.struct_field(structs, field.name).cast(field.type) for field in TYPE
        )
    except pa.ArrowException:
        return structs
    is_sparse = pc.equal(kinds, _SPARSE).fill_null(False).to_numpy(False)
    stored = _lengths(values)
    lengths = np.where(is_sparse, sizes.fill_null(0).to_numpy(), stored)
    if ((lengths < 0) | (lengths > MAX_IDS)).any():
        return structs
    if (_lengths(indices) != np.where(is_sparse, stored, 0)).any():
        return structs

    rows = np.repeat(np.arange(len(structs)), stored)
    places = np.arange(len(rows)) - np.repeat(stored.cumsum() - stored, stored)
    places[is_sparse[rows]] = indices.flatten().fill_null(-1).to_numpy()
    if ((places < 0) | (places >= lengths[rows])).any():
        return structs
    offsets = np.append(0, lengths.cumsum())
    floats = np.zeros(offsets[-1])
    floats[offsets[rows] + places] = values.flatten().to_numpy(False)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), floats, mask=structs.is_null())


def _lengths(lists: pa.Array) -> np.ndarray:
    return pc.list_value_length(lists).fill_null(0).to_numpy()

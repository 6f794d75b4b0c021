"""The Open Inference Protocol's input tensors become columns.

A column holds what a Python caller would give the predictor for the same tensor.
"""

import math
import struct
from types import NoneType
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, field_validator

from ctrdist.errors import JobError, suggestion

_DTYPES = {
    "BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8",
    "INT8": "<i1", "INT16": "<i2", "INT32": "<i4", "INT64": "<i8",
    "UINT8": "<u1", "UINT16": "<u2", "UINT32": "<u4", "UINT64": "<u8",
}  # fmt: skip
_DATATYPES = ["BYTES", *_DTYPES]
_NARROW_FLOATS = ("FP16", "FP32")
"""These stay NumPy values. As a Python float, the float32 4.99 is the id 4.989999771118164."""
_LENGTH = struct.Struct("<I")

TensorValues = list[Any] | np.ndarray
"""All the values of a tensor, row after row."""


class Parameters(BaseModel):
    binary_data: bool | None = None
    binary_data_output: bool = False
    binary_data_size: NonNegativeInt | None = None


class Parameterized(BaseModel):
    parameters: Parameters = Parameters()

    @field_validator("parameters", mode="before")
    @classmethod
    def _accept_null(cls, given: object) -> object:
        return {} if given is None else given


class Input(Parameterized):
    name: str
    shape: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=2, fail_fast=True)]
    datatype: str
    data: list[Any] | None = None

    @property
    def rows(self) -> int:
        return self.shape[0]

    def values(self, binary: memoryview) -> TensorValues:
        """If the values are binary, `binary` begins with them."""
        if self.datatype not in _DATATYPES:
            raise self._refusal(f"has no known datatype; {suggestion(self.datatype, _DATATYPES)}")
        size = self.parameters.binary_data_size
        values = self._json_values() if size is None else self._binary_values(binary, size)
        if len(values) != math.prod(self.shape):
            raise self._refusal(f"has {len(values)} values for the shape {self.shape}")
        return values

    def column(self, values: TensorValues) -> list[Any]:
        """One value for each row, or for the shape [rows, n] with n other than 1, n values."""
        width = math.prod(self.shape[1:])
        if width == 1:
            return list(values)
        return [values[row * width : (row + 1) * width] for row in range(self.rows)]

    def _json_values(self) -> TensorValues:
        """They may be flat, or nested just as the shape is."""
        values = self.data or []
        kinds = set(map(type, values))
        if len(self.shape) == 2 and kinds == {list}:
            if len(values) != self.rows or set(map(len, values)) != {self.shape[1]}:
                raise self._refusal(f"has rows that don't fit the shape {self.shape}")
            values = [value for row in values for value in row]
            kinds = set(map(type, values))
        if kinds & {list, dict}:
            raise self._refusal(f"is nested in another way than its shape {self.shape}")
        if self.datatype in _NARROW_FLOATS and kinds <= {int, float, NoneType}:
            return self._narrowed(values)
        return values

    def _narrowed(self, numbers: list[float | None]) -> np.ndarray:
        """The array that the same tensor would be in binary. A null becomes NaN."""
        try:
            with np.errstate(over="raise"):
                return np.array(numbers, _DTYPES[self.datatype])
        except (FloatingPointError, OverflowError):
            raise self._refusal(f"has a number too large for {self.datatype}") from None

    def _binary_values(self, binary: memoryview, size: int) -> TensorValues:
        if self.data:
            raise self._refusal("has both `data` and a `binary_data_size`")
        if size > len(binary):
            raise self._refusal(
                f"has {size:,} bytes, but only {len(binary):,} are left of the body"
            )
        try:
            if self.datatype == "BYTES":
                return _byte_strings(bytes(binary[:size]))
            array = np.frombuffer(binary[:size], _DTYPES[self.datatype])
        except (ValueError, struct.error) as error:
            raise self._refusal(f"can't be read: {error}") from None
        return array if self.datatype in _NARROW_FLOATS else array.tolist()

    def _refusal(self, problem: str) -> JobError:
        return JobError(f"the input {self.name!r} {problem}")


def _byte_strings(content: bytes) -> list[bytes]:
    """Each is its length in four bytes, and then its bytes, which need not be text."""
    strings = []
    stop = 0
    while stop < len(content):
        (length,) = _LENGTH.unpack_from(content, stop)
        start = stop + _LENGTH.size
        stop = start + length
        if stop > len(content):
            raise ValueError("its last string is cut short")
        strings.append(content[start:stop])
    return strings

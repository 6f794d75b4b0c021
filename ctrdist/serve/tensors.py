"""The Open Inference Protocol's input tensors become columns."""

import math
import struct
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, field_validator

from ctrdist.errors import JobError, suggestion

_DTYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
_DTYPES |= {
    f"{kind}{8 * n}": f"<{kind[0].lower()}{n}" for kind in ("INT", "UINT") for n in (1, 2, 4, 8)
}
_DATATYPES = ["BYTES", *_DTYPES]


class Parameters(BaseModel):
    binary_data: bool | None = None
    binary_data_output: bool = False
    binary_data_size: NonNegativeInt | None = None


class Parameterized(BaseModel):
    parameters: Parameters = Parameters()

    @field_validator("parameters", mode="before")
    @classmethod
    def _accept_null(cls, given: Any) -> Any:
        return {} if given is None else given


class Input(Parameterized):
    name: str
    shape: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=2, fail_fast=True)]
    datatype: str
    data: list[Any] | None = None

    def values(self, binary: memoryview) -> list[Any]:
        """All its values, row after row. If they are binary, `binary` begins with them."""
        if self.datatype not in _DATATYPES:
            raise self._refusal(f"has no known datatype; {suggestion(self.datatype, _DATATYPES)}")
        size = self.parameters.binary_data_size
        values = self._json_values() if size is None else self._binary_values(binary, size)
        if len(values) != math.prod(self.shape):
            raise self._refusal(f"has {len(values)} values for the shape {self.shape}")
        return values

    def column(self, values: list[Any]) -> list[Any]:
        """One value for each row, or for the shape [rows, n] with n other than 1, a list."""
        width = math.prod(self.shape[1:])
        if width == 1:
            return values
        return [values[row * width : (row + 1) * width] for row in range(self.shape[0])]

    def _json_values(self) -> list[Any]:
        """They may be flat, or nested just as the shape is."""
        values = self.data or []
        kinds = set(map(type, values))
        if len(self.shape) == 2 and kinds == {list}:
            if len(values) != self.shape[0] or set(map(len, values)) != {self.shape[1]}:
                raise self._refusal(f"has rows that don't fit the shape {self.shape}")
            values = [value for row in values for value in row]
            kinds = set(map(type, values))
        if kinds & {list, dict}:
            raise self._refusal(f"is nested in another way than its shape {self.shape}")
        return values

    def _binary_values(self, binary: memoryview, size: int) -> list[Any]:
        if self.data:
            raise self._refusal("has both `data` and a `binary_data_size`")
        if size > len(binary):
            raise self._refusal(
                f"has {size:,} bytes, but only {len(binary):,} are left of the body"
            )
        try:
            if self.datatype == "BYTES":
                return _strings(binary[:size])
            values = np.frombuffer(binary[:size], _DTYPES[self.datatype])
        except (ValueError, struct.error) as error:
            raise self._refusal(f"can't be read: {error}") from None
        return list(values.tolist())

    def _refusal(self, problem: str) -> JobError:
        return JobError(f"the input {self.name!r} {problem}")


def _strings(binary: memoryview) -> list[str]:
    """Each is its length in four bytes, and then its UTF-8."""
    strings, offset = [], 0
    while offset < len(binary):
        (size,) = struct.unpack_from("<I", binary, offset)
        start, offset = offset + 4, offset + 4 + size
        if offset > len(binary):
            raise ValueError("its last string is cut short")
        strings.append(str(binary[start:offset], "utf-8"))
    return strings

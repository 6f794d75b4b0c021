"""The bodies of requests and responses: `/score`, and the Open Inference Protocol over HTTP."""

import math
import struct
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from ctrdist.errors import JobError, suggestion
from ctrdist.serve.predictor import Predictor

MODEL_NAME = "ctrdist"
MAX_ROWS = 10_000
_DTYPES = {"BOOL": "?", "FP16": "<f2", "FP32": "<f4", "FP64": "<f8"}
_DTYPES |= {
    f"{kind}{8 * n}": f"<{kind[0].lower()}{n}" for kind in ("INT", "UINT") for n in (1, 2, 4, 8)
}
Body = TypeVar("Body", bound=BaseModel)


class TooLarge(JobError):
    """A request is past a stated limit."""


class Answer(NamedTuple):
    rows: int
    content: dict[str, Any]
    binary: bytes = b""
    """Any tensors that follow the JSON."""


class _ScoreRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    rows: list[dict[str, Any]]
    shared: dict[str, Any] | None = None


class _Parameters(BaseModel):
    binary_data: bool | None = None
    binary_data_output: bool = False
    binary_data_size: NonNegativeInt | None = None


class _Output(BaseModel):
    name: str
    parameters: _Parameters = _Parameters()


class _Input(_Output):
    shape: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=2)]
    datatype: str
    data: list[Any] = []


class _InferRequest(BaseModel):
    id: str | None = None
    inputs: Annotated[list[_Input], Field(min_length=1)]
    outputs: list[_Output] | None = None
    parameters: _Parameters = _Parameters()


def score(predictor: Predictor, body: bytes) -> Answer:
    request = _parsed(_ScoreRequest, body)
    _check_rows(len(request.rows))
    scores = [own.tolist() for own in _scores(predictor, request.rows, request.shared).values()]
    tasks = predictor.job.tasks
    found = dict(zip(tasks, scores, strict=True)) if tasks else scores[0]
    return Answer(len(request.rows), {"scores": found})


def infer(predictor: Predictor, body: bytes, json_bytes: int) -> Answer:
    """Any binary tensors follow the first `json_bytes`. An input of one row is shared by all."""
    request, offset = _parsed(_InferRequest, body[:json_bytes]), json_bytes
    _check_rows(count := max(tensor.shape[0] for tensor in request.inputs))
    rows, shared = dict[str, list[Any]](), dict[str, Any]()
    for tensor in request.inputs:
        size = tensor.parameters.binary_data_size
        column = _column(tensor, None if size is None else body[offset : offset + size])
        offset += size or 0
        if tensor.name in rows or tensor.name in shared:
            raise JobError(f"the input {tensor.name!r} is given twice")
        if len(column) == count:
            rows[tensor.name] = column
        elif len(column) == 1:
            shared[tensor.name] = column[0]
        else:
            raise JobError(f"the input {tensor.name!r} has {len(column)} rows, and another {count}")
    scores, outputs, binary = _scores(predictor, rows, shared), [], b""
    for output in request.outputs or [_Output(name=name) for name in scores]:
        if (own := scores.pop(output.name, None)) is None:
            raise JobError(f"no output {output.name!r}; {suggestion(output.name, scores)}")
        entry: dict[str, Any] = {"name": output.name, "datatype": "FP32", "shape": [count]}
        outputs.append(entry)
        asked = output.parameters.binary_data
        if request.parameters.binary_data_output if asked is None else asked:
            entry["parameters"] = {"binary_data_size": own.nbytes}
            binary += own.astype("<f4").tobytes()
        else:
            entry["data"] = own.tolist()
    named = {"model_name": MODEL_NAME, "model_version": "1"} | (
        {"id": request.id} if request.id else {}
    )
    return Answer(count, named | {"outputs": outputs}, binary)


def metadata(predictor: Predictor) -> dict[str, Any]:
    """The types are suggestions: any input may come in any type that its feature can read."""
    numeric = {f.column for f in predictor.encoder.fields if f.feature.kind == "numeric"}
    inputs = {c: "FP64" if c in numeric else "BYTES" for c in predictor.encoder.columns}
    tensors = {"inputs": inputs, "outputs": dict.fromkeys(predictor.job.score_names, "FP32")}
    return {"name": MODEL_NAME, "versions": ["1"], "platform": "ctrdist"} | {
        key: [{"name": name, "datatype": kind, "shape": [-1]} for name, kind in own.items()]
        for key, own in tensors.items()
    }


def _parsed(kind: type[Body], body: bytes) -> Body:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        raise JobError(
            f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}"
        ) from None


def _check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise TooLarge(f"the request has {count:,} rows; the limit is {MAX_ROWS:,}")


def _scores(
    predictor: Predictor, rows: Any, shared: dict[str, Any] | None
) -> dict[str, np.ndarray]:
    found = predictor.predict(rows, shared)
    each = list(found.values()) if predictor.job.tasks else [found]
    if not (finite := np.isfinite(each).all(0)).all():
        raise JobError(
            f"row {finite.argmin() + 1} has numbers so large that its score is not finite"
        )
    return dict(zip(predictor.job.score_names, each, strict=True))


def _column(tensor: _Input, binary: bytes | None) -> list[Any]:
    """One value for each row, or for the shape [rows, n] with n > 1, a list."""
    if tensor.datatype not in (kinds := ["BYTES", *_DTYPES]):
        raise JobError(
            f"the input {tensor.name!r} has no known datatype; {suggestion(tensor.datatype, kinds)}"
        )
    try:
        if binary is None:
            values = [
                x for item in tensor.data for x in (item if isinstance(item, list) else [item])
            ]
        elif tensor.datatype == "BYTES":
            values = _strings(binary)
        else:
            values = np.frombuffer(binary, _DTYPES[tensor.datatype]).tolist()
    except (ValueError, struct.error) as error:
        raise JobError(f"the input {tensor.name!r} can't be read: {error}") from None
    if len(values) != math.prod(tensor.shape):
        raise JobError(
            f"the input {tensor.name!r} has {len(values)} values for the shape {tensor.shape}"
        )
    if (width := math.prod(tensor.shape[1:])) == 1:
        return values
    return [values[row * width : (row + 1) * width] for row in range(tensor.shape[0])]


def _strings(binary: bytes) -> list[str]:
    """Each is its length in four bytes, and then its UTF-8."""
    found, offset = [], 0
    while offset < len(binary):
        (size,) = struct.unpack_from("<I", binary, offset)
        found.append(struct.unpack_from(f"{size}s", binary, offset + 4)[0].decode())
        offset += 4 + size
    return found

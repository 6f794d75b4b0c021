"""The bodies of requests and responses: `/score`, `/recommend` and the Open Inference Protocol."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import numpy as np
from pydantic import BaseModel, Field, StrictBool, StrictInt, ValidationError
from pydantic_core import from_json

from ctrdist.base.process import collector_paused
from ctrdist.errors import JobError, suggestion
from ctrdist.formats.columns import fold
from ctrdist.score.predictor import Predictor
from ctrdist.serve.limits import MAX_BRACKETS, MAX_ROWS, MAX_USERS, TooLarge
from ctrdist.serve.live import ServedModel
from ctrdist.serve.tensors import Input, Parameterized

JSON_LENGTH = "Inference-Header-Content-Length"
_MAX_TENSORS = 10_000
_QUICK_BYTES = 2**14
"""A body below this size is parsed without pausing the garbage collector."""
_parsing = threading.Lock()
"""Two threads that paused the collector at once could leave it off."""
Body = TypeVar("Body", bound=BaseModel)


class Answer(NamedTuple):
    content: dict[str, Any]
    binary: bytes = b""
    """Any tensors that follow the JSON."""


OutputScores = dict[str, np.ndarray]
"""By the name of each output."""


class Call(NamedTuple):
    """A parsed request."""

    rows: list[dict[str, Any]] | dict[str, list[Any]]
    shared: dict[str, Any] | None
    size: int
    """Its number of rows."""
    answer: Callable[[OutputScores], Answer]


class _Columns(NamedTuple):
    rows: dict[str, list[Any]]
    shared: dict[str, Any]


class _OutputTensors(NamedTuple):
    descriptions: list[dict[str, Any]]
    binary: bytes


# Without `fail_fast`, pydantic builds an error for each wrong item, and holds the GIL meanwhile.
class _ScoreRequest(BaseModel):
    rows: Annotated[list[dict[Any, Any]], Field(fail_fast=True)]
    shared: dict[Any, Any] | None = None


class RecommendRequest(BaseModel):
    rows: Annotated[list[dict[Any, Any]], Field(fail_fast=True)]
    top: StrictInt = 10
    seen: StrictBool = False


class _Output(Parameterized):
    name: str


class _InferRequest(Parameterized):
    id: str | None = None
    inputs: Annotated[list[Input], Field(min_length=1, max_length=_MAX_TENSORS, fail_fast=True)]
    outputs: Annotated[list[_Output], Field(max_length=_MAX_TENSORS, fail_fast=True)] | None = None


def score(model: ServedModel, body: bytes) -> Call:
    request = _request_of_rows(_ScoreRequest, body, MAX_ROWS)

    def answer(by_output: OutputScores) -> Answer:
        lists = [scores.tolist() for scores in by_output.values()]
        tasks = model.predictor.job.tasks
        scores = dict(zip(tasks, lists, strict=True)) if tasks else lists[0]
        return Answer({"scores": scores, "bundle": model.bundle_id})

    return Call(request.rows, request.shared, len(request.rows), answer)


def recommend(model: ServedModel, body: bytes) -> RecommendRequest:
    return _request_of_rows(RecommendRequest, body, MAX_USERS)


def infer(model: ServedModel, body: bytes, name: str, json_length: str | None) -> Call:
    """Any binary tensors follow the first `json_length` bytes. An input of one row is shared."""
    json_bytes = _json_bytes(json_length, len(body))
    request = _validated(_InferRequest, _json_object(body[:json_bytes]))
    count = max((tensor.rows for tensor in request.inputs if tensor.rows != 1), default=1)
    _check_rows(count)
    binary = memoryview(body)[json_bytes:]
    columns = _columns(request.inputs, binary, count, model.predictor.columns.wanted)

    def answer(by_output: OutputScores) -> Answer:
        outputs = _outputs(request, by_output)
        content: dict[str, Any] = {
            "model_name": name,
            "model_version": "1",
            "outputs": outputs.descriptions,
        }
        if request.id:
            content["id"] = request.id
        content["parameters"] = {"bundle": model.bundle_id}
        return Answer(content, outputs.binary)

    return Call(columns.rows, columns.shared, count, answer)


def metadata(predictor: Predictor, name: str) -> dict[str, Any]:
    """The types are suggestions: any input may come in any type that its feature can read."""

    def tensor(name: str, datatype: str) -> dict[str, Any]:
        return {"name": name, "datatype": datatype, "shape": [-1]}

    encoder = predictor.encoder
    numeric = {field.column for field in encoder.fields if field.feature.holds_numbers}
    return {
        "name": name,
        "versions": ["1"],
        "platform": "ctrdist",
        "inputs": [
            tensor(column, "FP64" if column in numeric else "BYTES")
            for column in predictor.columns.wanted
        ],
        "outputs": [tensor(output, "FP32") for output in predictor.job.score_names],
    }


def _json_bytes(header: str | None, body_bytes: int) -> int:
    if header is None:
        return body_bytes
    if not (header.isdecimal() and len(header) < 20 and int(header) <= body_bytes):
        raise JobError(f"{JSON_LENGTH} must be a number of bytes, up to the body's {body_bytes:,}")
    return int(header)


def _json_object(text: bytes) -> dict[str, Any]:
    if len(text) > MAX_BRACKETS and text.count(b"[") + text.count(b"{") > MAX_BRACKETS:
        raise TooLarge(f"the body has more than the limit of {MAX_BRACKETS:,} opening brackets")
    try:
        if len(text) < _QUICK_BYTES:
            content = from_json(text)
        else:  # the parser holds the GIL, and collections would make that several times as long
            with _parsing, collector_paused():
                content = from_json(text)
    except ValueError as error:
        raise JobError(f"the body: Invalid JSON: {error}") from None
    if not isinstance(content, dict):
        raise JobError("the body must be a JSON object")
    return content


def _request_of_rows(kind: type[Body], body: bytes, most_rows: int) -> Body:
    """Too many rows are refused before any is validated."""
    content = _json_object(body)
    for key in content:
        if key not in kind.model_fields:
            *others, last = (f"`{name}`" for name in kind.model_fields)
            allowed = f"{', '.join(others)} and {last}"
            raise JobError(f"the body may have {allowed}, but has the key {key!r}")
    if isinstance(content.get("rows"), list):
        _check_rows(len(content["rows"]), most_rows)
    return _validated(kind, content)


def _validated(kind: type[Body], content: dict[str, Any]) -> Body:
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        raise JobError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def _check_rows(count: int, most: int = MAX_ROWS) -> None:
    if count > most:
        raise TooLarge(f"the request has {count:,} rows; the limit is {most:,}")


def _columns(
    inputs: Sequence[Input], binary: memoryview, count: int, wanted: Collection[str]
) -> _Columns:
    """The columns of `count` rows, and the shared values."""
    columns = _Columns(rows={}, shared={})
    exact_names = set(wanted)
    folded_names = set(map(fold, wanted))
    # The shape [rows, 0] takes no bytes, so only the model's own inputs are cut into rows.
    unread_column = [None] * count
    seen = set[str]()
    for tensor in inputs:
        values = tensor.values(binary)
        binary = binary[tensor.parameters.binary_data_size or 0 :]
        is_read = fold(tensor.name) in folded_names
        is_respelled = is_read and tensor.name not in exact_names
        key = fold(tensor.name) if is_respelled else tensor.name
        if key in seen:
            raise JobError(f"the input {tensor.name!r} is given twice")
        seen.add(key)
        if tensor.rows == count:
            columns.rows[tensor.name] = tensor.column(values) if is_read else unread_column
        elif tensor.rows == 1:
            columns.shared[tensor.name] = tensor.column(values)[0] if is_read else None
        else:
            raise JobError(f"the input {tensor.name!r} has {tensor.rows} rows, and another {count}")
    if binary:
        raise JobError(f"the body has {len(binary):,} bytes more than the inputs' sizes add up to")
    return columns


def _outputs(request: _InferRequest, scores: dict[str, np.ndarray]) -> _OutputTensors:
    descriptions = []
    binary = b""
    for output in request.outputs or [_Output(name=name) for name in scores]:
        values = scores.pop(output.name, None)
        if values is None:
            raise JobError(f"no output {output.name!r}; {suggestion(output.name, scores)}")
        description: dict[str, Any] = {
            "name": output.name,
            "datatype": "FP32",
            "shape": [len(values)],
        }
        is_binary = output.parameters.binary_data
        if is_binary is None:
            is_binary = request.parameters.binary_data_output
        if is_binary:
            description["parameters"] = {"binary_data_size": values.nbytes}
            binary += values.astype("<f4").tobytes()
        else:
            description["data"] = values.tolist()
        descriptions.append(description)
    return _OutputTensors(descriptions, binary)

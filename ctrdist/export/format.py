"""A bundle in storage: safetensors files of the head, the encoder, the tables and side tables."""

import hashlib
import os
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, field_serializer

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.errors import Damaged, JobError
from ctrdist.features.shares import Shares
from ctrdist.side.table import SideSpec
from ctrdist.stored.baseline import Baseline
from ctrdist.stored.formats import BUNDLE, DELTA
from ctrdist.stored.seal import read_sealed

MANIFEST = "bundle.json"
DELTA_MANIFEST = "delta.json"
HEAD = "head.safetensors"
ENCODER = "encoder.safetensors"
INDEX = "index.safetensors"
ONNX_FOLDER = "onnx"

Dtype = Literal["fp32", "fp16", "int8"]
Arrays = dict[str, np.ndarray]
Calibration = list[tuple[float, float]]
"""For each task, the slope and offset that correct its logit."""
FileName = Annotated[str, Field(pattern=r"^(onnx/)?\w[\w.-]*$")]
"""A name from a manifest, which can't lead out of the bundle's folder."""


class FileSignature(NamedTuple):
    size: int
    sha256: str


FileList = dict[FileName, FileSignature]


class TableShape(BaseModel):
    rows: int
    width: int
    shard_rows: int
    """The rows in each of the table's files but the last."""

    @property
    def starts(self) -> range:
        """The first row of each file."""
        return range(0, self.rows, self.shard_rows)


class BundleManifest(BaseModel):
    job: Job
    step: int
    dtype: Dtype
    tables: dict[str, TableShape]
    files: FileList
    shares: dict[str, Shares]
    """Each field's missing and unseen values in the validation split."""
    calibration: Calibration | None = None
    side: list[SideSpec]
    """Its side tables and histories."""
    baseline: Baseline | None

    @field_serializer("job")
    def _what_scoring_needs(self, job: Job) -> dict[str, Any]:
        """Leaves out the paths of rows, and how and where the model was trained.

        The seed stays, for a head that draws constants.
        """
        sections = {"run_dir", "task", "data", "features", "tasks", "model", "legacy", "retrieval"}
        unused = {
            "data": {"train", "valid", "test", "split", "join", "prepared_dir"},
            "model": {"init_from"},
        }
        tree = job.model_dump(mode="json", include=sections, exclude=unused)
        return tree | {"train": {"seed": job.train.seed}}

    @property
    def table_files(self) -> dict[str, list[str]]:
        """The names of each table's files, in the order of their rows."""
        return {
            name: [_table_file(number, part) for part in range(len(table.starts))]
            for number, (name, table) in enumerate(self.tables.items())
        }


class DeltaManifest(BaseModel):
    base: str
    """The `identity` of the bundle that the delta applies to."""
    base_name: str
    bundle: BundleManifest
    """The manifest of the patched bundle."""
    files: FileList
    onnx: bool


def identity(manifest: BundleManifest) -> str:
    """A hash of a bundle's weights, encoder and side tables."""
    # Stored deltas hold this hash, which is of the `repr` of plain tuples.
    files = sorted((name, tuple(file)) for name, file in without_onnx(manifest.files).items())
    return hashlib.sha256(repr(files).encode()).hexdigest()


def is_onnx(file: str) -> bool:
    return file.startswith(f"{ONNX_FOLDER}/")


def without_onnx(files: FileList) -> FileList:
    """The files that scoring needs. Users may move the ONNX model away."""
    return {name: file for name, file in files.items() if not is_onnx(name)}


def total_bytes(files: FileList) -> int:
    return sum(file.size for file in files.values())


def _table_file(table: int, part: int) -> str:
    return f"table-{table:03}-{part:05}.safetensors"


def packed(rows: np.ndarray, dtype: Dtype) -> Arrays:
    """One file's arrays. An int8 row is `weights · scale + offset`; widths 1 and 2 stay fp32."""
    if dtype == "fp16":
        if np.abs(rows).max() > np.finfo(np.float16).max:
            raise JobError("the tables hold numbers too large for fp16; export as fp32 or int8")
        return {"weights": rows.astype(np.float16)}
    width = rows.shape[1]
    int8_is_smaller = width + 8 < 4 * width  # a row's scale and offset take 8 bytes
    if dtype == "fp32" or not int8_is_smaller:
        return {"weights": rows}
    offset = rows.min(1, keepdims=True)
    scale = (rows.max(1, keepdims=True) - offset) / 255
    levels = (rows - offset) / np.where(scale > 0, scale, 1)
    weights = levels.round(out=levels).clip(0, 255, out=levels).astype(np.uint8)
    return {"weights": weights, "scale": scale, "offset": offset}


def is_bundle(uri: str) -> bool:
    return storage.exists(f"{uri}/{MANIFEST}")


def read_manifest(uri: str) -> BundleManifest:
    if not is_bundle(uri):
        if storage.exists(f"{uri}/{DELTA_MANIFEST}"):
            raise JobError(f"{uri} is a delta; `ctrdist patch` makes a bundle from it")
        raise JobError(f"{uri} is no bundle: it has no {MANIFEST}; `ctrdist export` makes one")
    return read_sealed(f"{uri}/{MANIFEST}", BundleManifest, BUNDLE, f"the bundle {uri}")


def read_delta_manifest(uri: str) -> DeltaManifest:
    file = f"{uri}/{DELTA_MANIFEST}"
    if not storage.exists(file):
        raise JobError(f"{uri} is no delta: it has no {DELTA_MANIFEST}; `export --since` makes one")
    return read_sealed(file, DeltaManifest, DELTA, f"the delta {uri}")


def signature(path: str) -> FileSignature:
    with open(path, "rb") as file:
        return FileSignature(os.path.getsize(path), hashlib.file_digest(file, "sha256").hexdigest())


def content_signature(content: bytes) -> FileSignature:
    return FileSignature(len(content), hashlib.sha256(content).hexdigest())


def check_files(folder: str, files: FileList, owner: str, contents: bool) -> None:
    """Checks sizes, and with `contents` checksums. Messages call the folder `owner`."""
    for name, expected in without_onnx(files).items():
        path = f"{folder}/{name}"
        if not os.path.isfile(path):
            raise Damaged(f"{owner} is damaged: {name} is gone")
        if os.path.getsize(path) != expected.size or (contents and signature(path) != expected):
            raise Damaged(f"{owner} is damaged: {name} is cut or altered")

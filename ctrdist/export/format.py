"""A bundle in storage: safetensors files of the head, the encoder and the tables' shards."""

import hashlib
import os
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, field_serializer

from ctrdist import storage
from ctrdist.config.job import Job
from ctrdist.errors import Damaged, JobError
from ctrdist.features.shares import Shares
from ctrdist.stored.formats import BUNDLE, DELTA
from ctrdist.stored.seal import read_sealed

DELTA_MANIFEST = "delta.json"
MANIFEST, HEAD, ENCODER = "bundle.json", "head.safetensors", "encoder.safetensors"
Dtype = Literal["fp32", "fp16", "int8"]
Arrays = dict[str, np.ndarray]
Calibration = list[tuple[float, float]]
"""For each task, the slope and offset that correct its logit."""
FileList = dict[Annotated[str, Field(pattern=r"^(onnx/)?\w[\w.-]*$")], tuple[int, str]]
"""The size and SHA-256 of each file."""


class TableShape(BaseModel):
    rows: int
    width: int
    shard_rows: int

    @property
    def starts(self) -> range:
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

    @field_serializer("job")
    def _what_scoring_needs(self, job: Job) -> dict[str, Any]:
        """No paths of rows, and nothing of how or where it was trained. The seed is there for a
        head that draws constants."""
        sections = {"run_dir", "task", "data", "features", "tasks", "model", "legacy"}
        unused = {
            "data": {"train", "valid", "test", "split", "prepared_dir"},
            "model": {"init_from"},
        }
        tree = job.model_dump(mode="json", include=sections, exclude=unused)
        return tree | {"train": {"seed": job.train.seed}}

    @property
    def shard_files(self) -> dict[str, list[str]]:
        return {
            name: [shard_file(number, shard) for shard in range(len(table.starts))]
            for number, (name, table) in enumerate(self.tables.items())
        }


class DeltaManifest(BaseModel):
    base: str
    """The `identity` of the bundle that the delta applies to."""
    base_name: str
    bundle: BundleManifest
    """That of the patched bundle."""
    files: FileList
    onnx: bool


def identity(manifest: BundleManifest) -> str:
    """A hash of a bundle's weights and encoder."""
    own = sorted(item for item in manifest.files.items() if not item[0].startswith("onnx/"))
    return hashlib.sha256(repr(own).encode()).hexdigest()


def shard_file(table: int, shard: int) -> str:
    return f"table-{table:03}-{shard:05}.safetensors"


def packed(rows: np.ndarray, dtype: Dtype) -> Arrays:
    """A shard's arrays. An int8 row is `weights · scale + offset`; widths 1 and 2 stay fp32."""
    if dtype == "fp16":
        if np.abs(rows).max() > np.finfo(np.float16).max:
            raise JobError("the tables hold numbers too large for fp16; export as fp32 or int8")
        return {"weights": rows.astype(np.float16)}
    if dtype == "fp32" or rows.shape[1] + 8 >= 4 * rows.shape[1]:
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
    if not storage.exists(file := f"{uri}/{DELTA_MANIFEST}"):
        raise JobError(f"{uri} is no delta: it has no {DELTA_MANIFEST}; `export --since` makes one")
    return read_sealed(file, DeltaManifest, DELTA, f"the delta {uri}")


def signature(path: str) -> tuple[int, str]:
    with open(path, "rb") as file:
        return os.path.getsize(path), hashlib.file_digest(file, "sha256").hexdigest()


def check_files(folder: str, files: FileList, name: str, contents: bool) -> None:
    """Checks sizes, and with `contents` checksums. Skips `onnx/`, which users may move away."""
    for file, (size, digest) in files.items():
        if file.startswith("onnx/"):
            continue
        if not os.path.isfile(path := f"{folder}/{file}"):
            raise Damaged(f"{name} is damaged: {file} is gone")
        if os.path.getsize(path) != size or (contents and signature(path)[1] != digest):
            raise Damaged(f"{name} is damaged: {file} is cut or altered")

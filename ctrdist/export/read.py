"""A bundle, checked and opened: the head in memory, and the tables mapped from disk."""

import fcntl
import hashlib
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ctrdist import storage
from ctrdist.export import format as stored
from ctrdist.features.encoder import Encoder
from ctrdist.model.network import Network
from ctrdist.model.pooling import StoredTable
from ctrdist.model.towers import Towers, network_of
from ctrdist.side.files import file_names, table_of
from ctrdist.side.table import SideTable

Files = dict[str, dict[str, Tensor]]
"""The tensors of each file."""


@dataclass(frozen=True)
class Bundle:
    manifest: stored.BundleManifest
    encoder: Encoder
    network: Network | Towers
    tables: dict[str, StoredTable]
    side: list[SideTable]
    index: stored.Arrays
    """Empty unless it has a large catalogue. See `score.index`."""


def open_bundle(uri: str, verify: bool = True, shared: bool = False) -> Bundle:
    """Without `verify`, the files' sizes are checked but not their checksums.

    A remote bundle is downloaded. With `shared`, this machine's processes share one cached copy.
    """
    manifest = stored.read_manifest(uri)
    if shared and not storage.is_local(uri):
        return _opened(manifest, _mapped_from_cache(uri, manifest))
    return _opened(manifest, mapped_files(uri, manifest.files, f"the bundle {uri}", verify))


def open_copy(uri: str) -> Bundle:
    """Opens a private copy, which later writes to the bundle's files can't reach."""
    manifest = stored.read_manifest(uri)
    with tempfile.TemporaryDirectory() as folder:
        storage.copy(uri, folder, stored.without_onnx(manifest.files))
        return _opened(manifest, mapped_files(folder, manifest.files, f"the bundle {uri}"))


def mapped_files(uri: str, files: stored.FileList, owner: str, verify: bool = True) -> Files:
    """Checks a folder's safetensors files, and maps them. A remote folder is downloaded."""
    if not storage.is_local(uri):
        with tempfile.TemporaryDirectory() as folder:  # mapped files stay readable once deleted
            storage.copy(uri, folder)
            return mapped_files(folder, files, owner, verify)
    stored.check_files(uri, files, owner, verify)
    return {name: _mapped(f"{uri}/{name}") for name in stored.without_onnx(files)}


def _mapped_from_cache(uri: str, manifest: stored.BundleManifest) -> Files:
    """The first process to take the lock downloads the bundle, and checks its contents."""
    owner = f"the bundle {uri}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ctrdist/bundles").expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    copy = cache / hashlib.sha256(uri.encode()).hexdigest()[:16]
    draft = copy.with_suffix(".draft")
    with copy.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stored.is_bundle(str(copy)) or stored.read_manifest(str(copy)) != manifest:
            shutil.rmtree(copy, ignore_errors=True)
            shutil.rmtree(draft, ignore_errors=True)
            storage.copy(uri, str(draft))
            stored.check_files(str(draft), manifest.files, owner, contents=True)
            draft.rename(copy)
        return mapped_files(str(copy), manifest.files, owner, verify=False)


def _opened(manifest: stored.BundleManifest, files: Files) -> Bundle:
    encoder = Encoder(manifest.job, as_arrays(files[stored.ENCODER]))
    network = network_of(manifest.job, encoder.layout).eval()
    network.load_state_dict(files[stored.HEAD])
    if manifest.calibration:
        network.calibration = torch.tensor(manifest.calibration).T
    tables: dict[str, StoredTable] = {
        table: [files[name] for name in names] for table, names in manifest.table_files.items()
    }
    index = as_arrays(files.get(stored.INDEX, {}))
    return Bundle(manifest, encoder, network, tables, side_tables(manifest, files), index)


def side_tables(manifest: stored.BundleManifest, files: Files) -> list[SideTable]:
    return [
        SideTable(spec, [table_of(as_arrays(files[name])) for name in names])
        for spec, names in zip(manifest.side, file_names(manifest.side), strict=True)
    ]


def as_arrays(tensors: dict[str, Tensor]) -> stored.Arrays:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _mapped(path: str) -> dict[str, Tensor]:
    """Tensors whose pages are read from the file as they are used."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}

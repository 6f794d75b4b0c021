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

Files = dict[str, dict[str, Tensor]]
"""The tensors of each file."""


@dataclass(frozen=True)
class Bundle:
    manifest: stored.BundleManifest
    encoder: Encoder
    network: Network
    tables: dict[str, StoredTable]


def open_bundle(uri: str, verify: bool = True, shared: bool = False) -> Bundle:
    """Without `verify`, the files' sizes are checked but not their checksums.

    A remote bundle is downloaded. With `shared`, this machine's processes share one cached copy.
    """
    manifest = stored.read_manifest(uri)
    if storage.is_local(uri) or not shared:
        return _opened(manifest, mapped_files(uri, manifest.files, f"the bundle {uri}", verify))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ctrdist/bundles").expanduser()
    cache.mkdir(parents=True, exist_ok=True)
    copy = cache / hashlib.sha256(uri.encode()).hexdigest()[:16]
    with copy.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stored.is_bundle(str(copy)) or stored.read_manifest(str(copy)) != manifest:
            for old in (copy, draft := copy.with_suffix(".draft")):
                shutil.rmtree(old, ignore_errors=True)
            storage.copy(uri, str(draft))
            stored.check_files(str(draft), manifest.files, f"the bundle {uri}", contents=True)
            draft.rename(copy)
        files = mapped_files(str(copy), manifest.files, f"the bundle {uri}", verify=False)
        return _opened(manifest, files)


def open_copy(uri: str) -> Bundle:
    """Opens a private copy, which later writes to the bundle's files can't reach."""
    manifest = stored.read_manifest(uri)
    with tempfile.TemporaryDirectory() as folder:
        storage.copy(uri, folder, [name for name in manifest.files if "/" not in name])
        return _opened(manifest, mapped_files(folder, manifest.files, f"the bundle {uri}"))


def mapped_files(uri: str, files: stored.FileList, name: str, verify: bool = True) -> Files:
    """Checks a folder's safetensors files, and maps them. A remote folder is downloaded."""
    if not storage.is_local(uri):
        with tempfile.TemporaryDirectory() as folder:  # mapped files stay readable once deleted
            storage.copy(uri, folder)
            return mapped_files(folder, files, name, verify)
    stored.check_files(uri, files, name, verify)
    return {file: _mapped(f"{uri}/{file}") for file in files if not file.startswith("onnx/")}


def _opened(manifest: stored.BundleManifest, files: Files) -> Bundle:
    encoder = Encoder(manifest.job, {key: t.numpy() for key, t in files[stored.ENCODER].items()})
    network = Network(manifest.job, encoder.layout).eval()
    network.load_state_dict(files[stored.HEAD])
    if manifest.calibration:
        network.calibration = torch.tensor(manifest.calibration).T
    shards = manifest.shard_files.items()
    return Bundle(manifest, encoder, network, {t: [files[f] for f in own] for t, own in shards})


def _mapped(path: str) -> dict[str, Tensor]:
    """Tensors whose pages are read from the file as they are used."""
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}

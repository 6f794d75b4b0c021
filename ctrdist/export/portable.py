"""A model's files as bytes, so that a `TrainedModel` can be pickled."""

from collections.abc import Mapping

from ctrdist import storage
from ctrdist.base.console import discard
from ctrdist.checkpoint.load import use_outcome
from ctrdist.errors import JobError
from ctrdist.export.format import MANIFEST, BundleManifest, is_bundle, read_manifest, without_onnx
from ctrdist.stored.run_folder import RunFolder


def model_files(path: str, opened: BundleManifest | None) -> dict[str, bytes]:
    """A bundle's files, or what a run needs to score and to export, by their names in a folder.

    `opened` is the manifest of the model in memory, as a bundle may have been replaced since.
    """
    if is_bundle(path):
        files = read_manifest(path).files
        if opened and files != opened.files:
            raise JobError(f"{path} now holds another model; load it again")
        return {name: storage.read(f"{path}/{name}") for name in [MANIFEST, *without_onnx(files)]}
    run = RunFolder(path)
    checkpoint_uri = use_outcome(path, lambda checkpoint: checkpoint.uri, discard)
    uris = [file.uri for file in (*storage.find(checkpoint_uri), *storage.find(run.side))]
    uris += filter(storage.exists, (run.result, run.profile, run.baseline, run.typical_users))
    return {uri.removeprefix(f"{path}/"): storage.read(uri) for uri in uris}


def write_files(folder: str, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        storage.write(f"{folder}/{name}", content, durable=False)

"""An export that is killed at any point can be run again, and then leaves nothing behind."""

import itertools
import multiprocessing
import os
import shutil
import signal

import pytest

from ctrdist import Predictor, api, storage
from ctrdist.errors import JobError
from ctrdist.export import format as stored
from ctrdist.export.publish import publishing
from ctrdist.export.scratch import scratch_folder
from ctrdist.stored.formats import BUNDLE
from ctrdist.stored.seal import write_sealed


@pytest.fixture(scope="module")
def built(trained, tmp_path_factory):
    """A delta, and a bundle with a stand-in for an ONNX model."""
    folder = tmp_path_factory.mktemp("built")
    api.export(trained / "run", folder / "delta", since=trained / "bundle")
    bundle = shutil.copytree(trained / "bundle", folder / "with_onnx")
    storage.write(f"{bundle}/onnx/model.onnx", b"graph")
    manifest = stored.read_manifest(str(bundle))
    manifest.files["onnx/model.onnx"] = stored.signature(f"{bundle}/onnx/model.onnx")
    write_sealed(f"{bundle}/bundle.json", manifest, BUNDLE)
    return folder


def publish(source, target, manifest=stored.MANIFEST):
    with publishing(str(target), manifest) as draft:
        shutil.copytree(source, draft)


def is_killed(change, source, target, manifest=stored.MANIFEST):
    """Publishes in a process that is killed before this move or deletion, counted from 0."""

    def run():
        changes = itertools.count()

        def deadly(function):
            def call(*arguments):
                if next(changes) == change:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*arguments)

            return call

        os.replace, os.rename, storage.remove = map(deadly, (os.replace, os.rename, storage.remove))
        publish(source, target, manifest)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*")}


@pytest.mark.parametrize("old", ["nothing", "an empty folder", "a bundle", "a bundle with ONNX"])
def test_the_rerun_of_a_killed_export_works_and_cleans_up(trained, built, tmp_path, old):
    bundles = {"a bundle": trained / "bundle", "a bundle with ONNX": built / "with_onnx"}
    new = trained / "bundle" if old == "a bundle with ONNX" else built / "with_onnx"
    for change in itertools.count():
        target = tmp_path / str(change) / "serve"
        if old in bundles:
            shutil.copytree(bundles[old], target)
        elif old == "an empty folder":
            target.mkdir(parents=True)
        if not is_killed(change, new, target):
            break
        publish(trained / "bundle", target)
        assert names_in(target) == names_in(trained / "bundle")
        assert os.listdir(target.parent) == ["serve"] and Predictor(target).manifest.step
    assert change > 0


def test_the_rerun_of_a_killed_delta_or_patch_works(trained, built, tmp_path):
    delta, patched = tmp_path / "delta", tmp_path / "patched"
    delta.mkdir()
    patched.mkdir()
    assert is_killed(4, built / "delta", delta, stored.DELTA_MANIFEST)
    assert is_killed(4, trained / "bundle", patched)
    with pytest.raises(JobError, match="is no bundle"):
        api.export(trained / "run", delta, overwrite=True)
    api.export(trained / "run", delta, since=trained / "bundle", overwrite=True)
    api.patch(trained / "bundle", delta, patched, overwrite=True)
    assert names_in(delta) == names_in(built / "delta")
    assert names_in(patched) == names_in(trained / "bundle")


def test_an_export_to_a_store_that_ends_before_its_manifest_is_run_again(trained, built, far_store):
    far_store.delay = 0
    far_store.before = lambda request: (
        403 if (request.method, request.key) == ("PUT", "serve/bundle.json") else None
    )
    with pytest.raises(OSError, match="AccessDenied"):
        publish(built / "with_onnx", "s3://far/serve")
    far_store.before = lambda request: None
    api.export(trained / "run", "s3://far/serve", overwrite=True)
    files = {name for name in names_in(far_store.bucket / "serve") if name != "onnx"}
    assert files == names_in(trained / "bundle")


def test_a_live_exports_folder_and_a_users_files_are_kept(trained, tmp_path):
    (target := tmp_path / "serve").mkdir()
    assert is_killed(4, trained / "bundle", target)
    mine = [target / "app.py", target / ".export-settings/new", tmp_path / ".export-20240101/lock"]
    for path in mine:
        storage.write(str(path), b"mine")
    with scratch_folder(str(target)) as inside, scratch_folder(str(tmp_path)) as beside:
        api.export(trained / "run", target, overwrite=True)
        assert os.path.isdir(inside) and os.path.isdir(beside)
    assert all(path.read_bytes() == b"mine" for path in mine)
    assert len(list(tmp_path.rglob(".export-*"))) == 2


def test_a_list_of_unfinished_files_cannot_name_one_outside_the_folder(trained, tmp_path):
    storage.write(f"{tmp_path}/mine", b"mine")
    storage.write_json(f"{tmp_path}/serve/.unfinished-bundle.json", ["../mine"])
    with pytest.raises(JobError, match="is damaged"):
        api.export(trained / "run", tmp_path / "serve", overwrite=True)
    assert (tmp_path / "mine").exists()

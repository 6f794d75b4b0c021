"""Whole files, in a store that is far away and sometimes fails."""

import errno
import hashlib
import itertools
import json
import shutil
import tracemalloc

import pytest
from pyarrow import fs

from ctrdist import storage
from ctrdist.config.data import Data
from ctrdist.errors import JobError, StoreError
from ctrdist.storage import files, places, s3, source

MIB = 2**20


@pytest.fixture(params=["disk", "far", "seaweed", "from_uri"])
def anywhere(request, tmp_path):
    if request.param == "far":
        return request.getfixturevalue("far_store") and "s3://far/folder"
    if request.param == "seaweed":
        return request.getfixturevalue("s3")
    return str(tmp_path) if request.param == "disk" else f"mock:///{tmp_path.name}"


def test_files_are_written_found_copied_and_removed(anywhere):
    names = ["a/day_10.gz", "a/day_2.gz", "a/x=1 %41/part", "a/_SUCCESS", "b/day_3.gz"]
    for name in names:
        storage.write(f"{anywhere}/{name}", name.encode())

    def found(pattern):
        return [f.uri.removeprefix(f"{anywhere}/") for f in storage.find(f"{anywhere}/{pattern}")]

    assert found("a") == ["a/day_2.gz", "a/day_10.gz", "a/x=1 %41/part"]
    assert found("*/day_?.gz") == found("**/day_[23].gz") == ["a/day_2.gz", "b/day_3.gz"]
    assert found("a/x=*") == found("?/*/part") == ["a/x=1 %41/part"]
    assert found("c/*") == found("a/day") == found("a/day_2.gz/*") == []
    storage.copy(f"{anywhere}/a", f"{anywhere}/c")
    storage.remove(f"{anywhere}/a")
    assert storage.children(anywhere) == ["b", "c"]
    assert storage.read(f"{anywhere}/c/x=1 %41/part") == b"a/x=1 %41/part"
    assert storage.read_json(f"{anywhere}/a/day_2.gz") is None


def test_a_folder_that_is_made_during_its_listing_is_listed(tmp_path, monkeypatch):
    class Racing:
        def get_file_info(self, selector):
            if (tmp_path / "new").exists():
                return fs.LocalFileSystem().get_file_info(selector)
            (tmp_path / "new/step-1").mkdir(parents=True)
            raise FileNotFoundError(selector.base_dir)

    monkeypatch.setattr("ctrdist.storage.listing.resolve", lambda uri: (Racing(), uri))
    assert storage.children(f"{tmp_path}/new") == ["step-1"]


@pytest.mark.parametrize("size", [10, 20 * MIB])
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_old_file(anywhere, size, failure):
    storage.write(uri := f"{anywhere}/file", b"old")
    with pytest.raises(failure), storage.writing(uri) as file:
        file.write(bytes(size))
        raise failure
    assert storage.read(uri) == b"old" and storage.children(anywhere) == ["file"]
    storage.write(uri, content := bytes(range(256)) * (size // 256))
    assert storage.read(uri) == content


def test_a_refused_part_leaves_the_old_object_and_no_parts(far_store, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    storage.write("s3://far/file", b"old")
    far_store.before = lambda request: 500 * (request.query.get("partNumber") == "2")
    with pytest.raises(StoreError, match="can't write s3://far/file"):
        storage.write("s3://far/file", bytes(40 * MIB))
    assert storage.read("s3://far/file") == b"old" and not list(far_store.uploads.iterdir())


def test_an_upload_waits_for_a_slow_store(far_store, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", MIB)
    far_store.least_part, far_store.delay, block = MIB, 0.1, bytes(MIB)
    storage.write("s3://far/first", b"")
    tracemalloc.start()
    with storage.writing("s3://far/file") as file:
        for _ in range(100):
            file.write(block)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (far_store.bucket / "file").stat().st_size == 100 * MIB
    assert peak < 30 * MIB and far_store.most_at_once > 4  # the store's own copies count too


@pytest.fixture
def small_parts(far_store, monkeypatch):
    monkeypatch.setattr(s3, "PART_BYTES", 16)
    far_store.least_part = 16


@pytest.mark.parametrize("size", [0, 5, 50])
def test_a_bucket_with_object_lock_gets_its_checksums(far_store, small_parts, size):
    far_store.is_locked = True
    storage.write("s3://far/file", bytes(size))
    assert storage.read("s3://far/file") == bytes(size)


def test_an_upload_whose_last_answer_was_lost_has_succeeded(far_store, small_parts):
    far_store.completions_to_lose = 1
    storage.write("s3://far/file", bytes(50))
    assert storage.read("s3://far/file") == bytes(50) and not far_store.completions_to_lose


def test_an_upload_that_was_aborted_does_not_pass_for_the_earlier_object(far_store, small_parts):
    storage.write("s3://far/file", bytes(50))

    def abort(request):
        if request.method == "POST" and "uploadId" in request.query:
            shutil.rmtree(far_store.uploads / request.query["uploadId"])

    far_store.before = abort
    with pytest.raises(OSError, match="NoSuchUpload"):
        storage.write("s3://far/file", b"x" * 50)


def test_parts_grow_so_that_the_largest_object_fits(far_store, monkeypatch):
    sizes = (s3.PART_BYTES << number // s3.PARTS_PER_SIZE for number in itertools.count())
    parts = next(n for n, total in enumerate(itertools.accumulate(sizes), 1) if total >= 5 * 2**40)
    assert parts <= 10_000 and s3.PART_BYTES << parts // s3.PARTS_PER_SIZE <= 5 * 2**30
    monkeypatch.setattr(s3, "PART_BYTES", 16)
    monkeypatch.setattr(s3, "PARTS_PER_SIZE", 2)
    far_store.least_part, far_store.most_parts, far_store.delay = 16, 20, 0
    storage.write("s3://far/file", content := hashlib.shake_128().digest(30_000))
    assert storage.read("s3://far/file") == content


@pytest.mark.parametrize("client", ["s3", "any store"])
def test_a_file_that_is_being_replaced_is_read_whole(far_store, monkeypatch, client):
    versions = ({"notes": ["x"] * count} for count in (1, 50, 2))

    def replace(request=None):
        if (not request or request.method == "GET") and (content := next(versions, None)):
            (far_store.folder / "draft").write_text(json.dumps(content))
            (far_store.folder / "draft").replace(far_store.bucket / "status.json")

    replace()
    far_store.before = replace
    if client == "any store":
        monkeypatch.setattr(files, "s3", type("NoS3", (), {"names": lambda uri: False}))
    assert len(storage.read_json("s3://far/status.json")["notes"]) in (50, 2)


def test_a_glob_lists_only_its_prefix(far_store):
    far_store.page = 2
    for name in [
        "day_1.gz",
        "day_2.gz",
        "day_3.gz",
        *(f"{a}{n}" for a in ("x", "day_/") for n in range(50)),
    ]:
        (far_store.bucket / name).parent.mkdir(exist_ok=True)
        (far_store.bucket / name).write_text("row")
    found = storage.find("s3://far/day_?.gz")
    assert far_store.keys_listed == 4
    assert found == [file for file in storage.find("s3://far") if file.uri.endswith(".gz")]


def test_every_request_outlasts_an_outage(far_store):
    def source_content():
        with storage.Source("s3://far/a/file") as opened:
            return b"".join(opened.blocks())

    far_store.before = lambda request: 503 * (far_store.refused < 4)
    for act, expected in (
        (lambda: storage.write("s3://far/a/file", b"new"), None),
        (lambda: storage.read("s3://far/a/file"), b"new"),
        (source_content, b"new"),
        (lambda: len(storage.find("s3://far/a/f*")), 1),
    ):
        far_store.refused = 0
        assert act() == expected and far_store.refused == 4


@pytest.mark.parametrize(("status", "passing"), [(503, True), (403, False)])
def test_only_a_failure_that_may_pass_is_a_store_error(far_store, monkeypatch, status, passing):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    far_store.before = lambda request: status
    with pytest.raises(OSError, match="can't write s3://far/file") as failure:
        storage.write("s3://far/file", b"")
    assert isinstance(failure.value, StoreError) == passing
    assert far_store.refused == 1 + passing


def test_a_disk_that_fails_is_no_fault_of_the_file():
    """Linux answers a read of this file's first page with EIO."""
    with (
        pytest.raises(StoreError) as failure,
        source.decoding("/proc/self/mem", JobError) as opened,
    ):
        opened.stream().read(10)
    assert failure.value.__cause__.errno == errno.EIO


@pytest.mark.parametrize(
    ("uri", "kind", "path"),
    [
        ("gs://bucket/day_?.gz", fs.GcsFileSystem, "bucket/day_?.gz"),
        ("abfs://logs@account.dfs.core.windows.net/a b", fs.AzureFileSystem, "logs/a b"),
        ("abfs://account.blob.core.windows.net/logs/a", fs.AzureFileSystem, "logs/a"),
    ],
)
def test_a_uri_names_one_of_arrows_stores(monkeypatch, uri, kind, path):
    monkeypatch.setenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", "http://127.0.0.1:1")
    system, found = places.resolve(Data(train=uri).train[0])
    assert isinstance(system, kind) and found == path


def test_an_unknown_store_is_refused():
    with pytest.raises(JobError, match="can't open the store nosuch://host/"):
        storage.find("nosuch://host/rows")

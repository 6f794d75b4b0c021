"""A run that has lost its lease in an object store stops, and leaves the folder to the new one."""

import itertools
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctrdist import api, storage
from ctrdist.errors import JobError, RunError, StoreError
from ctrdist.launch import lease
from ctrdist.launch.lock import locked
from ctrdist.train.status import Status
from tests.jobs import make_job

RIVAL = json.dumps({"holder": "process 7 on elsewhere", "token": "other", "time": 0}).encode()
LOST = "lost its lease on s3://.*: process 7 on elsewhere has taken it over"
RUN = "s3://far/run"


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.4)
    monkeypatch.setattr(lease, "_TRUSTED_SHARE", 0)


@pytest.fixture
def far_store(far_store):
    far_store.delay = 0
    return far_store


@pytest.fixture(params=["kept", "ignored", "refused", "SeaweedFS"])
def run_dir(request):
    """In each kind of store, by what it does with a request's conditions."""
    if request.param == "SeaweedFS":
        return request.getfixturevalue("s3")
    request.getfixturevalue("far_store").conditions = request.param
    return RUN


def take_over(far_store):
    with far_store.changing:
        storage.write(f"{far_store.bucket}/run/lock", RIVAL)


@pytest.mark.parametrize("store", ["far_store", "s3"])
def test_a_conditional_change_needs_the_version_that_was_read(request, store):
    place = request.getfixturevalue(store)
    uri = f"{place if store == 's3' else RUN}/file"
    storage.replace_version(uri, None, b"first")
    storage.replace_version(uri, None, b"late")
    first = storage.read_version(uri)
    assert first.content == b"first"
    storage.replace_version(uri, first, b"second")
    storage.replace_version(uri, first, b"late")
    storage.remove_version(uri, first)
    second = storage.read_version(uri)
    assert second.content == b"second"
    storage.remove_version(uri, second)
    storage.replace_version(uri, second, b"late")
    assert storage.read_version(uri) is None


def test_a_holder_writes_and_then_frees_the_folder(run_dir):
    with locked(run_dir, print):
        storage.write(f"{run_dir}/file", b"mine")
    assert storage.children(run_dir) == ["file"]


def test_a_stalled_holder_changes_nothing_once_another_has_the_lease(run_dir, monkeypatch):
    monkeypatch.setattr(lease, "_RENEWALS", 1e-3)
    with pytest.raises(RunError, match=LOST), locked(run_dir, print):
        storage.write(f"{run_dir}/file", b"before")
        storage.write(f"{run_dir}/lock", RIVAL)
        storage.write(f"{run_dir}-beside/file", b"free")
        with pytest.raises(storage.Fenced):
            storage.remove(f"{run_dir}/file")
        storage.write(f"{run_dir}/file", b"after")
    assert storage.read(f"{run_dir}/file") == b"before"
    assert storage.read(f"{run_dir}/lock") == RIVAL


@pytest.mark.parametrize("method", ["PUT", "DELETE"])
def test_a_renewal_or_release_that_arrives_late_leaves_the_new_lock(far_store, method):
    taken = threading.Event()

    def before(request):
        if (request.method, request.key) == (method, "run/lock") and not taken.is_set():
            take_over(far_store)
            taken.set()

    claim = lease.Claim(RUN, "me")
    claim.write_over(None)
    far_store.before = before
    claim.renew()
    claim.release()
    assert taken.is_set() and storage.read(f"{RUN}/lock") == RIVAL


def test_of_two_runs_that_both_find_no_lock_one_is_refused(far_store):
    both_looked, first_holds, ended = threading.Barrier(2), threading.Event(), threading.Event()
    writes = itertools.count()

    def before(request):
        number = next(writes) if request.method == "PUT" else 2
        if number < 2:
            both_looked.wait(30)
        if number == 1:
            first_holds.wait(30)

    def run():
        try:
            with locked(RUN, print):
                if not first_holds.is_set():
                    first_holds.set()
                    ended.wait(30)
        except JobError as error:
            return str(error)
        finally:
            ended.set()
        return "held"

    far_store.before = before
    with ThreadPoolExecutor(2) as pool:
        held, refused = sorted(pool.map(lambda _: run(), range(2)))
    assert held == "held" and "is in use by process" in refused


def test_a_write_that_waits_out_an_outage_looks_at_the_lease_again(far_store):
    def before(request):
        if request.key == "run/manifest.json" and not far_store.refused:
            take_over(far_store)
            return 503

    far_store.before = before
    with pytest.raises(RunError, match=LOST), locked(RUN, print):
        storage.write(f"{RUN}/manifest.json", b"stale")
    assert storage.children(RUN) == ["lock"]


def test_an_outage_that_outlasts_the_lease_ends_no_run_without_a_rival(far_store):
    with locked(RUN, print):
        far_store.go_down(3 * lease.LEASE_SECONDS)
        storage.write(f"{RUN}/file", b"mine")
    assert far_store.refused and storage.children(RUN) == ["file"]


def test_nothing_is_written_while_the_lock_cannot_be_read(far_store, monkeypatch):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with locked(RUN, print):
        far_store.before = lambda request: 503 if request.key == "run/lock" else None
        with pytest.raises(StoreError, match="run/lock"):
            storage.write(f"{RUN}/file", b"unsure")
    assert storage.children(RUN) == ["lock"]


def test_a_worker_with_a_copy_of_the_fence_stops_once_the_run_has_ended(far_store):
    with locked(RUN, print):
        fences = pickle.loads(pickle.dumps(storage.fences_around(RUN)))
    with storage.fenced(fences), pytest.raises(storage.Fenced, match="its lock was removed"):
        storage.write(f"{RUN}/file", b"orphan")


def test_a_users_file_named_lock_is_kept(far_store):
    storage.write(f"{RUN}/lock", b"mine")
    with pytest.raises(JobError, match="would replace"), locked(RUN, print):
        pass
    assert storage.read(f"{RUN}/lock") == b"mine"


def test_training_is_asked_to_stop_without_waiting_for_its_next_save(far_store):
    status = Status(RUN)
    with pytest.raises(RunError, match=LOST), locked(RUN, print):
        take_over(far_store)
        with status.published():
            pass
    assert status.stop_asked and storage.children(RUN) == ["lock"]


def test_training_ends_and_saves_no_more(tmp_path, far_store):
    """The lease goes while the first checkpoint is committed."""

    def before(request):
        if request.method == "PUT" and request.key.endswith("manifest.json"):
            take_over(far_store)

    far_store.before = before
    changes = {"run_dir": RUN, "train.epochs": 10, "checkpoint.every_steps": 5}
    with pytest.raises(RunError, match=LOST):
        api.train(make_job(tmp_path, changes | {"data.valid": None}))
    assert storage.children(f"{RUN}/checkpoints") == ["step-000000005"]
    assert storage.read(f"{RUN}/lock") == RIVAL and not storage.exists(f"{RUN}/result.json")

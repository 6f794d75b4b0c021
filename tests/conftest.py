import os
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from hypothesis import settings

from ctrdist import api, cli, storage
from tests.far_store import FarStore
from tests.jobs import make_job, train
from tests.ranks import TWO

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# A shell starts a background job with SIGINT ignored, and tests of interrupts would then hang.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Ray runs its workers at a low priority, so the tests that run beside them would starve them.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that start Ray run one after another, beside the others."""
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


@pytest.fixture
def command(capsys):
    """Runs `ctrdist` in this process, and gives its exit status and all that it printed."""

    def run(*arguments):
        status = cli.main([str(argument) for argument in arguments])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run, with its bundle in `bundle` beside it. Tests leave both as they are."""
    folder = tmp_path_factory.mktemp("trained")
    cross = {"kind": "cross", "columns": ["user", "age"], "hash_size": 50}
    job = make_job(folder, {"features.user_age": cross, "train.epochs": 3}, rows=1000)
    train(job, TWO)
    api.export(job.run_dir, folder / "bundle")
    return folder


@pytest.fixture(scope="session")
def real_data():
    if not (folder := os.environ.get("CTRDIST_TEST_DATA")):
        pytest.skip("CTRDIST_TEST_DATA names no folder of real data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """SeaweedFS on loopback. Gives the environment that leads a client there and nowhere else."""
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH")
    folder, listeners = tmp_path_factory.mktemp("s3"), []
    arguments = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    arguments += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-s3.port.iceberg=0"]
    for part in ("master", "volume", "filer", "s3"):
        for kind in ("port.grpc", "port"):
            listeners.append(socket.create_server(("127.0.0.1", 0)))
            arguments.append(f"-{part}.{kind}={listeners[-1].getsockname()[1]}")
    environment = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{listeners[-1].getsockname()[1]}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret-0123",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    for listener in listeners:
        listener.close()
    with open(folder / "log", "w") as log:
        server = subprocess.Popen(arguments, env=os.environ | environment, stdout=log, stderr=log)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in environment.items():
                patch.setenv(name, value)
            _make_bucket(environment, server, folder / "log")
        yield environment
    finally:
        server.kill()
        server.wait()


def _make_bucket(environment, server, log):
    from pyarrow import fs

    options = {"endpoint_override": environment["AWS_ENDPOINT_URL"], "region": "us-east-1"}
    keys = environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
    system = fs.S3FileSystem(
        access_key=keys[0], secret_key=keys[1], allow_bucket_creation=True, **options
    )
    while server.poll() is None:
        try:
            system.create_dir("bucket")
            return storage.write("s3://bucket/ready", b"yes")
        except OSError:
            time.sleep(0.5)
    pytest.fail(log.read_text())


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path):
    for name, value in s3_server.items():
        monkeypatch.setenv(name, value)
    return f"s3://bucket/{tmp_path.name}"


@pytest.fixture
def far_store(tmp_path_factory, monkeypatch):
    """Serves `s3://far`, which is the folder `far_store.bucket`."""
    with FarStore(tmp_path_factory.mktemp("store")) as store:
        store.bucket = store.folder / "far"
        store.bucket.mkdir()
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        yield store

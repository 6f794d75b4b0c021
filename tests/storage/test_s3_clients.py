"""Arrow and boto3 reach the same store as the same user, however that is set."""

import json
import os
from datetime import UTC, datetime, timedelta

import pytest

from ctrdist import storage
from ctrdist.storage import s3_clients

URI = "s3://far/file"


@pytest.fixture
def store(far_store, tmp_path, monkeypatch):
    """With no settings in the environment but the place of the test's own files."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("BOTO_CONFIG", str(tmp_path / "boto"))
    far_store.url, far_store.delay = far_store.environment["AWS_ENDPOINT_URL"], 0
    (far_store.bucket / "file").write_bytes(b"rows")
    return far_store


@pytest.fixture
def profile(store, tmp_path, monkeypatch):
    def write(*lines):
        (tmp_path / "config").write_text(
            "\n".join(["[profile work]", f"endpoint_url = {store.url}", *lines])
        )
        monkeypatch.setenv("AWS_PROFILE", "work")

    return write


def signers(store):
    """Reads with both clients, and gives the keys and the regions that they signed with."""
    assert s3_clients.current_access().endpoint == store.url  # before any request is sent
    storage.exists(URI)
    storage.read(URI)
    store.signers.clear()
    with storage.Source(URI) as source:
        assert source.read_at(4, 0) == storage.read(URI) == b"rows"
    assert len(store.signers) == 3
    return set(store.signers)


@pytest.mark.parametrize("endpoint", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
@pytest.mark.parametrize("region", ["AWS_REGION", "AWS_DEFAULT_REGION"])
def test_both_read_the_environment(store, monkeypatch, endpoint, region):
    keys = {"AWS_ACCESS_KEY_ID": "mine", "AWS_SECRET_ACCESS_KEY": "secret"}
    for name, value in (keys | {endpoint: store.url, region: "eu-west-1"}).items():
        monkeypatch.setenv(name, value)
    assert signers(store) == {("mine", "eu-west-1")}


def test_both_read_a_profile(store, profile):
    profile("region = eu-north-1", "aws_access_key_id = work", "aws_secret_access_key = secret")
    assert signers(store) == {("work", "eu-north-1")}


@pytest.mark.parametrize("may_list", [True, False])
def test_each_bucket_is_asked_in_its_own_region(store, profile, monkeypatch, may_list):
    profile("aws_access_key_id = work", "aws_secret_access_key = secret")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    store.regions = {"far": "eu-west-1", "near": "us-west-2"}
    store.before = lambda request: 403 * (not request.key and not may_list)
    assert signers(store) == {("work", "eu-west-1")}
    (store.folder / "near").mkdir()
    storage.write("s3://near/other", b"new")
    assert storage.exists("s3://near/other") and store.signers[-1] == ("work", "us-west-2")


def test_an_open_file_outlasts_its_credentials(store, profile, tmp_path):
    def issue(key):
        soon = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
        keys = {"AccessKeyId": key, "SecretAccessKey": "secret", "SessionToken": "token"}
        (tmp_path / "keys").write_text(json.dumps(keys | {"Version": 1, "Expiration": soon}))

    profile(f"credential_process = cat {tmp_path}/keys")
    issue("first")
    assert signers(store) == {("first", "us-east-1")}
    with storage.Source(URI) as source:
        issue("second")
        store.signers.clear()
        assert source.read_at(4, 0) == b"rows"
        assert set(store.signers) == {("second", "us-east-1")}
        issue("third")
        (store.bucket / "file").write_bytes(b"other rows")
        with pytest.raises(OSError, match="s3://far/file: it has changed"):
            source.read_at(4, 0)


def test_without_credentials_both_are_anonymous_and_a_refusal_says_so(store, profile):
    profile()
    assert signers(store) == {None}
    store.before = lambda request: 403
    with pytest.raises(OSError, match="no AWS credentials were found"):
        storage.write(URI, b"")


def test_a_missing_profile_is_named(store, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", store.url)
    monkeypatch.setenv("AWS_PROFILE", "misspelt")
    for act in (storage.read, storage.exists, storage.remove):
        with pytest.raises(OSError, match=r"s3://far/file: .*\(misspelt\) could not be found"):
            act(URI)

"""The two clients of S3. boto3 alone reads the user's settings, and Arrow is told what it found.

Left to itself, Arrow would miss a profile's endpoint or role, and so use another store or identity.
"""

import functools
import os
import threading
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyarrow import fs

_DEFAULT_ATTEMPTS = 12
"""With the back-off, they outlast an outage of about a minute."""
_CONNECT_SECONDS = 5
_READ_SECONDS = 30
_creating = threading.Lock()
"""So that threads share one session, and its credentials are fetched once."""


class AccessKeys(NamedTuple):
    access_key: str
    secret_key: str
    session_token: str | None


@dataclass(frozen=True, eq=False)
class Access:
    """How this process reaches S3."""

    client: Any
    """boto3's. It follows a bucket to its region by itself."""
    credentials: Any
    """botocore's, which renew themselves. None if there are none, and requests are anonymous."""
    endpoint: str | None
    """None for Amazon's."""
    bucket_in_host: bool
    certificates: str | None

    def keys(self) -> AccessKeys | None:
        """They are valid for some minutes at least."""
        if not self.credentials:
            return None
        frozen = self.credentials.get_frozen_credentials()
        return AccessKeys(frozen.access_key, frozen.secret_key, frozen.token)


def attempts() -> int:
    return max(1, int(os.environ.get("AWS_MAX_ATTEMPTS") or _DEFAULT_ATTEMPTS))


def current_access() -> Access:
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _creating:
        return _access(variables)


@functools.cache
def _access(variables: tuple[tuple[str, str], ...]) -> Access:
    import boto3
    import botocore.session
    from botocore.config import Config

    environment = dict(variables)
    settings = botocore.session.get_session()
    # boto3 knows this variable only as AWS_DEFAULT_REGION.
    region = environment.get("AWS_REGION") or settings.get_config_variable("region") or "us-east-1"
    session = boto3.Session(botocore_session=settings, region_name=region)
    credentials = session.get_credentials()
    config = Config(
        connect_timeout=_CONNECT_SECONDS,
        read_timeout=_READ_SECONDS,
        max_pool_connections=32,
        retries={"total_max_attempts": 1},
        signature_version=None if credentials else botocore.UNSIGNED,
        # Many stores that speak S3 refuse the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    named = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL")
    with_scheme = f"https://{named}" if named and "://" not in named else None
    client = session.client("s3", endpoint_url=with_scheme, config=config)
    amazons = session.client(
        "s3", config=config.merge(Config(ignore_configured_endpoint_urls=True))
    )
    endpoint = client.meta.endpoint_url
    return Access(
        client=client,
        credentials=credentials,
        endpoint=None if endpoint == amazons.meta.endpoint_url else endpoint,
        bucket_in_host=(client.meta.config.s3 or {}).get("addressing_style") == "virtual",
        certificates=settings.get_config_variable("ca_bundle"),
    )


@functools.lru_cache(maxsize=32)
def arrow_client(access: Access, keys: AccessKeys | None, region: str) -> fs.FileSystem:
    """It can't renew its keys, so new keys get a new one."""
    return fs.S3FileSystem(
        **(keys._asdict() if keys else {"anonymous": True}),
        region=region,
        endpoint_override=access.endpoint,
        force_virtual_addressing=access.bucket_in_host,
        tls_ca_file_path=access.certificates,
        connect_timeout=_CONNECT_SECONDS,
        request_timeout=_READ_SECONDS,
        # The "standard" strategy has a quota, which many requests at a time use up in seconds.
        retry_strategy=fs.AwsDefaultS3RetryStrategy(attempts()),
    )

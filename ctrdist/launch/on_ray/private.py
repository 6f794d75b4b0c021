"""The three things that ctrdist needs of Ray and that Ray has no public API for.

`tests/launch/on_ray/test_private.py` checks them, on each of `VERSIONS`.
"""

from pathlib import Path
from typing import Any

import psutil
import ray
import yaml

VERSIONS = ("2.60", "2.61")
"""The minor versions of Ray that ctrdist takes, as in pyproject.toml."""

HEAD_RESOURCE = "node:__internal_head__"
"""Marks the head node, where the autoscaler runs."""


def never_start_the_dashboard() -> None:
    """Even with `include_dashboard=False` and usage statistics off, `ray.init` starts a part of
    the dashboard that calls cloud metadata addresses.

    This can't be undone, so it is only for the process that hosts an embedded cluster.
    """
    from ray._private import services

    if not hasattr(services, "start_api_server"):
        raise RuntimeError(f"ctrdist takes Ray {' or '.join(VERSIONS)}")
    services.start_api_server = lambda *arguments, **options: ("", None)  # no URL, and no process


def reread_environment() -> None:
    """Ray 2.60 reads RAY_AUTH_MODE as it is imported, which the user's program may have done.
    Without this, such a program could not join an embedded cluster, which takes a token."""
    ray._config.initialize("")


def autoscaler_settings(gcs_address: str) -> dict[str, Any] | None:
    """The autoscaler's configuration, found through its command line. Run this on the head.

    It is {} if the cluster has a fixed size, and None if the autoscaler can't be seen, as KubeRay's
    can't. The limits in it let a job that can never start be refused.
    """
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        is_autoscaler = any("autoscaler" in word and word.endswith("/monitor.py") for word in words)
        if is_autoscaler and f"--gcs-address={gcs_address}" in words:
            return _settings_named_in(words)
    return None


def _settings_named_in(command_line: list[str]) -> dict[str, Any]:
    for word in command_line:
        option, _, path = word.partition("=")
        if option == "--autoscaling-config":
            return dict(yaml.safe_load(Path(path).expanduser().read_text()))
    return {}

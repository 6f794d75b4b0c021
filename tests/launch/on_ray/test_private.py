"""The promises that rest on private parts of Ray. CI runs these on each version that we take."""

import ipaddress
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import ray
from packaging.requirements import Requirement

import ctrdist
from ctrdist.launch.on_ray import private

ROOT = Path(__file__).parents[3]

# Loopback is its only device. It has an outward address and a route, so that Ray finds one.
NAMESPACE = [
    *("unshare", "--net", "--map-root-user", "sh", "-c"),
    "ip link set lo up && ip address add 192.0.2.1/32 dev lo"
    ' && ip route add default dev lo src 192.0.2.1 && exec "$@"',
    "sh",
]

# Each Python process runs this first. It records an HTTP call to another host, and stops it.
SITECUSTOMIZE = """
import os, sys

def refuse(event, arguments):
    if event == "http.client.connect" and arguments[1] not in ("127.0.0.1", "localhost"):
        with open(os.environ["CALLS"], "a") as file:
            print(arguments[1], file=file)
        raise ConnectionRefusedError

sys.addaudithook(refuse)
"""

OBSERVE = """
import json, os, psutil, ray
from ctrdist.config.job import Resources
from ctrdist.launch.on_ray import private
from ctrdist.launch.on_ray.cluster import connected
from ctrdist.launch.on_ray.nodes import live_nodes

def on_the_node():
    return {
        "version": ray.__version__,
        "auth_mode": os.environ["RAY_AUTH_MODE"],
        "autoscaler": private.autoscaler_settings(ray.get_runtime_context().gcs_address),
    }

def title(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""

with connected(Resources()):
    seen = ray.get(ray.remote(on_the_node).remote())
    processes = psutil.Process().children(recursive=True)
    running = [process for process in processes if title(process)]
    seen |= {
        "resources": live_nodes()[0].resources,
        "titles": [title(process) for process in processes],
        "listening": [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"],
        "in_our_group": [title(p) for p in running if os.getpgid(p.pid) == os.getpgrp()],
    }
_, alive = psutil.wait_procs(processes, timeout=3)
seen["left_behind"] = [title(process) for process in alive if title(process)]
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def embedded(tmp_path_factory):
    """What was seen of an embedded cluster, from its start to its end."""
    if not shutil.which("ip") or subprocess.run([*NAMESPACE, "true"]).returncode != 0:
        pytest.skip("needs iproute2, and the right to make a network namespace")
    folder = tmp_path_factory.mktemp("embedded")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    calls = folder / "calls"
    calls.touch()
    variables = {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path]), "CALLS": str(calls)}
    variables["RAY_AUTH_MODE"] = "disabled"  # as the program has it when it imports Ray
    printed = subprocess.check_output(
        [*NAMESPACE, sys.executable, "-c", OBSERVE], env=os.environ | variables, timeout=300
    )
    return json.loads(printed) | {"calls": calls.read_text().split()}


@pytest.mark.ray
def test_an_embedded_cluster_calls_no_other_host_and_starts_no_dashboard(embedded):
    assert embedded["calls"] == []
    assert any("raylet" in title for title in embedded["titles"])
    assert not any("dashboard.py" in title for title in embedded["titles"])


@pytest.mark.ray
def test_an_embedded_cluster_listens_on_loopback_only_and_takes_a_token(embedded):
    assert embedded["auth_mode"] == "token"
    addresses = {ipaddress.ip_address(ip.removeprefix("::ffff:")) for ip in embedded["listening"]}
    assert addresses and all(address.is_loopback for address in addresses)


@pytest.mark.ray
def test_an_embedded_cluster_gets_none_of_our_signals_and_leaves_no_process(embedded):
    assert embedded["in_our_group"] == []
    assert embedded["left_behind"] == []


@pytest.mark.ray
def test_workers_run_the_drivers_version_of_ray(embedded):
    assert embedded["version"] == ray.__version__


@pytest.mark.ray
def test_the_head_and_its_autoscaler_are_found(embedded):
    """`test_scaling` has an autoscaler with limits."""
    assert private.HEAD_RESOURCE in embedded["resources"]
    assert embedded["autoscaler"] == {}
    services = Path(ray.__file__).parent / "_private/services.py"
    assert '"--autoscaling-config=' in services.read_text()


def test_only_the_dashboard_would_call_cloud_metadata_addresses():
    calls = re.compile(r"get_(cluster_config_to_report|cloud_from_metadata_requests)\(")
    callers = {
        path.name
        for path in Path(ray.__file__).parent.rglob("*.py")
        if "autoscaler" not in path.parts and calls.search(path.read_text())
    }
    assert callers == {"usage_lib.py", "usage_stats_head.py"}


def test_no_other_file_uses_a_private_name_of_ray():
    private_name = re.compile(r"\bray(\.\w+)*\._[a-z]|from ray\S* import _|[(,]\s*_[a-z]\w*=")
    users = [
        path.name
        for path in (Path(ctrdist.__file__).parent / "launch").rglob("*.py")
        if private_name.search(path.read_text())
    ]
    assert users == ["private.py"]


def test_the_package_and_submit_take_the_same_versions():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = {r.name: r for r in map(Requirement, project["dependencies"])}
    minors = [f"2.{minor}" for minor in range(200)]
    taken = [minor for minor in minors if f"{minor}.99" in requirements["ray"].specifier]
    assert tuple(taken) == private.VERSIONS

"""A Ray cluster with a head and no worker, whose real autoscaler starts nodes as processes."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

_HEAD = "f" * 51 + "0" * 5  # the id that Ray's provider of local nodes expects
_STORE_BYTES = 400_000_000
_PROVIDER = """
import uuid
from ray._private import ray_constants
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

class Provider(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, *arguments):
        # As on a machine of its own, a node unpacks a submitted job in a folder of its own.
        ray_constants.DEFAULT_RUNTIME_ENV_DIR_NAME = uuid.uuid4().hex
        super()._create_node_with_resources_and_labels(*arguments)
"""


class EmptyCluster:
    """Its nodes get this process's environment. A client needs `environment` besides."""

    def __init__(self, cpus=1, nodes=2, gpus=0):
        self._node = {"CPU": cpus, "GPU": gpus, "object_store_memory": _STORE_BYTES}
        self._nodes, self._started = nodes, set()
        gcs, dashboard, self._agent = _free_ports(3)
        self.address, self.dashboard = f"127.0.0.1:{gcs}", f"http://127.0.0.1:{dashboard}"
        self.environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
            "no_proxy": "*",
        }

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        folder = Path(self._folder.name)
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
        (folder / "cluster.yaml").write_text(json.dumps(self._settings()))
        (folder / "provider.py").write_text(_PROVIDER)
        head = {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")])),
            "HOME": str(folder),
            "RAY_TMPDIR": str(folder),
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_CLOUD_INSTANCE_ID": _HEAD,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD,
        }
        start = (
            f"ray start --head --block --num-cpus=0 --num-gpus=0 --node-ip-address=127.0.0.1 "
            f"--port={self.address.rpartition(':')[2]} --object-store-memory={_STORE_BYTES} "
            f"--dashboard-port={self.dashboard.rpartition(':')[2]} "
            f"--dashboard-agent-listen-port={self._agent} "
            f"--autoscaling-config={folder}/cluster.yaml"
        )
        with (log := folder / "log").open("w") as file:
            self._head = psutil.Popen(
                start.split(),
                env=os.environ | self.environment | head | {"PYTHONUNBUFFERED": "1"},
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        while "Ray runtime started" not in log.read_text():
            if self._head.poll() is not None:
                raise RuntimeError(log.read_text())
            time.sleep(0.2)
        return self

    def __exit__(self, *error):
        _kill([self._head, *self._processes()])
        self._head.wait()
        self._folder.cleanup()

    def worker_nodes(self):
        """The raylet of each."""
        raylets = [p for p in self._processes() if _title(p).split(" ")[0].endswith("/raylet")]
        return [raylet for raylet in raylets if f"--node_id={_HEAD}" not in _title(raylet)]

    def lose_a_training_node(self):
        for raylet in self.worker_nodes():
            processes = raylet.children(recursive=True)
            if any("RayTrainWorker" in _title(process) for process in processes):
                return _kill([raylet, *processes])
        raise AssertionError("no node is training")

    def _processes(self):
        self._started |= set(self._head.children(recursive=True))
        return self._started

    def _settings(self):
        commands = ["initialization", "setup", "head_setup", "worker_setup"]
        commands += ["head_start_ray", "worker_start_ray"]
        return {
            "cluster_name": "empty",
            "max_workers": self._nodes,
            "idle_timeout_minutes": 30,
            "upscaling_speed": 1.0,
            "provider": {
                "type": "external",
                "module": "provider.Provider",
                "gcs_address": self.address,
                "head_node_id": _HEAD,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
                "launch_multiple": True,
            },
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "worker": {"resources": self._node, "node_config": {}, "max_workers": self._nodes},
            },
            "auth": {},
            "docker": {},
            "file_mounts": {},
            "file_mounts_sync_continuously": False,
            **{f"{name}_commands": [] for name in commands},
            **{key: [] for key in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        }


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in sockets]

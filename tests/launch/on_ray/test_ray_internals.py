"""Each private API is still where `ray_internals` expects it.

What they do is tested where they are used: in `test_train`, `test_library` and `test_scaling`.
"""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import ray
from ray._common.ray_option_utils import task_options
from ray._private import ray_constants, services
from ray._private.resource_and_label_spec import HEAD_NODE_RESOURCE_NAME
from ray.data._internal.execution.streaming_executor import StreamingExecutor
from ray.job_submission import JobSubmissionClient
from ray.train.v2._internal import exceptions
from ray.train.v2._internal.execution.controller.controller import TrainController

import ctrdist
from ctrdist.launch.on_ray import ray_internals


def test_the_private_apis_are_where_they_were():
    assert ".".join(ray.__version__.split(".")[:2]) in ray_internals.__doc__
    assert ray_internals.HEAD_RESOURCE == HEAD_NODE_RESOURCE_NAME
    assert set(ray_internals.GENERATOR_BACKPRESSURE) < set(task_options)
    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)
    assert isinstance(ray_constants.ENABLE_RAY_CLUSTER, bool)
    assert "_temp_dir" in inspect.getsource(ray.init)
    assert "--autoscaling-config=" in inspect.getsource(services.start_monitor)
    assert "self._output_node" in inspect.getsource(StreamingExecutor)
    assert callable(JobSubmissionClient._do_request) and callable(TrainController.abort)
    for subclass in (
        ray_internals.SleepWhenAhead,
        ray_internals._NoDatasets,
        ray_internals.RayTrainer,
    ):
        overriding = ("on_", "after_", "before_", "_create", "_initialize")
        hooks = [name for name in vars(subclass) if name.startswith(overriding)]
        assert hooks and all(hasattr(super(subclass, subclass), name) for name in hooks)
    cause = ValueError()
    for failure in (
        exceptions.UserExceptionWithTraceback(cause, ""),
        exceptions.WorkerHealthCheckFailedError("", cause),
    ):
        assert ray_internals.original_error(failure) is cause


def test_only_the_dashboard_would_call_cloud_metadata_addresses():
    """An embedded cluster starts no dashboard and no autoscaler: see `test_train`."""
    calls = re.compile(r"get_(cluster_config_to_report|cloud_from_metadata_requests)\(")
    files = (p for p in Path(ray.__file__).parent.rglob("*.py") if "autoscaler" not in p.parts)
    callers = {path.name for path in files if calls.search(path.read_text())}
    assert callers == {"usage_lib.py", "usage_stats_head.py"}


def test_no_other_file_uses_a_private_module_of_ray():
    for path in Path(ctrdist.__file__).parent.rglob("*.py"):
        private = re.findall(r"\bray(?:\.\w+)*\.(?:_[a-z]|v2)", path.read_text())
        assert path.stem == "ray_internals" or not private, path


def test_readers_and_the_controller_start_without_torch():
    modules = ", ".join(
        f"ctrdist.launch.on_ray.{n}" for n in ("streams", "backend", "ray_internals")
    )
    script = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)

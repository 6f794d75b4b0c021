"""`ctrdist plan`."""

from typing import TYPE_CHECKING

from ctrdist.api.arguments import loaded_job
from ctrdist.config.load import JobSource

if TYPE_CHECKING:
    from ctrdist.tables.plan import Plan


def plan(
    job: JobSource,
    *overrides: str,
    nodes: int,
    gpus_per_node: int,
    gpu_memory: float = 80,
    host_memory: float = 1000,
) -> "Plan":
    """Shows how the tables would be sharded on a cluster, whether they fit, and what is sent.

    `gpu_memory` is in GB per GPU, and `host_memory` in GB per node.
    """
    with loaded_job(job, overrides) as loaded:
        from ctrdist.train import runtime

        # This comes first, as importing a TorchRec that doesn't match torch fails obscurely.
        runtime.check_versions(runtime.installed(), "cpu")
        from ctrdist.launch.planning import plan_for

        return plan_for(loaded, nodes, gpus_per_node, gpu_memory, host_memory)

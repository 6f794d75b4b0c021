"""The program that hosts an embedded cluster. It takes the number of CPUs and the object store's
bytes, prints the cluster's port, and lives until its input ends.

It calls `ray.init`, because a cluster from `ray start` reports to Ray's makers that its usage
statistics are off.
"""

import logging
import sys

import ray

from ctrdist.launch.on_ray import private


def main(cpus: int, store_bytes: int) -> None:
    private.never_start_the_dashboard()
    ray.init(
        "local",
        num_cpus=cpus,
        object_store_memory=store_bytes,
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
    )
    _, _, port = ray.get_runtime_context().gcs_address.rpartition(":")
    print(port, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main(cpus=int(sys.argv[1]), store_bytes=int(sys.argv[2]))

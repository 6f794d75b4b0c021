"""The commands that use Ray, as the driver goes through them. Ray starts once it is needed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from ctrdist import storage
from ctrdist.config.job import Job, Resources
from ctrdist.data.prepare import Preparation
from ctrdist.data.shards import Prepared, open_prepared
from ctrdist.data.summary import describe
from ctrdist.export.scoring import Scoring
from ctrdist.on_ray import preflight
from ctrdist.on_ray.cluster import Cluster, connected, named_address
from ctrdist.on_ray.datasets import spread
from ctrdist.on_ray.trainer import fit, stop_signals
from ctrdist.run.launch import preparation_for, settle
from ctrdist.run.lock import locked
from ctrdist.train import runtime

IN_PROCESS_BYTES = 2**28
"""Less input than this is prepared sooner than Ray starts."""


class Driver:
    """Holds the run folder, and the connection to Ray once there is one."""

    def __init__(self, job: Job, tell: Callable[[str], None], stack: contextlib.ExitStack) -> None:
        self.job, self.tell, self._stack = job, tell, stack
        self.runs = 1

    @functools.cached_property
    def cluster(self) -> Cluster:
        return self._stack.enter_context(connected(self.job.resources, self.runs))

    def prepare(self, preparation: Preparation, to_train: bool = True) -> Prepared:
        job = self.job
        if named_address(job.resources):
            needs = preflight.needs_of(job, self.cluster, self.runs) if to_train else None
            ends = [
                file.uri for files in preparation.files.values() for file in (files[0], files[-1])
            ]
            preflight.check_nodes(job, ends, needs)
        elif to_train:
            runtime.check_this_machine(job)
        if prepared := open_prepared(preparation.uri):
            return prepared
        large = preparation.bytes > IN_PROCESS_BYTES
        prepared = preparation.run(spread) if large and self.cluster else preparation.run()
        if to_train:
            self.tell(describe(prepared) + "\n")
        return prepared


@contextlib.contextmanager
def driving(job: Job, tell: Callable[[str], None]) -> Iterator[Driver]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(locked(job.run_dir, tell))
        yield Driver(job, tell, stack)


def prepare(job: Job, tell: Callable[[str], None]) -> Prepared:
    with driving(job, tell) as driver:
        return driver.prepare(preparation_for(job, tell), to_train=False)


def train(job: Job, tell: Callable[[str], None]) -> dict[str, Any]:
    with driving(job, tell) as driver:
        launch = settle(job, driver.prepare, tell)
        if launch.finished:
            tell(f"The run in {job.run_dir} is already finished.")
        else:
            needs = preflight.needs_of(job, driver.cluster)
            with stop_signals() as signalled:
                fit(launch, needs, tell, signalled)
    return dict(storage.read_json(f"{job.run_dir}/result.json"))


def predict(scoring: Scoring, address: str) -> int:
    with connected(Resources(address=address)):
        return scoring.run(spread)

"""`ctrdist tune`: Ray Tune schedules the trials, and each is a run of Ray Train."""

import json
import logging
import tempfile
import threading
import time
from typing import Any

import ray
import torch
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler

from ctrdist import storage
from ctrdist.base.console import Logger, discard
from ctrdist.base.threads import in_background
from ctrdist.config.job import Job
from ctrdist.errors import JobError, RunError, Stopped
from ctrdist.launch import trials
from ctrdist.launch.on_ray.capacity import Needs
from ctrdist.launch.on_ray.trainer import train_on_ray
from ctrdist.launch.resolve import resolve_run
from ctrdist.launch.tracking import tracked
from ctrdist.model import heads
from ctrdist.prepare.shards import Prepared
from ctrdist.stored.history import read_lines
from ctrdist.train import status


def schedule(job: Job, prepared: Prepared, needs: Needs, log: Logger) -> None:
    assert job.tune
    logging.getLogger("ray.tune").setLevel(logging.ERROR)
    # A trial only drives its workers. It runs on this node, which the autoscaler won't remove.
    on_this_node = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    trainable = tune.with_parameters(
        _fenced_trial,
        job=job,
        prepared=prepared,
        needs=needs,
        head=heads.unimportable(job.model),
        fences=storage.fences_around(job.run_dir),
    )

    class TrialRecorder(tune.Callback):
        def on_trial_complete(self, trial: Trial, **_: Any) -> None:
            number = trial.config["trial"]
            # Tune doesn't wait for a trial that it stops, so that one's record is written here.
            if not trials.record(job, number):
                validations = json.loads(trial.last_result["validations"])
                trials.write_record(job, number, validations, "stopped early")
            log(f"Trial {number} has ended.")

    with tempfile.TemporaryDirectory() as unused:  # the trials' folders hold all state
        results = tune.Tuner(
            tune.with_resources(trainable, on_this_node),
            param_space={"trial": tune.grid_search(list(range(job.tune.trials)))},
            tune_config=tune.TuneConfig(
                metric="score",
                mode="max",
                max_concurrent_trials=job.tune.concurrent,
                scheduler=ASHAScheduler(
                    max_t=2**30, grace_period=job.tune.grace, reduction_factor=2
                ),
            ),
            run_config=tune.RunConfig(storage_path=unused, verbose=0, callbacks=[TrialRecorder()]),
        ).fit()
    if results.errors:
        last_line = str(results.errors[0]).strip().splitlines()[-1]
        raise RunError(f"a trial failed: {last_line}")
    if not all(trials.record(job, number) for number in range(job.tune.trials)):
        raise Stopped("the search was stopped; the same command resumes")


def _fenced_trial(config: dict[str, int], fences: Any, **arguments: Any) -> None:
    """A trial writes nothing once the search has lost its folder's lease."""
    with storage.fenced(fences):
        _trial(config, **arguments)


def _trial(
    config: dict[str, int],
    job: Job,
    prepared: Prepared,
    needs: Needs,
    head: type[torch.nn.Module] | None,
) -> None:
    """Reports each validation. When the scheduler stops the trial, `report` raises SystemExit."""
    if head:
        heads.register(head, job.model.head)
    number = config["trial"]
    reported: list[float | None] = []

    def report(validations: list[float | None]) -> None:
        for value in validations[len(reported) :]:
            reported.append(value)
            tune.report({"score": trials.score(job, reported), "validations": json.dumps(reported)})

    record = trials.record(job, number)
    if record:  # replay an ended trial to the scheduler
        report(record["validations"] or [None])
        return
    trial_job = trials.trial_job(job, number)
    spec = resolve_run(trial_job, lambda _: prepared, discard)
    facts: dict[str, Any] = {}
    stop = threading.Event()

    def train() -> None:
        with tracked(trial_job, discard):
            train_on_ray(spec, needs, discard, stop, facts.update, bar=False)

    run = in_background(train)
    try:
        while not run.done():
            report(facts.get("validations", []))
            time.sleep(status.poll_seconds(trial_job.run_dir))
    finally:
        stop.set()
        error = run.exception()
    if error and not isinstance(error, JobError):
        raise RunError(str(error))
    validations = [
        line["valid"][job.metric] for line in read_lines(trial_job.run_dir) if "valid" in line
    ]
    trials.write_record(job, number, validations, f"failed: {error}" if error else "finished")
    report(validations or [None])

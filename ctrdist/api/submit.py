"""`ctrdist submit`, and the commands for a submitted job: `status`, `follow` and `stop`."""

from ctrdist.api.arguments import loaded_job
from ctrdist.base.console import log
from ctrdist.config.load import JobSource


def submit(job: JobSource, *overrides: str, address: str, wait: bool = True) -> str:
    """Runs `train` as a Ray job, and follows its log. Returns the Ray job's id."""
    with loaded_job(job, overrides) as loaded:
        from ctrdist.launch.on_ray import jobs

        name = jobs.submit(loaded, address)
    log(f"Submitted {name}. It goes on if you leave; see `ctrdist status`, `follow` and `stop`.")
    if wait:
        follow(name, address)
    return name


def status(name: str, address: str) -> str:
    """Shows the status of a submitted job."""
    from ctrdist.launch.on_ray import jobs

    return jobs.status(name, address)


def follow(name: str, address: str) -> None:
    """Prints a submitted job's log until it ends, and fails if the job does."""
    from ctrdist.launch.on_ray import jobs

    jobs.follow(name, address)


def stop(name: str, address: str) -> str:
    """Makes a submitted job save a checkpoint and stop."""
    from ctrdist.launch.on_ray import jobs

    return jobs.stop(name, address)

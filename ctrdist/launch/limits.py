"""How long a worker may go without a sign of progress."""

from datetime import timedelta

from ctrdist.train.spec import RunSpec

SET_UP_VALUES_PER_SECOND = 25_000_000
"""100 MB of fp32 weights: far less than one rank can allocate and clear in host memory."""
_WATCHDOG_LEAD_SECONDS = 60


def set_up_seconds(spec: RunSpec) -> float:
    """The time for allocating the tables. FBGEMM does that in one call, which shows no progress
    and takes minutes for tables in host memory.

    It counts all tables, because a rank that holds none of them waits for one that holds all.
    """
    layout = spec.layout
    dims = {lookup.table: lookup.dim or spec.job.model.dim for lookup in layout.lookups}
    values = sum(layout.tables[table] * (dim + 1) for table, dim in dims.items())
    return spec.job.resources.timeout_seconds + values // SET_UP_VALUES_PER_SECOND


def collective_timeout(spec: RunSpec) -> timedelta:
    """Of the default process group. On its timeout, NCCL aborts the process with no word of which
    rank hung, so the watchdog must fire first."""
    return timedelta(seconds=set_up_seconds(spec) + _WATCHDOG_LEAD_SECONDS)

"""`ctrdist prepare`."""

from typing import TYPE_CHECKING

from ctrdist.api.arguments import loaded_job
from ctrdist.base.console import log
from ctrdist.config.load import JobSource

if TYPE_CHECKING:
    from ctrdist.prepare.shards import Prepared


def prepare(job: JobSource, *overrides: str) -> "Prepared":
    """Fits the encoder, and encodes the raw files as Parquet shards."""
    with loaded_job(job, overrides) as loaded:
        from ctrdist.launch import driver

        return driver.prepare(loaded, log)

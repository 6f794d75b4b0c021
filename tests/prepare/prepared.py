"""Prepares a job in this process, and reads back what it made."""

import pyarrow as pa
import pyarrow.parquet as pq

from ctrdist.prepare.preparation import Preparation


def prepare(job):
    return Preparation(job).run()


def rows_of(prepared, split="train"):
    return pa.concat_tables(map(pq.read_table, prepared.splits[split].shards)).to_pydict()

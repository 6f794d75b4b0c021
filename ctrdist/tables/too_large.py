"""The error for a job that no plan fits: what takes the room, and what would help."""

import torchrec

from ctrdist.config.job import Job
from ctrdist.errors import JobError
from ctrdist.tables.machines import Machines
from ctrdist.tables.memory import CUDA_BYTES, Reserved, shard_bytes


def too_large(
    job: Job, configs: list[torchrec.EmbeddingBagConfig], machines: Machines, reserved: Reserved
) -> JobError:
    table_bytes = sum(
        shard_bytes(job, config.num_embeddings, config.num_embeddings, config.embedding_dim)
        for config in configs
    )
    cuda = machines.device == "cuda"
    memory = machines.device_bytes if cuda else machines.host_bytes
    room = f"{memory / 1e9:,.1f} GB {'on the GPU' if cuda else 'of host memory'}"
    room += f", of which the head needs {reserved.head / 1e9:,.1f} GB"
    if cuda:
        room += f" ({CUDA_BYTES / 1e9:.0f} GB of that for CUDA itself)"
        room += f", and {machines.host_bytes / 1e9:,.1f} GB of host memory"
    if cuda and memory <= CUDA_BYTES:
        return JobError(f"the GPUs are too small. Each of {machines.world} workers has {room}")
    if table_bytes < memory / 4:
        problem = (
            f"train.batch_size={job.train.batch_size:,} doesn't fit beside the tables. They take"
        )
        advice = ["lower train.batch_size", "narrow the model", "add workers"]
    else:
        problem = "the tables don't fit: they take"
        advice = _ways_to_fit_tables(job, cuda, head_is_large=reserved.head > memory / 4)
    return JobError(
        f"{problem} {table_bytes / 1e9:,.1f} GB, and as much again in host memory "
        f"for saving. Each of {machines.world} workers has {room}; {', or '.join(advice)}"
    )


def _ways_to_fit_tables(job: Job, cuda: bool, head_is_large: bool) -> list[str]:
    tables = job.tables
    advice = ["add workers or memory", "lower model.dim or the largest hash_size"]
    if head_is_large:
        advice.append("lower train.batch_size")
        if cuda and job.train.compile:
            advice.append("set train.compile=false")
    if tables.dtype != "fp16" and not tables.l2 and tables.optimizer != "adam":
        advice.append("set tables.dtype=fp16")
    if tables.optimizer in ("adagrad", "adam"):
        advice.append("set tables.optimizer=rowwise_adagrad")
    if tables.replicate_up_to:
        advice.append("lower tables.replicate_up_to")
    if tables.kinds != {"auto"}:
        advice.append("leave the sharding to the planner")
    return advice

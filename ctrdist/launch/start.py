"""Sets a worker's initial state: from its run's checkpoint, from another run, or at random."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch.distributed as dist

from ctrdist import storage
from ctrdist.base.console import Logger
from ctrdist.checkpoint.load import first_good, load, use_outcome
from ctrdist.checkpoint.progress import Progress
from ctrdist.checkpoint.stored import Checkpoint, committed, manifest_file, open_checkpoint
from ctrdist.checkpoint.together import Report, together
from ctrdist.config.job import Job
from ctrdist.launch.gate import check_day
from ctrdist.model.network import Network
from ctrdist.tables.decay import Scales
from ctrdist.tables.first_values import rows_between
from ctrdist.tables.slices import Part, TensorName, TensorSlice
from ctrdist.train.spec import RunSpec
from ctrdist.train.step import Trainer


def start(spec: RunSpec, trainer: Trainer, log: Logger) -> Progress:
    """Fills the trainer's state, and returns the run's progress so far."""
    job = trainer.job
    workers = _describe_workers(trainer)
    on_progress = functools.partial(trainer.clock.lap, "start")  # the watchdog counts laps
    if checkpoint := resume(trainer, log, on_progress):
        log(f"Resuming from step {checkpoint.progress.step:,} on {workers}.")
        return checkpoint.progress
    if spec.update:
        _start_update(spec, trainer, log, on_progress)
    elif source := start_from_another_run(job, trainer.state(), log, on_progress):
        if job.train.warm_start:
            _keep_probabilities(trainer, source)
        trainer.tables.start_sums()
    else:
        together(trainer.tables.initialise, on_progress)
    log(f"Training on {workers}, in {'bf16' if trainer.bf16 else 'fp32'}.")
    return Progress()


def _describe_workers(trainer: Trainer) -> str:
    noun = "workers" if trainer.world > 1 else "worker"
    workers = f"{trainer.world} {trainer.device.type} {noun}"
    nodes = len(set(trainer.tables.nodes))
    return f"{workers} of {nodes} nodes" if nodes > 1 else workers


def resume(trainer: Trainer, log: Logger, on_progress: Report = lambda: None) -> Checkpoint | None:
    """Loads the newest good checkpoint. Newer, damaged ones lose their manifests."""
    listed = [list(committed(trainer.job.run_dir)) if dist.get_rank() == 0 else []]
    dist.broadcast_object_list(listed)
    loaded = first_good(listed[0], lambda found: restore(trainer, found, on_progress), log)
    if loaded and dist.get_rank() == 0:
        for uri in listed[0][: listed[0].index(loaded.uri)]:
            storage.remove(manifest_file(uri))
    return loaded


def restore(trainer: Trainer, checkpoint: Checkpoint, on_progress: Report) -> Checkpoint:
    """Loads one of the run's own checkpoints, bit for bit."""
    trainer.tables.decay.scales = Scales(*map(checkpoint.scale_of, (Part.TABLES, Part.OPTIMIZER)))
    return load(checkpoint, trainer.state(), on_progress)


def start_from_another_run(
    job: Job, state: Sequence[TensorSlice], log: Logger, on_progress: Report = lambda: None
) -> Checkpoint | None:
    """`train.warm_start` takes all weights, and the optimizer state that the other run has.
    `model.init_from` takes only the embeddings. None if the job names neither."""

    def is_taken(name: TensorName, source: Checkpoint) -> bool:
        if job.model.init_from:
            embeds = name.path.startswith(("numeric_rows", "inputs.projections", "inputs.vectors"))
            return name.part is Part.TABLES or (name.part is Part.NETWORK and embeds)
        if name.part is Part.OPTIMIZER:
            return name in source.tensors
        return name.part is not Part.TOTALS

    def take(source: Checkpoint) -> Checkpoint:
        load(
            source,
            [tensor_slice for tensor_slice in state if is_taken(tensor_slice.name, source)],
            on_progress,
        )
        log(f"Starting from {source.uri}.")
        return source

    run = job.train.warm_start or job.model.init_from
    return use_outcome(run, take, log) if run else None


def _keep_probabilities(trainer: Trainer, source: Checkpoint) -> None:
    """The logits of training are those of the sampled rows, so another rate moves the bias."""
    ratio = source.origin.job.data.keep_negatives / trainer.job.data.keep_negatives
    if isinstance(trainer.network, Network):
        trainer.network.bias.data += math.log(ratio)


def _start_update(spec: RunSpec, trainer: Trainer, log: Logger, on_progress: Report) -> None:
    """Checks the new rows with the model as it was, and only then gives new ids their rows."""
    assert spec.update
    source = open_checkpoint(spec.update.checkpoint)
    log(f"Starting from {source.uri}.")
    load(source, list(_stored_in(source, trainer.state())), on_progress)
    _zero_new_rows(trainer, source)
    _keep_probabilities(trainer, source)
    check_day(spec, trainer, log)
    fresh_rows = spec.update.fresh_rows
    _zero_optimizer_state(trainer, fresh_rows)
    together(lambda report: trainer.tables.initialise(report, fresh_rows), on_progress)


def _zero_new_rows(trainer: Trainer, source: Checkpoint) -> None:
    """Those that the tables have gained since `source`."""
    for tensor_slice in trainer.state():
        if tensor_slice.name.part is Part.TABLES:
            stored = source.tensors.get(tensor_slice.name)
            stored_rows = stored.rows if stored else 0
            tensor_slice.tensor[max(stored_rows - tensor_slice.row, 0) :] = 0


def _zero_optimizer_state(trainer: Trainer, rows: Mapping[str, np.ndarray]) -> None:
    """Of these rows of each table."""
    for tensor_slice in trainer.state():
        table = tensor_slice.name.owner
        has_rows = tensor_slice.name.part is Part.OPTIMIZER and bool(tensor_slice.shape)
        if has_rows and table.part is Part.TABLES and table.path in rows:
            stop = tensor_slice.row + len(tensor_slice.tensor)
            tensor_slice.tensor[rows_between(rows[table.path], tensor_slice.row, stop)] = 0


def _stored_in(source: Checkpoint, state: Sequence[TensorSlice]) -> Iterator[TensorSlice]:
    """The parts of a grown model that `source` has: not its new rows, nor an added feature's."""
    for tensor_slice in state:
        stored = source.tensors.get(tensor_slice.name)
        if tensor_slice.name.part is Part.TOTALS or not stored:
            continue
        if tensor_slice.name.owner.part is Part.TABLES and tensor_slice.shape:
            rows = tensor_slice.tensor[: max(stored.rows - tensor_slice.row, 0)]
            tensor_slice = tensor_slice._replace(
                shape=(stored.rows, *tensor_slice.shape[1:]), tensor=rows
            )
        yield tensor_slice

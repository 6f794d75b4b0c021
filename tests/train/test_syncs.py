"""A step never makes the host wait for the device."""

import contextlib
import traceback

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ctrdist.config.model import HEADS
from ctrdist.loading.batch import read_ahead
from ctrdist.train.step import Trainer
from tests.events import MODELS, event_job
from tests.jobs import fed, launch_of, make_job
from tests.rankers import ranker_job
from tests.ranks import CUDA, TWO, device, on_ranks

aten = torch.ops.aten
CARD = 8 * 10**9
HOST_COUNTERS = (
    "/fbgemm_gpu/split_table_batched_embeddings_ops_training.py",
    "/torch/optim/optimizer.py",
    "/torch/optim/adagrad.py",
    "/torch/optim/rmsprop.py",
)
"""These files read or advance step counters that are in host memory on CUDA too."""


@contextlib.contextmanager
def counted_syncs():
    """Lists the calls that, on a GPU, would read a value back or copy one there and wait."""
    found = []

    def record(what):
        frames = (f for f in reversed(traceback.extract_stack()) if f.name != "record")
        inner = ("__torch_dispatch__", "__torch_function__", "inner", "_fn")
        frame = next(f for f in frames if f.name not in inner)
        if not frame.filename.endswith(HOST_COUNTERS):
            found.append(f"{what} at {frame.filename}:{frame.lineno}")

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is aten.index.Tensor:
                waits = any(i is not None and i.dtype == torch.bool for i in args[1])
            elif func is aten.repeat_interleave.Tensor:
                waits = (kwargs or {}).get("output_size") is None
            else:
                tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
                waits = func is aten.lift_fresh.default or tags & set(func.tags)
            if waits:
                record(func)
            return func(*args, **kwargs or {})

    class Methods(TorchFunctionMode):
        """On CPU, these never reach an operator."""

        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu):
                record(func.__name__)
            return func(*args, **kwargs or {})

    with Methods(), Operators():
        yield found


def syncs_in_steps(job, layout, batches, gpu_bytes):
    trainer, found = Trainer(job, layout, device(), gpu_bytes=gpu_bytes), []
    trainer.tables.initialise()
    for number, batch in enumerate(fed(batches, trainer.tables)):
        if CUDA and number and job.tables.optimizer != "adam":
            torch.cuda.set_sync_debug_mode("error")  # also sees into the libraries' C++
        with counted_syncs() as syncs:
            trainer.step(batch, number, job.train.batch_size)
        if CUDA:
            torch.cuda.set_sync_debug_mode("default")
        found += syncs if number else []  # the first step sets up
    return found


def syncs_by_variant(folder, variants, world, gpu_bytes=CARD, make_job=make_job):
    common = {
        "model.mlp": {"batch_norm": True, "dropout": 0.1},
        "train": {"batch_size": 33, "clip_norm": 1, "precision": "bf16"},
        "tables.replicate_up_to": 12,
    }
    launches = {name: launch_of(make_job(folder, common | c)) for name, c in variants.items()}

    def run(launch):
        place = torch.distributed.get_rank(), world
        batches = read_ahead(launch.reading(*place, range(2)))
        return syncs_in_steps(launch.job, launch.layout, batches, gpu_bytes)

    return on_ranks(world, lambda: {name: run(launch) for name, launch in launches.items()})


def test_no_head_syncs(tmp_path):
    variants = {name: {"model.head": f"{h.__module__}:{h.__name__}"} for name, h in HEADS.items()}
    variants |= {
        "other products": {
            "model.name": "pnn",
            "model.inner": "factorised",
            "model.outer": "pairwise",
        },
        "gate fields": {"model.name": "finalmlp", "model.gate_fields": [["user", "price"], []]},
        "learned merge": {"model.merge": "learned"},
    }
    assert syncs_by_variant(tmp_path, variants, 1) == [{name: [] for name in variants}]


def test_no_history_or_task_syncs(tmp_path):
    variants = {name: {"model.sequence": name} for name in ("mean", "din", "bst")}
    variants["padded"] = {"model.head": "tests.export.custom_head:LastClick"}
    found = syncs_by_variant(tmp_path, variants, TWO, make_job=ranker_job)
    assert found == [{name: [] for name in variants}] * TWO


def test_no_retrieval_model_syncs(tmp_path):
    variants = {name: {"model.name": name, "tables.shrink": 0} for name in MODELS}
    found = syncs_by_variant(tmp_path, variants, TWO, make_job=event_job)
    assert found == [{name: [] for name in variants}] * TWO


def test_no_optimizer_or_sharding_syncs(tmp_path):
    variants = {
        "sgd": {"train.optimizer": "sgd", "tables.sharding": "row_wise", "data.weight": "age"},
        "rmsprop": {"train.optimizer": "rmsprop", "tables.sharding": "table_wise"},
        "adagrad": {
            "train.optimizer": "adagrad",
            "tables.optimizer": "adagrad",
            "tables.sharding": "column_wise",
        },
        "bytes": {"train.precision": "auto"},
        "crosses": {
            "features.pair": {"kind": "cross", "columns": ["user", "age"], "hash_size": 40}
        },
    }
    assert syncs_by_variant(tmp_path, variants, TWO) == [{name: [] for name in variants}] * TWO


def test_the_counter_catches_the_sync_of_a_step_that_is_not_masked(tmp_path):
    (found,) = syncs_by_variant(
        tmp_path, {"adam": {"tables.optimizer": "adam"} if CUDA else {}}, 1, None
    )
    assert len(found["adam"]) == 1 and "train/step.py" in found["adam"][0]


def test_decay_reads_only_the_flag_of_the_step_before_and_only_to_update(tmp_path):
    """The flag is in host memory, and the device has this step's passes queued by then."""
    launch = launch_of(job := make_job(tmp_path, {"tables": {"l2": 0.1, "forget": 0.1}}))

    def reads_before_and_in_the_update():
        trainer = Trainer(job, launch.layout, device(), gpu_bytes=CARD)
        first, second = fed(read_ahead(launch.reading(0, 1, range(2))), trainer.tables)
        trainer.step(first, 0, 32)
        update, before = trainer.tables.update, []
        with counted_syncs() as syncs:
            trainer.tables.update = lambda *arguments: before.extend(syncs) or update(*arguments)
            trainer.step(second, 1, 32)
        return before, syncs

    ((before, (only,)),) = on_ranks(1, reads_before_and_in_the_update)
    assert before == [] and "tables/decay.py" in only


@pytest.mark.parametrize(
    "act",
    [
        lambda x: x.sum().item(),
        lambda x: x.__setitem__(0, 1),
        lambda x: x[[0, 2]],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.tolist(),
    ],
)
def test_the_counter_catches_each_kind_of_sync(act):
    x = torch.ones(3)
    with counted_syncs() as found:
        act(x)
    assert found


@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.SGD])
def test_the_counter_passes_the_foreach_optimizers_that_cuda_takes(kind):
    parameter = torch.ones(3, requires_grad=True)
    parameter.grad = torch.ones(3)
    optimizer = kind([parameter], foreach=True)
    optimizer.step()
    with counted_syncs() as found:
        optimizer.step()
    assert found == []

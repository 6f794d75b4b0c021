"""The feed's CUDA branch, with streams and pinned memory played by notes on CPU tensors."""

import contextlib
import copy
import threading
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ctrdist.loading.batch import read_ahead
from ctrdist.train.step import Trainer
from tests.jobs import assert_same, fed, launch_of
from tests.rankers import ranker_job
from tests.ranks import CUDA, device, on_ranks


@contextlib.contextmanager
def pretended_cuda(notes):
    """Notes what is done to each tensor's memory, by its address."""
    streams, alive = ["step's"], []

    def note(tensor, what):
        alive.append(tensor)
        notes.setdefault(tensor.untyped_storage().data_ptr(), []).append(what)
        return tensor

    @contextlib.contextmanager
    def stream(name):
        streams.append(name)
        yield
        streams.pop()

    def pin_memory(tensor):
        in_step = threading.current_thread() is threading.main_thread()
        return note(tensor.clone(), "pinned by the step" if in_step else "pinned")

    cuda = {
        "Stream": lambda *_, **__: "side",
        "stream": stream,
        "current_stream": mock.Mock(),
        "device": contextlib.nullcontext,
    }
    methods = {
        "pin_memory": pin_memory,
        "to": lambda tensor, *_, non_blocking: note(tensor, f"copied on {streams[-1]}"),
        "record_stream": lambda tensor, _: note(tensor, "recorded"),
    }
    with mock.patch.multiple(torch.cuda, **cuda), mock.patch.multiple(torch.Tensor, **methods):
        yield cuda["current_stream"].return_value


@pytest.mark.skipif(CUDA, reason="every other test runs the real branch")
def test_a_thread_pins_and_the_step_owns_all_that_the_side_stream_made(tmp_path):
    launch = launch_of(job := ranker_job(tmp_path, {"tables.replicate_up_to": 12}))

    def check():
        trainer, notes = Trainer(job, launch.layout, device(), gpu_bytes=8 * 10**9), {}
        trainer.tables.initialise()
        batches = list(read_ahead(launch.reading(trainer.rank, 2, range(3))))
        on_gpu = copy.copy(trainer.tables)
        on_gpu.device = torch.device("cuda", 0)
        with pretended_cuda(notes) as steps_stream:
            handed = list(fed(batches, on_gpu, trainer.clock))
        assert steps_stream.wait_stream.call_args_list == [mock.call("side")] * 3

        tensors = [leaf for leaf in tree_leaves(handed) if torch.is_tensor(leaf) and leaf.numel()]
        histories = {tuple(notes[t.untyped_storage().data_ptr()][:3]) for t in tensors}
        received_ids = ("recorded",)
        assert histories == {("pinned", "copied on side", "recorded"), received_ids}
        plain = list(fed(batches, trainer.tables))
        assert_same(*([trainer.logits(batch) for batch in side] for side in (handed, plain)))

    on_ranks(2, check)

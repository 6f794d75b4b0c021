"""The compiled head against the eager one."""

import itertools

import pytest
import torch

from ctrdist.loading.batch import read_ahead
from ctrdist.model.heads.deepfm import DeepFM
from ctrdist.train.step import Trainer
from tests.jobs import assert_same, fed, launch_of, make_job
from tests.rankers import ranker_job
from tests.ranks import TWO, device, on_ranks
from tests.tables.test_exchange import SINGLE


def both(folder, changes, world, look, make_job=make_job):
    """What `look(trainer, reading)` gives on each rank: compiled, and then eager."""
    launches = [launch_of(make_job(folder, changes | {"train.compile": c})) for c in (True, False)]

    def run(launch):
        trainer, order = Trainer(launch.job, launch.layout, device()), launch.order
        assert trainer.compiled == launch.job.train.compile
        trainer.tables.initialise()
        return look(trainer, launch.reading(trainer.rank, world, range(order.steps)))

    return on_ranks(world, lambda: [run(launch) for launch in launches])


def test_every_rank_of_an_uneven_batch_compiles_once_and_trains_as_eagerly(tmp_path):
    def train(trainer, reading):
        for number, batch in enumerate(fed(read_ahead(reading), trainer.tables)):
            trainer.step(batch, number, min(35, 200 - 35 * number))
        state = {(s.name, s.row): s.tensor.cpu() for s in trainer.state()}
        return state, torch._dynamo.utils.counters["stats"]["unique_graphs"]

    changes = {"train.batch_size": 35, "model.mlp.batch_norm": True, "train.optimizer": "sgd"}
    for (compiled, graphs), (eager, _) in both(tmp_path, changes, TWO, train):
        assert graphs == 1
        assert_same(compiled, eager, 1e-4)


NUMBERS = {"features.age": {"kind": "numeric"}}
POSITION = {"features.place": {"columns": "age", "train_only": True}}


@pytest.mark.parametrize(
    ("changes", "make", "is_one_graph"),
    [
        (SINGLE | NUMBERS | {"model.name": "ipnn"}, make_job, True),
        (SINGLE | POSITION | {"model.name": "dcnv2"}, make_job, True),
        ({"model.head": f"{__name__}:WithGraphBreak"}, make_job, False),
        ({"model.sequence": "din"}, ranker_job, True),
    ],
    ids=["ipnn", "dcnv2", "graph break", "histories"],
)
def test_both_passes_are_one_graph_where_they_can_be(tmp_path, changes, make, is_one_graph):
    def train(trainer, reading):
        batches = itertools.islice(fed(read_ahead(reading), trainer.tables), 3)
        with torch.profiler.profile() as profile:
            for number, batch in enumerate(batches):
                trainer.step(batch, number, trainer.job.train.batch_size)
        separate = any("CompiledFunctionBackward" in event.name for event in profile.events())
        graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        return {s.name: s.tensor.cpu() for s in trainer.state()}, separate, graphs

    changes = changes | {"train.optimizer": "sgd", "tables.initial_sum": 1}
    (((compiled, separate, graphs), (eager, *_)),) = both(tmp_path, changes, 1, train, make)
    assert separate != is_one_graph and (graphs == 1) == is_one_graph
    assert_same(compiled, eager, 1e-4)


class WithGraphBreak(DeepFM):
    def forward(self, fields):
        logits = super().forward(fields)
        torch._dynamo.graph_break()
        return 2 * logits


def test_bf16_dropout_and_batch_norm_give_the_eager_distribution(tmp_path):
    """The two draw other dropout masks, so this compares many steps on one batch at rate 0."""
    steps = 300

    def sample(trainer, reading):
        numbers, found = [*range(steps), 0], []
        batches = fed([next(read_ahead(reading))] * len(numbers), trainer.tables)
        for number, batch in zip(numbers, batches, strict=True):
            trainer.totals.reset_loss()
            trainer.step(batch, number, 32, 0)
            gradients = [p.grad.flatten() for p in trainer.network.parameters()]
            found.append(torch.cat([trainer.totals.tensor[:1].float() / 32, *gradients]).cpu())
        return torch.stack(found), trainer.network.head.mlp.rest[0].running_var.cpu()

    changes = {"model.mlp": {"batch_norm": True, "dropout": 0.3}, "train.precision": "bf16"}
    (((compiled, statistics), (eager, eager_statistics)),) = both(tmp_path, changes, 1, sample)
    assert_same(compiled[-1], compiled[0], 1e-5)  # a step's number decides its masks
    assert_same(statistics, eager_statistics, 0.02)
    error = ((compiled.var(0) + eager.var(0)) / steps).sqrt()
    rounding = 0.03 * eager[:, 1:].mean(0).abs().max()
    assert ((compiled.mean(0) - eager.mean(0)).abs() <= 6 * error + rounding).all()
    assert 0.7 < compiled[:, 0].std() / eager[:, 0].std() < 1.4

"""Training in one process, written from the formulas under "Training" in docs/models.md."""

import math
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from ctrdist.loading.batch import read_ahead
from ctrdist.model.network import Network
from ctrdist.model.positions import Padded
from tests.jobs import assert_same, launch_of, logged, tensors_of


def first_table(job, name, rows, width):
    """Each block of 16,384 rows has its own random stream. Rows are padded to a multiple of 4."""
    blocks = [
        np.random.default_rng([job.train.seed, zlib.crc32(name.encode()), start]).standard_normal(
            (min(2**14, rows - start), width), np.float32
        )
        for start in range(0, rows, 2**14)
    ]
    values = torch.from_numpy(np.concatenate(blocks)) * job.model.init_std
    return torch.nn.functional.pad(values, (0, -width % 4))


def lr_scale(train, step, steps):
    if step < train.warmup_steps:
        return (step + 1) / train.warmup_steps
    done = (step - train.warmup_steps) / (steps - train.warmup_steps)
    if train.decay == "cosine":
        return math.cos(math.pi * done / 2) ** 2
    return 1 - done if train.decay == "linear" else 1


def direction(kind, g, state, t, eps):
    """What the optimizer subtracts at rate 1, for the gradient g in its t-th update."""
    if kind == "sgd":
        return g
    square = g.square().mean(1, keepdim=True) if kind == "rowwise_adagrad" else g.square()
    m, v = state.setdefault("m", 0 * g), state.setdefault("v", 0 * square)
    if kind == "adam":
        m, v = state["m"], state["v"] = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * square
        return m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + eps)
    state["v"] = 0.99 * v + 0.01 * square if kind == "rmsprop" else v + square
    return g / (state["v"].sqrt() + eps)


def update_dense(job, name, weight, g, state, scale, t):
    if name.startswith("tables/") or name == "network/numeric_rows":
        rate, penalty = job.tables.replicated_lr or job.train.lr, job.tables.l2
    else:
        rate, penalty = job.train.lr, job.train.weight_decay if weight.dim() > 1 else 0
    eps = 1e-10 if job.train.optimizer == "adagrad" else 1e-8
    weight -= scale * rate * direction(job.train.optimizer, g + penalty * weight, state, t, eps)


def update_sharded(job, weight, g, state, scale, t, used, width, steps):
    """Only the rows that the batch used get an update, but every row and every sum shrinks."""
    if job.tables.is_adagrad:
        weight, g = weight[:, :width], g[:, :width]  # without their padding
        columns = width if job.tables.optimizer == "adagrad" else 1
        start = job.tables.initial_sum / job.train.batch_size**2
        state.setdefault("v", torch.full((len(weight), columns), start))
    rate, rows = scale * job.tables.lr, {key: value[used] for key, value in state.items()}
    weight[used] -= rate * direction(job.tables.optimizer, g[used], rows, t, 1e-8)
    for key, value in rows.items():
        state.setdefault(key, torch.zeros(len(weight), value.shape[1]))[used] = value
    weight *= 1 - rate * job.tables.l2
    weight *= math.exp(-job.tables.shrink * scale / steps)
    if job.tables.forget:
        state["v"] *= 1 - job.tables.forget


def look_up(batch, layout, weights, rows):
    """The network's inputs, bag by bag, and the ids that each table was asked for.

    Histories are padded here, where the trainer keeps them jagged.
    """
    lengths = np.ones_like(batch.ids) if batch.lengths is None else batch.lengths
    lengths, looked_up, used = lengths.reshape(len(layout.lookups), -1), [], {}
    factors = np.ones(len(batch.ids), "f") if batch.values is None else batch.values
    ids, values = (
        iter(torch.tensor(x).split(lengths.ravel().tolist())) for x in (batch.ids, factors)
    )
    for lookup, own in zip(layout.lookups, lengths, strict=True):
        bags, name = [(next(ids), next(values)) for _ in own][:rows], f"tables/{lookup.table}"
        used.setdefault(name, set()).update(i for bag, _ in bags for i in bag.tolist())
        if lookup.is_sequence:
            looked_up.append(pad_sequence([weights[name][i] for i, _ in bags], True).flatten(0, 1))
        else:
            looked_up.append(torch.stack([value @ weights[name][i] for i, value in bags]))
    groups = {g: torch.stack([looked_up[i] for i in own], 1) for g, own in layout.groups.items()}
    groups |= {x.group: looked_up[i] for i, x in enumerate(layout.lookups) if x.is_sequence}
    real = (torch.tensor(lengths[history.lookups[0], :rows]) for history in layout.histories)
    return groups, [Padded(torch.arange(n.max()) < n[:, None]) for n in real], used


def with_pending_labels(job, scores, labels):
    """A pending label is the earlier task's times the model's conditional probability."""
    labels = labels.clone()
    for number, task in enumerate(job.all_tasks):
        for row in range(len(labels)) if task.after is not None else ():
            if labels[row, number].isnan():
                conditional = scores[row, number] / scores[row, task.after]
                labels[row, number] = labels[row, task.after] * conditional.item()
    return labels


def label_deviations(launch):
    shards = launch.prepared.splits["train"].shards
    rows = pa.concat_tables(map(pq.read_table, shards)).to_pandas()
    known = {column: rows.dropna(subset=column) for column in launch.layout.labels}
    return [math.sqrt(np.cov(r[c], aweights=r.get("weight"), ddof=0)) for c, r in known.items()]


def total_loss(job, logits, labels, w, deviations):
    total = 0
    for task, z, y, s in zip(job.all_tasks, logits.T, labels.T, deviations, strict=True):
        z, y, own = (x[~y.isnan()] for x in (z, y, w))
        total += (
            task.weight * own @ (z.exp().log1p() - y * z if task.binary else ((z - y) / s) ** 2)
        )
    return total


def move_usual_offset(job, network, inputs, labels, w, step):
    """A damped Newton step towards the offset that keeps each task's mean score."""
    counted = w[:, None] * ~labels.isnan()
    wanted = (counted * network.scores(network(*inputs))).sum(0)
    offset = network.usual_offset.requires_grad_()
    found = (counted * network.scores(network.eval()(*inputs))).sum(0)
    slopes = [torch.autograd.grad(x, offset, retain_graph=True)[0] for x in found]
    size = min(1, max(10 / (step + 1), 0.02)) * len(w) / job.train.batch_size
    offset.requires_grad_(False)
    offset += (size * (wanted - found) / torch.stack(slopes).diagonal()).detach().nan_to_num()
    network.train()


def plain_training(job, skipped=()):
    """The loss of each step that is not skipped, and the final weights by their stored names."""
    launch = launch_of(job)
    layout, order = launch.layout, launch.order
    deviations = label_deviations(launch)
    network = Network(job, layout, launch.prepared.splits["train"].label_means, deviations)
    head = {f"network/{name}": weight for name, weight in network.named_parameters()}
    weights = head | {
        f"tables/{name}": first_table(job, name, rows, network.widths[name]).requires_grad_()
        for name, rows in layout.tables.items()
    }
    states, losses, updates = {name: {} for name in weights}, [], 0
    batches = read_ahead(launch.reading(0, 1, range(order.steps)))
    for step, batch in enumerate(batches):
        if step in skipped:
            continue
        y = torch.tensor(batch.labels).view(-1, len(job.all_tasks))
        groups, positions, used = look_up(batch, layout, weights, len(y))
        inputs = torch.tensor(batch.numbers).view(len(y), -1), groups, positions
        z = network(*inputs)
        y = with_pending_labels(job, network.scores(z), y)
        w = torch.ones(len(y)) if batch.weights is None else torch.tensor(batch.weights)
        if network.usual_offset is not None:
            move_usual_offset(job, network, inputs, y, w, step)
        total = total_loss(job, z, y, w, deviations)
        losses.append((total / w.sum()).item())
        wanted = [*groups.values(), *weights.values()]
        found = torch.autograd.grad(
            total / min(job.train.batch_size, order.rows), wanted, materialize_grads=True
        )
        norm = math.sqrt(sum(g.square().sum() for g in found[: len(groups) + len(head)]))
        clip, updates = min(1, (job.train.clip_norm or math.inf) / norm), updates + 1
        scale = lr_scale(job.train, step, order.steps)
        for (name, weight), g in zip(weights.items(), found[len(groups) :], strict=True):
            own = weight.detach(), clip * g, states[name], scale
            if name in head or len(weight) <= job.tables.replicate_up_to:
                update_dense(job, name, *own, updates)
            else:
                width = network.widths[name.removeprefix("tables/")]
                update_sharded(job, *own, step + 1, sorted(used[name]), width, order.steps)
    weights |= {f"network/{name}": buffer for name, buffer in network.named_buffers()}
    return losses, {name: weight.detach() for name, weight in weights.items()}


def assert_matches_plain_training(job, skipped=(), tolerance=1e-4):
    """For a job that has been trained."""
    losses, weights = plain_training(job.model_copy(update={"run_dir": f"{job.run_dir}-"}), skipped)
    found = [line["loss"] for line in logged(job) if line["loss"] is not None]
    assert found == pytest.approx(losses, rel=1e-5, abs=1e-5)
    assert_same(tensors_of(job.run_dir, ("network/", "tables/")), weights, tolerance)

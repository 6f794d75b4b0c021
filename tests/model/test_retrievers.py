"""Each retrieval model against a plain double loop of its formula."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import gelu, layer_norm, normalize, silu

from ctrdist.features.layout import layout_of
from ctrdist.loading.packing import Packing, packing_of
from ctrdist.model.towers import Towers
from tests.events import event_job
from tests.jobs import assert_same

DIM, HEADS, LENGTH = 8, 2, 6


def towers_of(folder, name):
    changes = {"model.name": name, "model.layers": 2, "features.history.max_length": LENGTH}
    job = event_job(folder, changes | {"retrieval.item_features": ["genre"]})
    towers = Towers(job, layout_of(job)).eval()
    torch.manual_seed(0)
    for parameter in towers.parameters():
        parameter.data.normal_(std=0.4)
    return towers


def rms(x):
    return x / x.square().mean().sqrt()


def feed_forward(block, x):
    return x + block.down(gelu(block.up(block.norm(x))))


def sasrec(block, xs):
    q, k, v = torch.stack([block.qkv(block.norm(x)).view(3, HEADS, -1) for x in xs]).unbind(1)
    for i, x in enumerate(xs):
        heads = []
        for h in range(HEADS):
            weights = [(q[i, h] @ k[j, h] / math.sqrt(DIM / HEADS)).exp() for j in range(i + 1)]
            heads.append(sum(w * v[j, h] for j, w in enumerate(weights)) / sum(weights))
        yield feed_forward(block.feed_forward, x + block.out(torch.cat(heads)))


def hstu(block, xs):
    projected = [silu(block.uvqk(layer_norm(x, [DIM]))).view(4, HEADS, -1) for x in xs]
    u, v, q, k = torch.stack(projected).unbind(1)
    for i, x in enumerate(xs):
        heads = [
            sum(
                silu(q[i, h] @ k[j, h] + block.bias[i - j]) / LENGTH * v[j, h] for j in range(i + 1)
            )
            for h in range(HEADS)
        ]
        yield x + block.out(layer_norm(torch.cat(heads), [DIM], eps=1e-6) * u[i].flatten())


def users_of(towers, histories, user_ids):
    """Each history is a window, with a row for each of its events and one for the next."""
    sizes = np.array([len(history) + 1 for history in histories])
    lengths = np.zeros(sizes.sum(), np.int32)
    lengths[sizes.cumsum() - 1] = sizes - 1
    packing = Packing(*map(torch.from_numpy, packing_of(lengths, sizes)))
    groups = {"sequence history": torch.cat(histories), "user fields": user_ids[:, None]}
    return towers.users(torch.zeros(len(lengths), 0), groups, packing)


@pytest.mark.parametrize("formula", [sasrec, hstu])
def test_a_next_item_model_follows_its_formula(tmp_path, formula):
    towers = towers_of(tmp_path, formula.__name__)
    histories = [torch.randn(length, DIM) for length in (2, LENGTH, 0, 1, 3)]
    user_ids = torch.randn(sum(len(history) + 1 for history in histories), DIM)

    def newest(events):
        xs = [rms(event) + towers.head.places[i] for i, event in enumerate(events)]
        for block in towers.head.blocks:
            xs = list(formula(block, xs))
        return normalize(xs[-1], dim=0)

    earlier = [h[:i] if i else towers.no_event for h in histories for i in range(len(h) + 1)]
    expected = normalize(user_ids + torch.stack(list(map(newest, earlier))))
    assert_same(users_of(towers, histories, user_ids), expected, 1e-4)


@pytest.mark.parametrize("name", ["sasrec", "hstu"])
def test_a_later_event_changes_no_earlier_position_and_no_other_user(tmp_path, name):
    towers = towers_of(tmp_path, name)
    histories = [torch.randn(length, DIM) for length in (LENGTH, 4, 2)]
    user_ids = torch.zeros(LENGTH + 9, DIM)
    before = users_of(towers, histories, user_ids)
    histories[1][2] += 1
    differs = (users_of(towers, histories, user_ids) != before).any(1)
    assert differs.nonzero().flatten().tolist() == [LENGTH + 1 + 3, LENGTH + 1 + 4]


def test_two_towers_follow_their_formula(tmp_path):
    towers = towers_of(tmp_path, "two_tower")
    users, histories, items = torch.randn(3, 1, DIM), torch.randn(3, 1, DIM), torch.randn(5, 2, DIM)
    groups = {"user fields": users, "summed history": histories, "item fields": items}

    def tower(blocks, x):
        x = rms(x)
        for block in blocks:
            x = feed_forward(block, x)
        return x / x.norm()

    (of_history,) = towers.user_fields.of_sequences
    found = (
        towers.users(torch.zeros(3, 0), groups, None) @ towers.items(torch.zeros(5, 0), groups).T
    )
    for i, (user, history) in enumerate(zip(users[:, 0], histories[:, 0], strict=True)):
        for j, (item, genre) in enumerate(items):
            left = tower(
                towers.head.user_blocks,
                towers.no_event[0] + user + of_history(history / history.norm()),
            )
            assert_same(found[i, j], left @ tower(towers.head.item_blocks, item + genre), 1e-5)


@given(st.lists(st.integers(0, 9), max_size=30))
def test_packing_keeps_each_history_whole_and_fills_over_half_of_all_slots_but_one(lengths):
    sources, steps, _ = packing_of(np.array(lengths, np.int32))
    assert sorted(sources[sources > 0]) == list(range(1, 1 + sum(lengths)))
    places = np.array([0, *(place for length in lengths for place in range(length))])
    assert (steps == places[sources]).all() and not steps[:, 0].any()
    assert (np.diff(sources)[steps[:, 1:] > 0] == 1).all()
    assert sum(lengths) + 1 > (len(sources) - 1) * sources.shape[1] / 2

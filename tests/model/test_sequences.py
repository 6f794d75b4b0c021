"""The layers over a history against their papers' formulas, written as loops."""

import pytest
import torch
from torch.nn.functional import leaky_relu
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode

from ctrdist.config.model import Model
from ctrdist.model.positions import Jagged, Padded
from ctrdist.model.sequences import LAYERS
from tests.model.test_formulas import normed

WIDTH, LENGTHS = 5, [3, 0, 1, 4, 0]


def mean(layer, history, q):
    return sum(history, 0 * q) / max(len(history), 1)


def din(layer, history, q):
    def weight(k):
        return layer.out(layer.hidden(torch.cat([q, k, q - k, q * k])).relu()).exp()

    return sum((weight(k) * k for k in history), 0 * q) / max(len(history), 1)


def bst(layer, history, q):
    """A whole Transformer layer, whose output for the candidate is the last."""
    items = [*history, q]
    items = [torch.cat([item, layer.places[len(history) - i]]) for i, item in enumerate(items)]
    outputs = []
    for item in items:
        by_head = []
        for h in range(2):
            query, affinities, total = layer.query(item).chunk(2)[h], 0, 0
            for other in items:
                affinity = (query @ layer.key(other).chunk(2)[h] / len(query) ** 0.5).exp()
                affinities, total = (
                    affinities + affinity,
                    total + affinity * layer.value(other).chunk(2)[h],
                )
            by_head.append(total / affinities)
        s = normed(item + layer.out(torch.cat(by_head)), *layer.first_norm.parameters())
        outputs.append(
            normed(s + layer.down(leaky_relu(layer.up(s))), *layer.last_norm.parameters())
        )
    return outputs[-1][:WIDTH]


def laid_out(flat, padded):
    lengths = torch.tensor(LENGTHS)
    if not padded:
        return flat, Jagged(lengths, len(flat))
    rows = pad_sequence(flat.split(LENGTHS), batch_first=True, padding_value=7)
    return rows.flatten(0, 1), Padded(torch.arange(4) < lengths[:, None])


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("formula", [mean, din, bst])
def test_a_layer_is_its_formula(formula, padded):
    torch.manual_seed(0)
    layer = LAYERS[formula.__name__](Model(sequence_width=6), WIDTH, 4)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    flat, candidates = (torch.randn(n, WIDTH, requires_grad=True) for n in (8, 5))
    history, at = laid_out(flat, padded)
    slow = [formula(layer, *row) for row in zip(flat.split(LENGTHS), candidates, strict=True)]
    inputs, mix = [flat, candidates, *layer.parameters()], torch.randn(5, WIDTH)
    fast, slow = (
        [pooled, *torch.autograd.grad((pooled * mix).sum(), inputs, materialize_grads=True)]
        for pooled in (layer(history, candidates, at), torch.stack(slow))
    )
    torch.testing.assert_close(fast, slow, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
def test_a_head_gets_a_history_oldest_first_and_then_zeros(padded):
    history, at = laid_out(torch.arange(1.0, 9)[:, None], padded)
    expected = [[1, 2, 3, 0, 0], [0] * 5, [4, 0, 0, 0, 0], [5, 6, 7, 8, 0], [0] * 5]
    assert at.padded(history, 5)[:, :, 0].tolist() == expected


@pytest.mark.parametrize("name", ["din", "bst"])
def test_sums_over_a_history_are_in_fp32_in_both_passes(name):
    """CUDA adds in the tensor's own type, and bf16 stops counting at 256."""
    types = []

    class Sums(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            if func.overloadpacket in (torch.ops.aten.index_add, torch.ops.aten.index_add_):
                types.append(args[0].dtype)
            return func(*args, **kwargs or {})

    layer = LAYERS[name](Model(), WIDTH, max(LENGTHS))
    at = Jagged(torch.tensor(LENGTHS), sum(LENGTHS))
    history = torch.randn(sum(LENGTHS), WIDTH, requires_grad=True)
    candidate = torch.randn(len(LENGTHS), WIDTH, requires_grad=True)
    with Sums():
        with torch.autocast("cpu", torch.bfloat16):
            pooled = layer(history, candidate, at)
        pooled.sum().backward()
    assert len(types) > 2 and set(types) == {torch.float32}

"""Each fast formula against its paper's, written as loops, in value and in gradient."""

import itertools

import pytest
import torch

from ctrdist.config.model import MLP, Model
from ctrdist.errors import JobError
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.heads import HEADS
from ctrdist.model.layers import Dropout

DIM, LOOKED_UP, NUMERIC = 3, 3, 2
SHAPE = Shape(("a", "b", "c", "x", "y"), NUMERIC, DIM)


def pairs(e):
    return list(itertools.combinations(e, 2))


def mlp(module, x, extra=0):
    return module.rest(module.first.weight @ x + module.first.bias + extra)


def fm(head, e, w, x):
    return sum(w) + sum(a @ b for a, b in pairs(e))


def dnn(head, e, w, x):
    return mlp(head.mlp, torch.cat(e))


def deepfm(head, e, w, x):
    shallow, deep = (1, 1) if head.merge is None else head.merge
    return shallow * fm(head, e, w, x) + deep * dnn(head, e, w, x)


def fnn(head, e, w, x):
    return mlp(
        head.mlp, torch.cat([torch.cat([wi[None], ei]) for wi, ei in zip(w, e, strict=True)])
    )


def pnn(head, e, w, x):
    def product(layer):
        kind = type(layer).__name__
        if kind == "FactorisedInner":
            mixes = [sum(t * ei for t, ei in zip(unit, e, strict=True)) for unit in layer.theta.T]
            return torch.stack([mix @ mix for mix in mixes])
        signals = {
            "PairwiseInner": [(a @ b)[None] for a, b in pairs(e)],
            "PairwiseOuter": [a.outer(b).flatten() for a, b in pairs(e)],
            "SumPooledOuter": [sum(a.outer(b) for a in e for b in e).flatten()],
        }
        return layer.linear.weight @ torch.cat(signals[kind])

    return mlp(head.mlp, torch.cat(e), sum(map(product, head.products)))


def dcnv2(head, e, w, x):
    crossed = x0 = torch.cat(e)
    for layer in head.cross:
        crossed = x0 * layer(crossed) + crossed
    return head.beside(crossed) + mlp(head.mlp, x0) if head.beside else mlp(head.mlp, crossed)


def dlrm(head, e, w, x):
    dense = mlp(head.bottom, x)
    products = torch.stack([a @ b for a, b in pairs([dense, *e[:LOOKED_UP]])])
    return mlp(head.top, torch.cat([dense, products]))


def finalmlp(head, e, w, x):
    contexts = (torch.cat([e[0], e[3]]), head.gates[1].context[0])
    a, b = (
        mlp(stream, 2 * mlp(gate.mlp, context).sigmoid() * torch.cat(e))
        for gate, stream, context in zip(head.gates, head.streams, contexts, strict=True)
    )
    parts = zip(a.chunk(2), head.fusion.xy, b.chunk(2), strict=True)
    return head.fusion.x(a) + head.fusion.y(b) + sum(left @ m @ right for left, m, right in parts)


@pytest.mark.parametrize(
    ("name", "options", "formula"),
    [
        ("lr", {}, lambda head, e, w, x: sum(w)),
        ("fm", {}, fm),
        ("dnn", {}, dnn),
        ("fnn", {}, fnn),
        ("wide_deep", {}, lambda head, e, w, x: sum(w) + dnn(head, e, w, x)),
        ("deepfm", {}, deepfm),
        ("deepfm", {"merge": "learned"}, deepfm),
        ("ipnn", {}, pnn),
        ("ipnn", {"inner": "factorised"}, pnn),
        ("opnn", {}, pnn),
        ("opnn", {"outer": "pairwise"}, pnn),
        ("pnn", {}, pnn),
        ("dcnv2", {}, dcnv2),
        ("dcnv2", {"structure": "stacked", "cross_rank": 2}, dcnv2),
        ("dlrm", {"bottom_widths": [5]}, dlrm),
        ("finalmlp", {"gate_fields": [["a", "x"], []], "fusion_heads": 2}, finalmlp),
    ],
)
def test_a_head_is_its_formula(name, options, formula):
    torch.manual_seed(0)
    model = Model(name=name, dim=DIM, mlp=MLP(widths=(6, 4), activation="leaky_relu"), **options)
    head = HEADS[name](model, SHAPE)
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    rows = torch.randn(5, LOOKED_UP, DIM + 5, requires_grad=True)  # padded, as the tables are
    numeric_rows, numbers = (
        torch.randn(NUMERIC, DIM + 1, requires_grad=True),
        torch.randn(5, NUMERIC),
    )
    slow = []
    for looked_up, x in zip(rows, numbers, strict=True):
        own = [*looked_up, *(x[j] * numeric_rows[j] for j in range(NUMERIC))]
        slow.append(formula(head, [r[:DIM] for r in own], [r[DIM] for r in own], x).reshape(()))
    inputs, mix = [rows, numeric_rows, *head.parameters()], torch.randn(5)
    fast, slow = (
        [logits, *torch.autograd.grad(logits @ mix, inputs, materialize_grads=True)]
        for logits in (head(Fields(rows, numbers, numeric_rows, DIM)), torch.stack(slow))
    )
    torch.testing.assert_close(fast, slow, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [
        ("ipnn", ["PairwiseInner"]),
        ("opnn", ["SumPooledOuter"]),
        ("pnn", ["PairwiseInner", "SumPooledOuter"]),
    ],
)
def test_each_pnn_has_its_products(name, kinds):
    assert [type(p).__name__ for p in HEADS[name](Model(name=name), SHAPE).products] == kinds


def test_pairwise_outer_products_of_criteo_are_refused_with_advice():
    shape = Shape(tuple(map(str, range(39))), 0, 16)
    with pytest.raises(JobError, match=r"189,696 products .* model.outer: sum_pooled"):
        HEADS["opnn"](Model(name="opnn", outer="pairwise"), shape)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_of_each_unit_and_keeps_the_mean(share):
    torch.manual_seed(0)
    layer, x = Dropout(share), torch.ones(100_001, 5)
    assert layer(x).eq(0).float().mean(0).tolist() == pytest.approx([share] * 5, abs=0.006)
    assert layer(x).mean().item() == pytest.approx(1, abs=0.015)
    assert torch.equal(layer.eval()(x), x)

"""Each fast formula against its paper's, written as loops, in value and in gradient."""

import itertools

import pytest
import torch

from ctrdist.config.model import HEADS, MLPSettings
from ctrdist.errors import JobError
from ctrdist.model.fields import Fields, Shape
from ctrdist.model.layers import Dropout, inner_products

DIM, LOOKED_UP, NUMERIC = 3, 3, 2
SHAPE = Shape(("a", "b", "c", "x", "y"), NUMERIC, DIM, tasks=("click", "buy"))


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


def nfm(head, e, w, x):
    products = head.products.weight @ sum(a * b for a, b in pairs(e))
    return 0.3 * sum(w) + mlp(head.mlp, torch.cat(e), products)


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


def autoint(head, e, w, x):
    fields = e
    for layer in head.layers:
        q, k, v = ([m(f).chunk(2) for f in fields] for m in (layer.query, layer.key, layer.value))
        attended = []
        for i, field in enumerate(fields):
            by_head = []
            for h in range(2):
                affinities = [(q[i][h] @ key[h]).exp() for key in k]
                terms = (a * value[h] for a, value in zip(affinities, v, strict=True))
                by_head.append(sum(terms) / sum(affinities))
            attended.append((torch.cat(by_head) + layer.residual(field)).relu())
        fields = attended
    if head.beside:
        return head.beside(torch.cat(fields)) + dnn(head, e, w, x)
    return mlp(head.mlp, torch.cat(fields))


def xdeepfm(head, e, w, x):
    maps, pooled = e, []
    for layer in head.cin:
        products = [a * b for a in maps for b in e]
        maps = [sum(c * p for c, p in zip(row, products, strict=True)) for row in layer.weight]
        pooled += [feature_map.sum() for feature_map in maps]
    return sum(w) + head.out(torch.stack(pooled)) + dnn(head, e, w, x)


def normed(x, gain, shift):
    return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * gain + shift


def fcn(head, e, w, x):
    def cross(layer, v):
        c = layer.weights.weight @ v
        masked = c * normed(c, layer.norm.weight, layer.norm.bias).relu()
        return torch.cat([c, masked])[: len(v)] + layer.bias

    linear = exponential = x0 = torch.cat([*(ei[:2] for ei in e), *(ei[2:] for ei in e)])
    for layer in head.linear:
        linear = x0 * cross(layer, linear) + linear
    for layer in head.exponential:
        exponential = exponential * cross(layer, exponential) + exponential
    return (head.linear_out(linear) + head.exponential_out(exponential)) / 2


def masknet(head, e, w, x):
    def block(layers, v):
        mask = layers.mask[2](layers.mask[0](torch.cat(e)).relu())
        linear, norm, *_ = layers.hidden
        return normed(linear.weight @ (mask * v), norm.weight, norm.bias).relu()

    norm = normed if head.normalises else lambda vector, gain, shift: vector * gain + shift
    v = torch.cat(list(map(norm, e, head.gain.split(DIM), head.shift.split(DIM))))
    if head.parallel:
        return mlp(head.mlp, torch.cat([block(layers, v) for layers in head.blocks]))
    for layers in head.blocks:
        v = block(layers, v)
    return mlp(head.mlp, v)


def gated(gate, x, outputs):
    shares = (gate.weight @ x).exp()
    return sum(share * y for share, y in zip(shares, outputs, strict=True)) / shares.sum()


def towers(head, inputs):
    """Weighs the two tasks differently, so that swapping them would show."""
    first, second = map(mlp, head.towers, inputs)
    return first - 2 * second


def shared_bottom(head, e, w, x):
    return towers(head, [mlp(head.bottom, torch.cat(e))] * 2)


def mmoe(head, e, w, x):
    outputs = [mlp(expert, torch.cat(e)) for expert in head.experts]
    return towers(head, [gated(gate, torch.cat(e), outputs) for gate in head.gates])


def ple(head, e, w, x):
    a = b = shared = torch.cat(e)
    for layer in head.layers:
        of_a, of_b, *of_both = map(mlp, layer.experts, (a, b, shared, shared))
        a, b = (
            gated(layer.gates[0], a, [of_a, *of_both]),
            gated(layer.gates[1], b, [of_b, *of_both]),
        )
        if layer is not head.layers[-1]:
            shared = gated(layer.gates[2], shared, [of_a, of_b, *of_both])
    return towers(head, [a, b])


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
        ("nfm", {}, nfm),
        ("ipnn", {}, pnn),
        ("ipnn", {"inner": "factorised"}, pnn),
        ("opnn", {}, pnn),
        ("opnn", {"outer": "pairwise"}, pnn),
        ("pnn", {}, pnn),
        ("dcnv2", {}, dcnv2),
        ("dcnv2", {"cross_layers": 1}, dcnv2),
        ("dcnv2", {"cross_rank": 2}, dcnv2),
        ("dcnv2", {"structure": "stacked"}, dcnv2),
        ("dcnv2", {"structure": "stacked", "cross_rank": 2}, dcnv2),
        ("fcn", {"exponential_layers": 2, "cross_dropout": 0}, fcn),
        ("dlrm", {"bottom_widths": [5]}, dlrm),
        ("finalmlp", {"gate_fields": [["a", "x"], []], "fusion_heads": 2}, finalmlp),
        ("autoint", {"attention_width": 2}, autoint),
        ("autoint", {"attention_width": 2, "structure": "stacked"}, autoint),
        ("xdeepfm", {"cin_widths": [3, 2]}, xdeepfm),
        ("masknet", {"mask_width": 4}, masknet),
        ("masknet", {"mask_width": 4, "structure": "stacked", "mask_norm": False}, masknet),
        ("shared_bottom", {}, shared_bottom),
        ("mmoe", {}, mmoe),
        ("ple", {"experts": 2}, ple),
    ],
)
@pytest.mark.parametrize("training", [True, False])
def test_a_head_is_its_formula(name, options, formula, training):
    torch.manual_seed(0)
    model = HEADS[name].Settings(
        name=name, dim=DIM, mlp=MLPSettings(widths=(6, 4), activation="leaky_relu"), **options
    )
    head = HEADS[name](model, SHAPE).train(training)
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
    fast = head(Fields(rows, numbers, numeric_rows, DIM))
    fast = fast[:, 0] - 2 * fast[:, 1] if model.multi_task else fast
    fast, slow = (
        [logits, *torch.autograd.grad(logits @ mix, inputs, materialize_grads=True)]
        for logits in (fast, torch.stack(slow))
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
    assert [
        type(p).__name__ for p in HEADS[name](HEADS[name].Settings(name=name), SHAPE).products
    ] == kinds


def test_pairwise_outer_products_of_criteo_are_refused_with_advice():
    shape = Shape(tuple(map(str, range(39))), 0, 16)
    with pytest.raises(JobError, match=r"189,696 products .* model.outer: sum_pooled"):
        HEADS["opnn"](HEADS["opnn"].Settings(outer="pairwise"), shape)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_of_each_unit_and_keeps_the_mean(share):
    torch.manual_seed(0)
    layer, x = Dropout(share), torch.ones(100_001, 5)
    assert layer(x).eq(0).float().mean(0).tolist() == pytest.approx([share] * 5, abs=0.006)
    assert layer(x).mean().item() == pytest.approx(1, abs=0.015)
    assert torch.equal(layer.eval()(x), x)


@pytest.mark.parametrize("fields", [1, 2, 5])
def test_inner_products_have_first_and_second_derivatives(fields):
    """A user's head may call it, and differentiate it twice."""
    e = torch.randn(2, fields, DIM, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(inner_products, e)
    assert torch.autograd.gradgradcheck(inner_products, e)


@pytest.mark.parametrize("name", ["ipnn", "dcnv2"])
@pytest.mark.parametrize(("looked_up", "numeric"), [(0, 4), (1, 3), (2, 4), (4, 1), (5, 0)])
def test_the_shortcuts_of_training_hold_for_any_mix_of_fields(name, looked_up, numeric):
    torch.manual_seed(0)
    shape = Shape(tuple("abcdef"[: looked_up + numeric]), numeric, DIM)
    head = HEADS[name](HEADS[name].Settings(name=name, dim=DIM), shape)
    inputs = torch.randn(5, looked_up, DIM), torch.randn(5, numeric), torch.randn(numeric, DIM)
    logits = [head.train(training)(Fields(*inputs, DIM)) for training in (True, False)]
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)

"""The peers' training steps on the reference workload, each as its own docs build it."""

import itertools
import sys
import types
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy, binary_cross_entropy_with_logits

Step = Callable[[], object]
Rows = tuple[Tensor, Tensor, Tensor]
"""Ids [fields, batch], numbers [batch, 13] and labels [batch]."""
DIM, NUMBERS, WIDTHS = 16, 13, (400, 400, 400)


def hidden_layers(inputs: int) -> nn.Sequential:
    sizes = itertools.pairwise((inputs, *WIDTHS))
    return nn.Sequential(*(m for size in sizes for m in (nn.Linear(*size), nn.ReLU())))


def mlp_alone(fields: int, batch: int, device: torch.device, dtype: torch.dtype) -> Step:
    """Forward and backward over all fields' vectors, with no tables and no optimizer."""
    mlp = hidden_layers(fields * DIM).append(nn.Linear(WIDTHS[-1], 1)).to(device, dtype)
    x = torch.randn(batch, fields * DIM, device=device, dtype=dtype, requires_grad=True)
    return lambda: torch.autograd.grad(mlp(x).sum(), [x, *mlp.parameters()])


class PlainModel(nn.Module):
    """One row of 20 holds DeepFM's vector and its first-order weight, as ours does."""

    def __init__(self, name: str, sizes: Sequence[int], bf16: bool, compiled: bool) -> None:
        import torchrec
        from torchrec.modules.crossnet import CrossNet

        super().__init__()
        self.name, self.bf16, self.width = name, bf16, DIM + 4 * (name == "deepfm")
        configs = [
            torchrec.EmbeddingBagConfig(rows, self.width, f"t{i}", feature_names=[f"f{i}"])
            for i, rows in enumerate(sizes)
        ]
        self.tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.numeric = nn.Parameter(torch.randn(NUMBERS, self.width) / 100)
        fields = len(sizes) + NUMBERS
        self.register_buffer("pairs", torch.triu_indices(fields, fields, 1))
        self.mlp = hidden_layers(fields * DIM + len(self.pairs[0]) * (name == "ipnn"))
        self.cross = CrossNet(fields * DIM, 3) if name == "dcnv2" else None
        self.out = nn.Linear(WIDTHS[-1] + fields * DIM * (name == "dcnv2"), 1)
        self.run_head = torch.compile(PlainModel.head) if compiled else PlainModel.head

    def forward(self, ids: object, numbers: Tensor) -> Tensor:
        pooled = self.tables(ids).values().view(len(numbers), -1, self.width)
        return self.run_head(self, pooled, numbers)

    def head(self, pooled: Tensor, numbers: Tensor) -> Tensor:
        rows = torch.cat([pooled, numbers.unsqueeze(2) * self.numeric], 1)
        e, shallow = rows[:, :, :DIM], 0
        if self.name == "deepfm":
            shallow = rows[:, :, DIM].sum(1) + (e.sum(1).square() - e.square().sum(1)).sum(1) / 2
        with torch.autocast(numbers.device.type, torch.bfloat16, self.bf16):
            x = flat = e.flatten(1)
            if self.name == "ipnn":
                x = torch.cat([flat, (e @ e.mT)[:, self.pairs[0], self.pairs[1]]], 1)
            x = self.mlp(x)
            x = torch.cat([x, self.cross(flat)], 1) if self.cross else x
            return self.out(x).squeeze(1).float() + shallow


class PaddedDIN(nn.Module):
    """Looks up only real ids, and pads their vectors to the longest history of the batch."""

    def __init__(self, sizes: Sequence[int], bf16: bool) -> None:
        import torchrec

        super().__init__()
        configs = [
            torchrec.EmbeddingConfig(rows, DIM, f"t{i}", feature_names=[f"f{i}", f"history{i}"])
            for i, rows in enumerate(sizes)
        ]
        self.tables, self.bf16 = torchrec.EmbeddingCollection(configs, torch.device("meta")), bf16
        self.attention = nn.Sequential(nn.Linear(8 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))
        layers = nn.Linear(4 * DIM, 128), nn.ReLU(), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 1)
        self.mlp = nn.Sequential(*layers)

    def forward(self, ids: object, longest: int) -> Tensor:
        found = self.tables(ids)
        q = torch.cat([found[f"f{i}"].values() for i in range(2)], 1)
        k = torch.cat([found[f"history{i}"].to_padded_dense(longest) for i in range(2)], 2)
        wide, lengths = q[:, None].expand_as(k), found["history0"].lengths()[:, None]
        with torch.autocast(q.device.type, torch.bfloat16, self.bf16):
            weights = self.attention(torch.cat([wide, k, wide - k, wide * k], 2)).float().exp()
            pooled = (weights * k).sum(1) / lengths.clamp(min=1)  # the padding is zeros
            return self.mlp(torch.cat([q, pooled], 1)).squeeze(1).float()


def padded_din(
    sizes: Sequence[int], batches: Sequence[Rows], device: torch.device, bf16: bool
) -> Step:
    """Its ids are [2, batch, 1 + length]: the candidate, and the history padded with zeros."""
    import torchrec

    def inputs(ids: Tensor, _: Tensor, labels: Tensor) -> tuple[object, int, Tensor]:
        parts = [part for own in ids for part in (own[:, :1], own[:, 1:])]
        lengths = torch.cat([(part != 0).sum(1) for part in parts]).int()
        values, keys = torch.cat([p[p != 0] for p in parts]), ["f0", "history0", "f1", "history1"]
        keyed = torchrec.KeyedJaggedTensor(keys, values, lengths=lengths)
        return keyed.to(device), int(lengths.max()), labels.to(device)

    data = [inputs(*batch) for batch in batches]
    return _training(PaddedDIN(sizes, bf16), len(sizes), device, itertools.cycle(data))


def plain_torchrec(
    name: str,
    sizes: Sequence[int],
    batches: Sequence[Rows],
    device: torch.device,
    bf16: bool,
    tuned: bool,
) -> Step:
    """Its batches are on the device already. `tuned` compiles the head, and fuses Adam."""
    import torchrec

    keys = [f"f{i}" for i in range(len(sizes))]
    lengths = torch.ones(batches[0][0].numel(), dtype=torch.int32, device=device)
    data = (
        (torchrec.KeyedJaggedTensor(keys, ids.flatten(), lengths=lengths), numbers, labels)
        for ids, numbers, labels in itertools.cycle([[p.to(device) for p in b] for b in batches])
    )
    return _training(PlainModel(name, sizes, bf16, tuned), len(sizes), device, data, tuned)


def _training(
    plain: nn.Module,
    tables: int,
    device: torch.device,
    data: Iterator[tuple],
    fused_adam: bool = False,
) -> Step:
    """With fused row-wise Adagrad and Adam. `data` gives the inputs, then the labels."""
    import torchrec
    from torchrec.distributed import DistributedModelParallel
    from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
    from torchrec.distributed.planner.types import ParameterConstraints
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    adagrad = torchrec.optim.RowWiseAdagrad
    apply_optimizer_in_backward(adagrad, plain.tables.parameters(), {"lr": 0.01})
    fused = {f"t{i}": ParameterConstraints(["table_wise"], ["fused"]) for i in range(tables)}
    planner = EmbeddingShardingPlanner(Topology(1, device.type), constraints=fused, debug=False)
    plan = planner.collective_plan(plain)
    model = DistributedModelParallel(plain, device=device, plan=plan)
    dense = [p for key, p in plain.named_parameters() if not key.startswith("tables.")]
    optimizer = torch.optim.Adam(dense, fused=fused_adam or None)

    def step() -> None:
        *inputs, labels = next(data)
        logits = model(*inputs)
        optimizer.zero_grad()
        binary_cross_entropy_with_logits(logits, labels).backward()
        optimizer.step()

    return step


def deepctr(sizes: Sequence[int], batches: Sequence[Rows], device: torch.device) -> Step:
    """Its DeepFM with Adam, as in its README, but without the cost of its L2 terms."""
    # Importing it would ask PyPI for a newer version.
    sys.modules["deepctr_torch.utils"] = types.SimpleNamespace(check_version=lambda version: None)
    from deepctr_torch.inputs import DenseFeat, SparseFeat
    from deepctr_torch.models import DeepFM

    columns = [SparseFeat(f"C{i}", int(rows), DIM) for i, rows in enumerate(sizes)]
    columns += [DenseFeat(f"I{i}") for i in range(NUMBERS)]
    model = DeepFM(columns, columns, dnn_hidden_units=WIDTHS, device=str(device))
    optimizer = torch.optim.Adam(model.parameters())
    data = itertools.cycle(
        [(torch.cat([ids.T, x], 1).to(device), y.to(device)) for ids, x, y in batches]
    )

    def step() -> None:
        inputs, labels = next(data)
        optimizer.zero_grad()
        binary_cross_entropy(model(inputs).squeeze(1), labels).backward()
        optimizer.step()

    return step

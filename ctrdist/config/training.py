"""The sections that say how a model learns: `train`, `tables` and `validation`."""

import re
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ctrdist.config.parts import Parts
from ctrdist.config.section import Affects, Place, Section

if TYPE_CHECKING:
    from ctrdist.objectives.grouped import GroupLoss

LOSSES: Parts["GroupLoss"] = Parts(
    "ctrdist.objectives",
    {
        "pointwise": "grouped:no_losses",
        "pairwise": "pairwise:pairwise_losses",
        "softmax": "softmax:softmax_losses",
    },
)

Sharding = Literal[
    "auto", "table_wise", "row_wise", "column_wise", "table_row_wise", "table_column_wise"
]
MAX_BATCH = 2**24


class Train(Section):
    affects = Affects.TRAINING

    batch_size: PositiveInt = 4096
    """Rows per step over all workers, up to 2²⁴. See [Defaults](defaults.md)."""
    epochs: Annotated[PositiveInt, Affects.EXECUTION] = 1
    """Passes over the training split. The [default](defaults.md) follows from the rows."""
    loss: Annotated[str, LOSSES] = "pointwise"
    """What is added to each row's own loss, over the rows of its [group](ranking.md#losses)."""
    seed: NonNegativeInt = 0
    """Seeds the initial weights, the reading order and dropout."""
    shuffle: bool = True
    """If false, rows are trained in the order of their files."""
    shuffle_rows: PositiveInt = 262_144
    """The shuffle buffer in rows, summed over all workers. At least 8 batches are used."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the head's matmuls in training, and [between workers](performance.md#between-workers)."""
    compile: Annotated[Literal["auto"] | bool, Affects.EXECUTION] = "auto"
    """Use `torch.compile` (needs g++). `auto`: from 5M trained rows, except on CPU with dropout."""
    optimizer: Literal["adam", "sgd", "rmsprop", "adagrad"] = "adam"
    """The optimizer of the head and of replicated tables."""
    lr: NonNegativeFloat = 1e-3
    """The head's learning rate. Its default [follows a large batch](defaults.md#large-batches)."""
    weight_decay: NonNegativeFloat = 0
    """The λ of the L2 penalty λ/2·‖w‖² on the head's weight matrices."""
    clip_norm: PositiveFloat | None = None
    """Clip the joint gradient norm of the head and the looked-up embeddings to this value."""
    max_skipped_share: Annotated[float, Affects.EXECUTION] = Field(default=0.05, ge=0, le=1)
    """A batch whose loss is not finite is skipped. Past this fraction of rows, the run fails."""
    warmup_steps: NonNegativeInt = 0
    """Warm all learning rates up linearly over the first N steps. A large batch gets a warm-up."""
    decay: Literal["none", "linear", "cosine", "cycles"] = "none"
    """How the rates fall to 0. `cycles` is linear, several times: 13 epochs are 1, 3 and 9."""
    warm_start: Annotated[Place | None, Affects.FILES] = None
    """An earlier run, whose encoder and weights this one starts from."""
    update_from: Annotated[Place | None, Affects.FILES] = None
    """The run that this one goes on from, with growing vocabularies. `ctrdist update` sets it."""
    accept: Annotated[bool, Affects.EXECUTION] = False
    """Take an update that its checks would stop. `ctrdist update --accept` sets it."""


class Tables(Section):
    affects = Affects.TRAINING

    optimizer: Literal["rowwise_adagrad", "adagrad", "sgd", "adam"] = "rowwise_adagrad"
    """The optimizer of sharded tables, fused into their backward pass. `adam` needs CUDA."""
    lr: NonNegativeFloat = 0.01
    """The learning rate of sharded tables. Its default may follow a large batch too."""
    initial_sum: NonNegativeFloat = 1
    """Adagrad's sums start at this / batch size², so rare ids take small steps."""
    forget: float = Field(default=0, ge=0, lt=1)
    """Adagrad's sums shrink by this fraction each step, so that old ids can go on learning."""
    l2: NonNegativeFloat = 0
    """The λ of the L2 penalty λ/2·‖row‖² on all rows, whether or not a batch uses them."""
    shrink: NonNegativeFloat = 0
    """Sharded rows shrink by a factor of e^N an epoch, so a rare id can't learn its own labels."""
    replicate_up_to: NonNegativeInt = 0
    """Tables with at most N rows are replicated on every worker, and use `train.optimizer`."""
    replicated_lr: NonNegativeFloat | None = None
    """The learning rate of replicated tables. By default `train.lr`."""
    dtype: Literal["fp32", "fp16"] = "fp32"
    """The data type of sharded tables' weights."""
    sharding: Annotated[Sharding, Affects.EXECUTION] = "auto"
    """How tables are sharded. `auto` balances the workers by their ids and memory."""
    pin: Annotated[dict[str, Sharding], Affects.EXECUTION] = Field(default_factory=dict)
    """Overrides `sharding` for individual tables, by table name."""

    @model_validator(mode="after")
    def _same_maths_under_any_plan(self) -> Self:
        if self.l2 and self.dtype == "fp16":
            raise ValueError("the steps of `l2` are too small for fp16 tables")
        if self.forget and not self.is_adagrad:
            raise ValueError("`forget` applies only to adagrad and rowwise_adagrad")
        if self.optimizer == "adam" and self.dtype == "fp16":
            raise ValueError("adam's state stays fp32, so fp16 would save little; use fp32")
        if any("column" in kind for kind in self.kinds) and self.optimizer == "rowwise_adagrad":
            raise ValueError(
                "rowwise_adagrad would keep a state for each column shard, and so learn "
                "differently; shard by table or row, or use adagrad"
            )
        return self

    @property
    def is_adagrad(self) -> bool:
        return self.optimizer.endswith("adagrad")

    @property
    def kinds(self) -> set[str]:
        return {self.sharding, *self.pin.values()}


class Validation(Section):
    affects = Affects.TRAINING

    every_steps: PositiveInt | None = None
    """Validate every N steps, as well as at the end of each epoch."""
    max_rows: PositiveInt | None = None
    """Validate on at most N rows during training. The final metrics use all rows."""
    metric: str | None = None
    """What picks the best checkpoint: a first task's [metric](models.md#metrics), or `ndcg@10`."""
    tasks: Literal["all", "first"] = "all"
    """Which of [several tasks](models.md#several-tasks) have a say in the best checkpoint."""
    patience: Annotated[PositiveInt | None, Affects.EXECUTION] = None
    """Stop early after N validations without improvement."""
    plateau_factor: float = Field(default=1, gt=0, le=1)
    """Multiply all learning rates by this factor on a plateau."""
    plateau_patience: PositiveInt = 1
    """N validations without improvement count as a plateau."""

    @property
    def top(self) -> int | None:
        """The k of a metric such as `ndcg@10`."""
        match = re.fullmatch(r"\w+@([1-9]\d{0,8})", self.metric or "")
        return int(match[1]) if match else None

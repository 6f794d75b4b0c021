"""The sections that say how a model learns: `train`, `tables` and `validation`."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from ctrdist.config.section import Place, Section

Sharding = Literal[
    "auto", "table_wise", "row_wise", "column_wise", "table_row_wise", "table_column_wise"
]


class Train(Section):
    batch_size: PositiveInt = 4096
    """Rows a step over all workers."""
    epochs: PositiveInt = 1
    """Passes over the training split."""
    seed: NonNegativeInt = 0
    """Seeds the first weights, the reading order and dropout."""
    shuffle: bool = True
    """If false, rows are trained in the order of their files."""
    shuffle_rows: PositiveInt = 262_144
    """Rows mixed at a time, over all workers; at least 8 batches."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the head's matrix products in training. `auto` is bf16 where the hardware has it."""
    compile: Literal["auto"] | bool = "auto"
    """Compile the head. It needs g++. `auto` does from 5M rows, but on CPU not with dropout."""
    optimizer: Literal["adam", "sgd", "rmsprop", "adagrad"] = "adam"
    """For the head and for replicated tables."""
    lr: PositiveFloat = 1e-3
    """The head's learning rate."""
    weight_decay: NonNegativeFloat = 0
    """λ of the penalty λ/2·‖w‖² on the head's matrices."""
    clip_norm: PositiveFloat | None = None
    """Limits the joint norm of the gradients of the head and of the looked-up vectors."""
    warmup_steps: NonNegativeInt = 0
    """All rates rise linearly over so many steps."""
    decay: Literal["none", "linear", "cosine"] = "none"
    """How they then fall towards 0 at the last step."""
    warm_start: Place | None = None
    """An earlier run, whose encoder and weights this one starts from."""


class Tables(Section):
    optimizer: Literal["rowwise_adagrad", "adagrad", "sgd", "adam"] = "rowwise_adagrad"
    """Fused into the backward pass of sharded tables. `adam` needs CUDA."""
    lr: PositiveFloat = 0.01
    """The learning rate of sharded tables."""
    l2: NonNegativeFloat = 0
    """λ of λ/2·‖row‖² on every row. For sharded tables it costs a pass over them each step."""
    replicate_up_to: NonNegativeInt = 0
    """Tables of at most so many rows are copied to each worker and use `train.optimizer`."""
    replicated_lr: PositiveFloat | None = None
    """Their learning rate, if not `train.lr`."""
    dtype: Literal["fp32", "fp16"] = "fp32"
    """How sharded tables are stored."""
    sharding: Sharding = "auto"
    """How tables are sharded. `auto` leaves it to TorchRec's planner."""
    pin: dict[str, Sharding] = Field(default_factory=dict)
    """The sharding of single tables, by name."""

    @model_validator(mode="after")
    def _same_maths_under_any_plan(self) -> Self:
        if self.l2 and self.dtype == "fp16":
            raise ValueError("the steps of `l2` are too small for fp16 tables")
        if self.optimizer == "adam" and self.dtype == "fp16":
            raise ValueError("adam's state stays fp32, so fp16 would save little; use fp32")
        if any("column" in kind for kind in self.kinds) and self.optimizer == "rowwise_adagrad":
            raise ValueError(
                "rowwise_adagrad would keep a state for each column shard, and so learn "
                "differently; shard by table or row, or use adagrad"
            )
        return self

    @property
    def kinds(self) -> set[str]:
        return {self.sharding, *self.pin.values()}


class Validation(Section):
    every_steps: PositiveInt | None = None
    """Validate so often, besides at the end of each epoch."""
    max_rows: PositiveInt | None = None
    """Validate on at most so many rows during training. The final figures use all."""
    metric: Literal["auc", "logloss", "rmse", "mae"] | None = None
    """What "best" means. By default `auc`, or `rmse` for regression."""
    patience: PositiveInt | None = None
    """Stop after so many validations without a new best, and end with the best checkpoint."""
    plateau_factor: float = Field(default=1, gt=0, le=1)
    """Multiplies all rates on a plateau."""
    plateau_patience: PositiveInt = 1
    """So many validations without a new best are a plateau."""

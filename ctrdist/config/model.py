"""The `model` section."""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, PositiveFloat, PositiveInt, model_validator

from ctrdist.config.section import Affects, Place, Section

Name = Literal[
    "lr", "fm", "dnn", "fnn", "ipnn", "opnn", "pnn", "wide_deep", "deepfm", "dcnv2", "dlrm",
    "finalmlp", "autoint", "xdeepfm", "masknet", "shared_bottom", "mmoe", "ple",
]  # fmt: skip
MULTI_TASK = ("shared_bottom", "mmoe", "ple")


class MLPSettings(Section):
    affects = Affects.MODEL

    widths: tuple[PositiveInt, ...] = Field(default=(400, 400, 400), min_length=1)
    """The width of each hidden layer. `model.mlp` has [64, 64] for up to 100,000 rows."""
    activation: Literal["relu", "leaky_relu", "gelu", "silu", "tanh"] = "relu"
    """The activation function of the hidden layers."""
    batch_norm: bool = False
    """Add batch norm, over each worker's own rows. Workers average their running statistics."""
    dropout: Annotated[float, Affects.TRAINING] = Field(default=0, ge=0, lt=1)
    """The dropout probability. Under a million rows, `model.mlp` without `widths` has 0.2."""


class Model(Section):
    affects = Affects.MODEL

    name: Name = "deepfm"
    """One of the built-in models."""
    head: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """A custom head, as `module:Class`. It overrides `name`."""
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Free-form settings for the custom head."""
    dim: int = Field(default=16, ge=1, le=1020)
    """The embedding dimension."""
    init_std: Annotated[PositiveFloat, Affects.TRAINING] = 0.01
    """The standard deviation of the initial embeddings."""
    init_from: Annotated[Place | None, Affects.FILES] = None
    """A trained run whose embedding tables initialise this model's, as FNN needs."""
    mlp: MLPSettings = MLPSettings()
    sequence: Literal["mean", "din", "bst"] = "mean"
    """How a history becomes a field: its mean, attention by the candidate, or a Transformer."""
    sequence_width: PositiveInt = 32
    """The hidden units of DIN's attention, and of BST's feed-forward layer."""
    merge: Literal["sum", "learned"] = "sum"
    """DeepFM: add the FM's and the MLP's logits as they are, or with learned weights."""
    inner: Literal["pairwise", "factorised"] = "pairwise"
    """IPNN and PNN: the form of the inner product."""
    outer: Literal["sum_pooled", "pairwise"] = "sum_pooled"
    """OPNN and PNN: the form of the outer product."""
    cross_layers: PositiveInt = 3
    """DCNv2: the depth of the cross network."""
    cross_rank: PositiveInt | None = None
    """DCNv2: the rank of the cross layers' matrices. By default they have full rank."""
    structure: Literal["parallel", "stacked"] = "parallel"
    """DCNv2 and AutoInt: the MLP runs beside the other layers, or on their output. MaskNet too."""
    bottom_widths: tuple[PositiveInt, ...] = (512, 256)
    """DLRM: the hidden layers of the MLP over the numeric fields."""
    second_mlp: MLPSettings | None = None
    """FinalMLP: the MLP of the second stream, with the keys of `mlp`. By default the same."""
    gate_widths: tuple[PositiveInt, ...] = Field(default=(64,), min_length=1)
    """FinalMLP: the hidden layers of each stream's feature gate."""
    gate_fields: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    """FinalMLP: the input fields of each of the two gates. A gate with none learns a constant."""
    fusion_heads: PositiveInt = 1
    """FinalMLP: the number of heads of the bilinear fusion."""
    attention_heads: PositiveInt = 2
    """AutoInt and BST: the number of attention heads."""
    attention_layers: PositiveInt = 3
    """AutoInt: the number of self-attention layers."""
    attention_width: PositiveInt = 16
    """AutoInt: the width of each attention head."""
    cin_widths: tuple[PositiveInt, ...] = Field(default=(32, 32), min_length=1)
    """xDeepFM: the feature maps of each layer of the compressed interaction network."""
    mask_blocks: PositiveInt = 3
    """MaskNet: the number of mask blocks."""
    mask_norm: bool = True
    """MaskNet: layer-normalise each embedding. That undoes `tables.l2`'s shrinking of rare ids."""
    mask_width: PositiveInt = 64
    """MaskNet: the width of each block's output."""
    experts: PositiveInt = 4
    """MMoE and PLE: the number of shared experts. Each is an MLP with the settings of `mlp`."""
    task_experts: PositiveInt = 1
    """PLE: the number of experts that each task has to itself."""
    expert_layers: PositiveInt = 2
    """PLE: the number of extraction layers."""
    tower: MLPSettings = MLPSettings(widths=(64,))
    """Shared bottom, MMoE and PLE: each task's own MLP, with the keys of `mlp`."""

    @model_validator(mode="after")
    def _heads_divide_streams(self) -> Self:
        widths = (self.mlp.widths[-1], (self.second_mlp or self.mlp).widths[-1])
        if any(width % self.fusion_heads for width in widths):
            raise ValueError(f"`fusion_heads` must divide both streams' last widths, {widths}")
        return self

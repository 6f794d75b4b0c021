"""The `model` section."""

import pkgutil
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    PositiveInt,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    model_serializer,
)

from ctrdist.config.parts import Parts
from ctrdist.config.section import Affects, Place, Section
from ctrdist.errors import suggestion
from ctrdist.stored.seal import STORED

HEADS: Parts[Any] = Parts(
    "ctrdist.model.heads",
    {
        "lr": "lr:LR",
        "fm": "fm:FM",
        "dnn": "dnn:DNN",
        "fnn": "fnn:FNN",
        "ipnn": "pnn:IPNN",
        "opnn": "pnn:OPNN",
        "pnn": "pnn:PNN",
        "wide_deep": "wide_deep:WideDeep",
        "deepfm": "deepfm:DeepFM",
        "nfm": "nfm:NFM",
        "dcnv2": "dcnv2:DCNv2",
        "fcn": "fcn:FCN",
        "dlrm": "dlrm:DLRM",
        "finalmlp": "finalmlp:FinalMLP",
        "autoint": "autoint:AutoInt",
        "xdeepfm": "xdeepfm:XDeepFM",
        "masknet": "masknet:MaskNet",
        "shared_bottom": "shared_bottom:SharedBottom",
        "mmoe": "mmoe:MMoE",
        "ple": "ple:PLE",
    },
)
"""Each is an `nn.Module` whose `Settings` is a subclass of `Model`."""
RETRIEVERS: Parts[Any] = Parts(
    "ctrdist.model.retrievers",
    {"two_tower": "two_tower:TwoTower", "sasrec": "sasrec:SASRec", "hstu": "hstu:HSTU"},
)
"""The same for `task: retrieval`, with subclasses of `RetrievalModel`."""
_CUSTOM = "a head of your own"


class MLPSettings(Section):
    affects = Affects.MODEL

    widths: tuple[PositiveInt, ...] = Field(default=(400, 400, 400), min_length=1)
    """The width of each hidden layer."""
    activation: Literal["relu", "leaky_relu", "gelu", "silu", "tanh"] = "relu"
    """The activation function of the hidden layers."""
    batch_norm: bool = False
    """Add batch norm, over each worker's own rows. Workers average their running statistics."""
    dropout: Annotated[float, Affects.TRAINING] = Field(default=0, ge=0, lt=1)
    """The dropout probability."""


class Model(Section):
    """The keys of every model. A job's `model` is of the subclass that its head names."""

    affects = Affects.MODEL
    model_config = ConfigDict(extra="allow")  # the keys of other heads; see `warnings`
    multi_task: ClassVar[bool] = False
    """Whether the head gives a logit for each of several tasks."""
    starts_from: ClassVar[str | None] = None
    """The head whose trained run `init_from` must name."""

    name: Annotated[str, HEADS] = "deepfm"
    """By default [often `nfm`](defaults.md). Retrieval takes `two_tower`, `sasrec` or `hstu`."""
    head: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """A head of your own, as `module:Class`. It overrides `name`, and gets every head's keys."""
    dim: int = Field(default=16, ge=1, le=1020)
    """The embedding dimension. The default follows from the rows, like that of `mlp`."""
    init_std: Annotated[PositiveFloat, Affects.TRAINING] = 0.01
    """The standard deviation of the initial embeddings."""
    init_from: Annotated[Place | None, Affects.FILES] = None
    """A trained run whose embedding tables initialise this model's, as FNN needs."""
    sequence: Literal["mean", "din", "bst"] = "mean"
    """How a history becomes a field: its mean, attention by the candidate, or a Transformer."""
    sequence_width: PositiveInt = 32
    """The hidden units of DIN's attention, and of BST's feed-forward layer."""
    attention_heads: PositiveInt = 2
    """The number of attention heads of BST, and of `autoint`."""

    @classmethod
    def variants(cls) -> Mapping[str, type["Model"]]:
        built_in = {name: head.Settings for name, head in (*HEADS.items(), *RETRIEVERS.items())}
        return built_in | {_CUSTOM: CustomModel}

    @model_serializer(mode="wrap")
    def _without_unused_keys(
        self, dump: SerializerFunctionWrapHandler, info: SerializationInfo
    ) -> dict[str, Any]:
        """They stay among the keys that were given, for an override that picks another head."""
        unused = () if info.exclude_unset else self.model_extra or ()
        return {key: value for key, value in dump(self).items() if key not in unused}

    @property
    def has_dropout(self) -> bool:
        """Whether a key of the head turns dropout on."""
        sections = [self, *(value for value in vars(self).values() if isinstance(value, Section))]
        return any(vars(section).get("dropout") for section in sections)

    def warnings(self) -> list[str]:
        """One for each key that was given, and that only other heads use."""
        return [
            f"model.{key} has no effect, as {self.name} doesn't use it. It is for "
            f"{', '.join(_heads_with(key))}"
            for key in self.model_extra or ()
        ]


class DeepModel(Model):
    """The keys of a head with an MLP."""

    mlp: MLPSettings = MLPSettings()


class MultiTaskModel(DeepModel):
    multi_task = True

    tower: MLPSettings = MLPSettings(widths=(64,))
    """Each task's own MLP, with the keys of `mlp`."""


class CustomModel(DeepModel):
    multi_task = True
    starts_from = None

    options: dict[str, JsonValue] = Field(default_factory=dict)
    """Free-form settings."""


class RetrievalModel(Model):
    name: Annotated[str, RETRIEVERS] = "two_tower"
    layers: int = Field(default=2, ge=0, le=64)
    """The number of residual blocks. The default [follows the model](retrieval.md#defaults)."""
    dropout: Annotated[float, Affects.TRAINING] = Field(default=0, ge=0, lt=1)
    """The dropout probability."""
    temperature: Annotated[PositiveFloat, Affects.TRAINING] = 0.09
    """The loss takes the cosine of a user and an item, divided by this, as their logit."""


class NextItemModel(RetrievalModel):
    """It reads a user's events in their order, and is trained on all of them in one pass."""


def head_settings(given: Any, info: ValidationInfo | None = None) -> Any:
    """Validates a `model` section as the settings of the head that it names."""
    if not isinstance(given, Mapping):
        return given
    name = given.get("name", Model.model_fields["name"].default)
    if given.get("head"):
        settings = pkgutil.resolve_name("ctrdist.model.heads.custom:EveryHeadsKeys")
    elif isinstance(name, str) and name in HEADS:
        settings = HEADS[name].Settings
    elif isinstance(name, str) and name in RETRIEVERS:
        settings = RETRIEVERS[name].Settings
    else:
        return Model.model_validate(given)  # which refuses the name
    context = info.context if info else None
    unused = [key for key in given if key not in settings.model_fields]
    if context == STORED:
        given = {key: value for key, value in given.items() if key not in unused}
    elif unknown := [key for key in unused if not _heads_with(key)]:
        keys = {key: None for variant in Model.variants().values() for key in variant.model_fields}
        hint = suggestion(unknown[0], keys).replace("mean '", "mean 'model.")
        raise ValueError(f"unknown key 'model.{unknown[0]}'; {hint}")
    model = settings.model_validate({**given, "name": name}, context=context)
    if "name" not in given:
        model.model_fields_set.remove("name")
    return model


def _heads_with(key: str) -> list[str]:
    return [name for name, settings in Model.variants().items() if key in settings.model_fields]

"""The whole job, and the sections that say where and how it runs."""

import os
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from ctrdist.config.data import Data
from ctrdist.config.features import Feature, check_fields, fields_of
from ctrdist.config.legacy import LegacyRule
from ctrdist.config.model import (
    HEADS,
    RETRIEVERS,
    Model,
    NextItemModel,
    RetrievalModel,
    head_settings,
)
from ctrdist.config.retrieval import RetrievalSettings
from ctrdist.config.section import Affects, Place, Section
from ctrdist.config.tasks import OBJECTIVES, Task, TaskName, TaskSettings, tasks_of
from ctrdist.config.training import Tables, Train, Validation
from ctrdist.config.tune import Tune
from ctrdist.errors import suggestion
from ctrdist.stored.run_folder import RunFolder

if TYPE_CHECKING:
    from ctrdist.metrics.metric import Metric
    from ctrdist.metrics.ranking import RankingMetric


class Checkpoints(Section):
    affects = Affects.EXECUTION

    every_steps: PositiveInt | None = None
    """Save a checkpoint every N steps."""
    every_seconds: PositiveFloat | None = 600
    """Also save when N seconds have passed since the last checkpoint."""
    keep: PositiveInt = 2
    """Keep the newest N checkpoints, and the best one."""
    same_files: bool = False
    """Resume with the training and validation files that the run began with, ignoring new ones."""


class Log(Section):
    affects = Affects.EXECUTION

    every_steps: PositiveInt = 20
    """Log to `metrics.jsonl` and TensorBoard every N steps."""
    histograms: bool = False
    """Also log a histogram of each layer's output, and its fraction of zeros."""
    trace_steps: tuple[PositiveInt, PositiveInt] | None = None
    """`[first, last]`: write a profiler trace of rank 0 over these steps."""
    mlflow: str | None = None
    """An MLflow tracking URI, which gets the job, the metrics and the report."""

    @field_validator("mlflow")
    @classmethod
    def _no_credentials(cls, uri: str | None) -> str | None:
        if uri and re.match(r"[\w+]+://[^/]*@", uri):
            raise ValueError("holds credentials; give them in MLFLOW_TRACKING_* variables instead")
        return uri


class Resources(Section):
    affects = Affects.EXECUTION

    workers: PositiveInt | tuple[PositiveInt, PositiveInt] = 1
    """Training processes, one per GPU: a number, or `[min, max]` for an elastic run."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` is `cuda` if the cluster has a GPU when the job starts."""
    cpus_per_worker: PositiveInt | None = None
    """Threads per worker. By default 1 on a cluster, and otherwise a share of the cores."""
    readers_per_worker: PositiveInt = 1
    """The number of Ray Data actors that read, shuffle and pack batches for each worker."""
    address: str | None = None
    """A running Ray cluster, as `auto` or `host:port`. By default `RAY_ADDRESS`, or none."""
    max_restarts: NonNegativeInt = 10
    """Restart up to N times after a lost or hung worker, and then fail the run."""
    resize_seconds: PositiveFloat = 60
    """An elastic run checks every N seconds whether it can add workers."""
    timeout_seconds: PositiveFloat = 900
    """A worker that makes no progress for N seconds counts as hung."""
    interface: str | None = None
    """The network interface for NCCL and gloo."""
    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables of the workers, such as `NCCL_DEBUG`. Not for secrets."""

    @field_validator("env")
    @classmethod
    def _no_secrets(cls, env: dict[str, str]) -> dict[str, str]:
        for name in env:
            if re.search(r"(^|_)(TOKEN|SECRET|PASSWORD|ACCESS_KEY|API_KEY)(_|$)", name.upper()):
                raise ValueError(f"{name} would be stored with the run; set it on the nodes")
        return env

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.worker_range[0] > self.worker_range[1]:
            raise ValueError("`workers` must be [min, max]")
        return self

    @property
    def cluster_address(self) -> str | None:
        address = self.address or os.environ.get("RAY_ADDRESS")
        return None if address == "local" else address

    @property
    def worker_range(self) -> tuple[int, int]:
        return (self.workers, self.workers) if isinstance(self.workers, int) else self.workers


class Job(Section):
    affects = Affects.ROWS | Affects.MODEL

    run_dir: Annotated[Place, Affects.FILES]
    """A folder or an `s3://` URI for everything that the run writes."""
    task: Annotated[str, OBJECTIVES] = "binary"
    """The [objective](models.md#objectives): what kind of thing the label is."""
    retrieval: RetrievalSettings | None = None
    data: Data
    features: dict[str, Feature] = Field(min_length=1)
    tasks: dict[TaskName, TaskSettings] = Field(default_factory=dict)
    model: Annotated[SerializeAsAny[Model], BeforeValidator(head_settings)] = Field(
        default_factory=lambda: head_settings({})
    )
    train: Train = Train()
    tables: Tables = Tables()
    validation: Validation = Validation()
    checkpoint: Checkpoints = Checkpoints()
    log: Log = Log()
    resources: Resources = Resources()
    tune: Annotated[Tune | None, Affects.EXECUTION] = None
    legacy: Annotated[tuple[LegacyRule, ...], Affects.ROWS] = ()
    """Rules of older formats that a stored model or run rests on. ctrdist sets this itself."""

    @model_validator(mode="before")
    @classmethod
    def _with_a_retrieval_model(cls, tree: Any) -> Any:
        if not isinstance(tree, dict) or tree.get("task") != "retrieval":
            return tree
        model = tree.get("model", {})
        if not isinstance(model, dict):
            return tree
        return tree | {"model": {"name": RetrievalModel().name} | model}

    @field_validator("features")
    @classmethod
    def _fields_agree(cls, features: dict[str, Feature]) -> dict[str, Feature]:
        check_fields(fields_of(features))
        return features

    @field_validator("tasks")
    @classmethod
    def _tasks_agree(cls, tasks: dict[str, TaskSettings]) -> dict[str, TaskSettings]:
        tasks_of(tasks)
        return tasks

    @model_validator(mode="after")
    def _fits_retrieval(self) -> Self:
        if self.task != "retrieval":
            if self.retrieval or isinstance(self.model, RetrievalModel):
                key = "retrieval" if self.retrieval else f"model.name: {self.model.name}"
                raise ValueError(f"{key} needs `task: retrieval`")
            return self
        if not self.retrieval:
            raise ValueError(
                "`task: retrieval` needs the columns retrieval.user and retrieval.item"
            )
        if not isinstance(self.model, RetrievalModel):
            raise ValueError(f"model.name: retrieval takes {', '.join(RETRIEVERS)}")
        given = {"data.group": self.data.group, "data.label": self.data.label != "label"}
        if stray := [key for key, is_given in given.items() if is_given]:
            raise ValueError(f"{stray[0]} does not apply to retrieval, where each row is an event")
        self.retrieval.check_fields(fields_of(self.features))
        if self.predicts_next_items:
            self.retrieval.events_field(fields_of(self.features))
        return self

    @model_validator(mode="after")
    def _tasks_replace_the_label(self) -> Self:
        if not self.tasks:
            return self
        given = {
            "task": self.task != "binary",
            "data.label": self.data.label not in ("label", self.all_tasks[0].label),
            "data.positive": self.data.positive,
        }
        if stray := [key for key, is_given in given.items() if is_given]:
            raise ValueError(f"{stray[0]} does not apply with `tasks`; each task has its own")
        if self.data.keep_negatives < 1:
            raise ValueError("data.keep_negatives does not apply with `tasks`: it would bias them")
        if len(self.tasks) > 1 and not self.model.multi_task:
            heads = (name for name, head in HEADS.items() if head.Settings.multi_task)
            raise ValueError(
                f"model.name: {self.model.name} gives one logit, but there are {len(self.tasks)} "
                f"tasks; use {', '.join(heads)} or a head of your own"
            )
        return self

    @model_validator(mode="after")
    def _fits_the_fields(self) -> Self:
        fields = fields_of(self.features)
        tables = [field.table for field in fields if field.table]
        for name in self.tables.pin:
            if name not in tables:
                raise ValueError(f"tables.pin: no table {name!r}; {suggestion(name, tables)}")
        for task in () if self.retrieval else self.all_tasks:
            if any(field.column.casefold() == task.label.casefold() for field in fields):
                raise ValueError(f"features: {task.label!r} is the label, so it can't be a field")
        return self

    @model_validator(mode="after")
    def _fits_the_objective(self) -> Self:
        first = self.all_tasks[0]
        metrics = (*first.objective.metrics, *self.ranking_metrics)
        choices = [metric.name for metric in metrics if metric.higher_is_better is not None]
        if self.metric not in choices and first.objective.ranking_metrics(self.metric):
            raise ValueError(f"validation.metric: {self.metric} needs data.group")
        if self.metric not in choices:
            raise ValueError(
                f"validation.metric: a {first.kind} task has no {self.metric} to choose by; "
                f"{suggestion(self.metric, choices)}"
            )
        if not first.binary and (self.data.positive or self.data.keep_negatives < 1):
            raise ValueError(f"data.positive and data.keep_negatives don't apply to {first.kind}")
        return self

    @model_validator(mode="after")
    def _has_groups_and_times(self) -> Self:
        loss = self.train.loss
        if loss != "pointwise" and not self.data.group:
            raise ValueError(f"train.loss: {loss} needs data.group: the column of the request")
        if loss != "pointwise" and not any(task.binary for task in self.all_tasks):
            raise ValueError(f"train.loss: {loss} is for clicks, and no task is binary")
        if self.data.time or self.retrieval:  # whose events are otherwise in the files' order
            return self
        if self.data.split.last_of:
            raise ValueError(
                "data: `split.last_of` needs `time`: the column that orders the events"
            )
        built = [field.name for field in fields_of(self.features) if field.built]
        if built:
            raise ValueError(
                f"features: {built[0]!r} is built, which needs data.time: the column that orders "
                "the events"
            )
        return self

    @model_validator(mode="after")
    def _has_one_start(self) -> Self:
        starts = {
            "model.init_from": self.model.init_from,
            "train.warm_start": self.train.warm_start,
            "train.update_from": self.train.update_from,
        }
        given = [key for key, run in starts.items() if run]
        if len(given) > 1:
            raise ValueError(f"give {given[0]} or {given[1]}, not both")
        return self

    def without_head(self) -> Self:
        """Enough to prepare rows with. Unpickling it imports no head, and so no torch."""
        kind = NextItemModel if self.predicts_next_items else Model
        return self.model_copy(update={"model": kind(dim=self.model.dim)})

    def at_top(self, top: int) -> Self:
        """For retrieval, the job whose metrics are at this k."""
        if not self.retrieval:
            return self
        return self.model_copy(update={"validation": Validation(metric=f"ndcg@{top}")})

    @property
    def predicts_next_items(self) -> bool:
        return isinstance(self.model, NextItemModel)

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.run_dir)

    @property
    def metric(self) -> str:
        """The name of the first task's metric that decides what "best" means."""
        return self.validation.metric or self.all_tasks[0].objective.metrics[0].name

    @property
    def deciding_metric(self) -> "Metric":
        return self.all_tasks[0].objective.metric(self.metric)

    @property
    def ranking_metrics(self) -> tuple["RankingMetric", ...]:
        """Those that a job with groups has, for each task."""
        if not self.data.group:
            return ()
        objective = self.all_tasks[0].objective
        return objective.ranking_metrics(self.metric) or objective.ranking_metrics()

    @property
    def all_tasks(self) -> tuple[Task, ...]:
        """A job without `tasks` has one task, which `task` and `data` describe."""
        if self.tasks:
            return tasks_of(self.tasks)
        label = self.retrieval.item if self.retrieval else self.data.label
        only = Task(
            name=label,
            label=label,
            kind=self.task,
            positive=self.data.positive,
            negative=self.data.negative,
            key="data",
            needs_every_label=True,
            top=self.validation.top if self.retrieval else None,
        )
        return (only,)

    @property
    def score_names(self) -> list[str]:
        """The names of the scores in an output file, and in ONNX."""
        return [f"score_{name}" for name in self.tasks] or ["score"]

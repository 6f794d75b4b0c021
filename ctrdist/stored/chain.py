"""`updates.json`: a record of each run of a chain of updates, oldest first."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from ctrdist.stored.formats import CHAIN
from ctrdist.stored.json_file import JsonFile
from ctrdist.stored.run_folder import RunFolder


class Topic(NamedTuple):
    """What an observation is of. It is stored as `MEASURE/SUBJECT`, such as `auc/click`."""

    measure: str
    subject: str = ""
    """A label or a field. Empty for a measure of the day as a whole."""


def _parse_topic(topic: object) -> object:
    if not isinstance(topic, str):
        return topic
    measure, _, subject = topic.partition("/")
    return Topic(measure, subject)


def _topic_text(topic: Topic) -> str:
    return f"{topic.measure}/{topic.subject}"


_StoredTopic = Annotated[Topic, BeforeValidator(_parse_topic), PlainSerializer(_topic_text)]


class Observation(NamedTuple):
    """One day's value of a measure. By chance alone, it varies by `noise` / √`rows`."""

    value: float
    rows: float
    noise: float = 0.5


Observations = dict[Topic, Observation]


class VocabularyChange(BaseModel):
    gained: int
    lost: int
    held: int
    """How many ids the vocabulary has after the update."""
    rows: int
    """The size of its table."""


class HeldOutResult(BaseModel):
    """How a model does on an update's held-out rows."""

    metrics: dict[str, Any]
    """As in `result.json`."""
    influences: list[dict[str, list[float]]]
    """For each task and metric, how far each block of rows moves it."""


class RunRecord(BaseModel):
    """The launcher begins an update's record, and its workers add what needs the model."""

    run: str
    """Its folder."""
    parent: str | None = None
    """The identity of the checkpoint that an update went on from."""
    rows: int | None = None
    """The number of an update's new rows."""
    ids: dict[str, VocabularyChange] = {}
    """By table."""
    files: list[str]
    """Hashes by which its training files are recognised."""
    training_auc: dict[str, float] = {}
    """By label. Only of a first run that has no validation rows."""
    checksum: int | None = None
    """Of its training rows, in any order."""
    observations: dict[_StoredTopic, Observation] = {}
    before: dict[str, Any] | None = None
    """The earlier model's metrics on the new rows."""
    baseline: HeldOutResult | None = None
    """That of the earlier model."""
    findings: list[str] = []
    """What the checks found, in words."""
    new_normal: list[_StoredTopic] = []
    """The observations that were past their limits."""
    accepted: bool = False
    """Whether the update went on in spite of its findings."""

    def without(self, *names: str) -> Self:
        kept = self.model_fields_set.difference(names)
        return self.model_validate({name: getattr(self, name) for name in kept})


class _UpdatesFile(JsonFile):
    format = CHAIN

    runs: list[RunRecord]


def read_chain(run_dir: str) -> list[RunRecord]:
    """The chain that ends with this run. Empty unless it is an update."""
    updates = _UpdatesFile.read(RunFolder(run_dir).updates)
    return updates.runs if updates else []


def write_chain(run_dir: str, chain: Sequence[RunRecord]) -> None:
    _UpdatesFile(runs=list(chain)).write(RunFolder(run_dir).updates)

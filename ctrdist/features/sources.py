"""The sources of labelled rows, and the columns that a job reads from each."""

from typing import Literal, NamedTuple

from ctrdist.config.features import Field, fields_of
from ctrdist.config.job import Job
from ctrdist.features.encoder import Encoder
from ctrdist.features.events import MOST_SEEN, SEEN
from ctrdist.features.layout import side_by_side

CARRIED = "carried"
"""The source of the rows that the run before an update held out. They are all for training."""
TRAINING_SOURCES = ("train", CARRIED)


class BuiltHistory(NamedTuple):
    by: str
    where: str | None
    fields: list[Field]
    """Its first sequence, and then those beside it."""
    rows: Literal["all", "held out", "last of window"] = "all"
    """Which rows get it. A *window* is a run of a user's events that one pass trains on."""

    @property
    def max_length(self) -> int:
        return self.fields[0].max_length or 0


def built_histories(job: Job) -> list[BuiltHistory]:
    """Without what an update has dropped. One that makes windows comes last."""
    fields = fields_of(job.features)
    histories = [
        BuiltHistory(first.built.by, first.built.where, [first, *(f for f in beside if f.column)])
        for first, *beside in side_by_side(list(fields))
        if first.built and first.column
    ]
    if not job.retrieval:
        return histories
    item = job.retrieval.item_field(fields)
    seen = Field(SEEN, SEEN, item.feature, max_length=MOST_SEEN, target=item)
    events = job.retrieval.events_field(fields) if job.predicts_next_items else None
    return [
        BuiltHistory(job.retrieval.user, None, [seen], "held out"),
        *(history for history in histories if history.fields[0] != events),
        *(h._replace(rows="last of window") for h in histories if h.fields[0] == events),
    ]


def is_joined(job: Job) -> bool:
    """Whether a row depends on other rows, so that the log goes through `prepare.joining`."""
    data = job.data
    return bool(data.join or data.group or data.split.last_of or built_histories(job))


def joining_columns(job: Job, source: str = "train") -> list[str]:
    """The columns of the log by which its rows are ordered, joined and grouped."""
    if not is_joined(job):
        return []
    data = job.data
    columns = [data.time, data.group, *(data.join or ())]
    for history in built_histories(job):
        columns += [history.by, history.where]
    if source == "train":
        columns.append(data.split.last_of)
    return list(dict.fromkeys(filter(None, columns)))


def wanted_columns(encoder: Encoder, source: str) -> list[str]:
    """Including those that side tables and built histories give."""
    data = encoder.job.data
    extra = [data.weight, *joining_columns(encoder.job, source)]
    if source == "train":
        extra.append(data.split.column)
    if encoder.job.retrieval and source != CARRIED:
        extra.append(SEEN)
    labels = (task.label for task in encoder.job.all_tasks)
    features = encoder.training_columns if source in TRAINING_SOURCES else encoder.columns
    return list(dict.fromkeys([*labels, *features, *filter(None, extra)]))

"""The sources of labelled rows, and the columns that a job reads from each."""

from ctrdist.features.encoder import Encoder

CARRIED = "carried"
"""The source of the rows that the run before an update held out. They are all for training."""
TRAINING_SOURCES = ("train", CARRIED)


def wanted_columns(encoder: Encoder, source: str) -> list[str]:
    data = encoder.job.data
    extra = [data.weight]
    if source == "train":
        extra.append(data.split.column)
    labels = (task.label for task in encoder.job.all_tasks)
    features = encoder.training_columns if source in TRAINING_SOURCES else encoder.columns
    return list(dict.fromkeys([*labels, *features, *filter(None, extra)]))
